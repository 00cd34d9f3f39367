//! The known formats: which fields each has, and what they mean.

use serde_json::Value;

use super::fields;
use crate::workload::item::{Item, Passage};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
}

/// What the user says of a trace that differs from its format.
#[derive(Clone, Copy, Default)]
pub struct Overrides {
    pub(crate) block_tokens: Option<usize>,
    pub(crate) time_unit: Option<TimeUnit>,
}

/// How a format says what prompts have in common.
#[derive(Clone, Copy)]
enum Sharing {
    Nothing,
    /// An id for each block of this many tokens, which stands for the block and all before it.
    Prefixes(usize),
    /// An id for each block of this many tokens, which stands for that block alone.
    Blocks(usize),
    /// Each turn of a session repeats those before.
    Session,
}

struct Format {
    name: &'static str,
    /// The fields of the time, the prompt's length and the answer's length.
    required: [&'static str; 3],
    /// A field that tells this format from a later one with the same required fields.
    mark: Option<&'static str>,
    /// None where times are dates.
    time_unit: Option<TimeUnit>,
    sharing: Sharing,
}

static FORMATS: [Format; 4] = [
    Format {
        name: "Qwen-Bailian",
        required: ["timestamp", "input_length", "output_length"],
        mark: Some("parent_chat_id"),
        time_unit: Some(TimeUnit::S),
        sharing: Sharing::Blocks(16),
    },
    Format {
        name: "Mooncake",
        required: ["timestamp", "input_length", "output_length"],
        mark: None,
        time_unit: Some(TimeUnit::Ms),
        sharing: Sharing::Prefixes(512),
    },
    Format {
        name: "Azure",
        required: ["TIMESTAMP", "ContextTokens", "GeneratedTokens"],
        mark: None,
        time_unit: None,
        sharing: Sharing::Nothing,
    },
    Format {
        name: "BurstGPT",
        required: ["Timestamp", "Request tokens", "Response tokens"],
        mark: None,
        time_unit: Some(TimeUnit::S),
        sharing: Sharing::Session,
    },
];

pub(super) struct Row {
    pub(super) time_ns: i128,
    pub(super) item: Item,
}

/// Where a format's fields are in a row.
pub(super) struct Columns {
    format: &'static Format,
    overrides: Overrides,
    pub(super) time: usize,
    prompt: usize,
    output: usize,
    sharing: Option<usize>,
}

/// Names are alike if their letters are, in any case.
pub(super) fn is_named(name: &str, wanted: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| c.is_alphabetic()).map(|c| c.to_ascii_lowercase())
    }
    letters(name).eq(letters(wanted))
}

/// Says which fields a trace needs in place of these.
pub(super) fn explain(names: &[String]) -> String {
    let describe = |format: &Format| {
        let [time, prompt, output] = format.required;
        let unit = format.time_unit.map_or("a date".into(), crate::flags::label);
        format!("{time} ({unit}), {prompt}, {output} as {} has", format.name)
    };
    let wanted = Vec::from_iter(FORMATS.iter().filter(|format| format.mark.is_none()).map(describe));
    format!("its fields are \"{:.120}\", but a trace needs {}", names.join(", "), wanted.join("; or "))
}

impl Columns {
    /// None if these are the fields of no known format.
    pub(super) fn find(names: &[String], overrides: Overrides) -> Result<Option<Self>, String> {
        let has = |wanted: &&str| names.iter().any(|name| is_named(name, wanted));
        let Some(format) = FORMATS.iter().find(|format| format.required.iter().chain(&format.mark).all(has)) else {
            return Ok(None);
        };
        let place_of = |wanted: &str| {
            let mut places = (0..names.len()).filter(|&place| is_named(&names[place], wanted));
            let first = places.next();
            places.next().map_or(Ok(first), |_| Err(format!("there are two fields named {wanted}; remove one")))
        };
        let sharing = match format.sharing {
            Sharing::Nothing => None,
            Sharing::Prefixes(_) | Sharing::Blocks(_) => place_of("hash_ids")?,
            Sharing::Session => place_of("Session ID")?,
        };
        let [time, prompt, output] = format.required.map(place_of);
        let (Some(time), Some(prompt), Some(output)) = (time?, prompt?, output?) else { return Ok(None) };
        Ok(Some(Self { format, overrides, time, prompt, output, sharing }))
    }

    pub(super) fn format_name(&self) -> &'static str {
        self.format.name
    }

    /// Whether the columns of the time and the lengths each start with a digit.
    pub(super) fn has_request<'a>(&self, field: impl Fn(usize) -> &'a str) -> bool {
        [self.time, self.prompt, self.output]
            .iter()
            .all(|&column| field(column).starts_with(|c: char| c.is_ascii_digit()))
    }

    /// `field` gives the text in a column. With `decimal_comma`, a point may group thousands.
    pub(super) fn row<'a>(&self, field: impl Fn(usize) -> &'a str, decimal_comma: bool) -> Result<Row, String> {
        let time = field(self.time);
        let time_ns = match self.overrides.time_unit.or(self.format.time_unit) {
            Some(unit) => fields::number(time, decimal_comma).map(|count| (count * unit.in_ns()).round() as i128),
            None => fields::moment(time),
        };
        let time_ns = time_ns.map_err(|fault| about("time", time, fault))?;
        let length = |what, text| fields::tokens(text).map_err(|fault| about(what, text, fault));
        let prompt = length("prompt's length", field(self.prompt))?;
        let output = length("answer's length", field(self.output))?;
        let shared = self.passages(self.sharing.map_or("", &field), prompt)?;
        Ok(Row { time_ns, item: Item { at: 0.0, prompt, output, shared } })
    }

    fn passages(&self, text: &str, prompt: usize) -> Result<Vec<Passage>, String> {
        match self.format.sharing {
            _ if text.is_empty() => Ok(Vec::new()),
            Sharing::Nothing => Ok(Vec::new()),
            Sharing::Session => {
                let hash = blake3::hash(text.as_bytes());
                let name = u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
                Ok(vec![Passage { name, tokens: prompt }])
            }
            Sharing::Prefixes(block_tokens) => self.blocks(text, block_tokens, prompt),
            Sharing::Blocks(block_tokens) => {
                let mut blocks = self.blocks(text, block_tokens, prompt)?;
                // A block's KV depends on all before it, so its name must too.
                let mut prefix = 0;
                for block in &mut blocks {
                    prefix = fastrand::Rng::with_seed(prefix ^ block.name).u64(..);
                    block.name = prefix;
                }
                Ok(blocks)
            }
        }
    }

    fn blocks(&self, text: &str, usual_tokens: usize, prompt: usize) -> Result<Vec<Passage>, String> {
        let tokens = self.overrides.block_tokens.unwrap_or(usual_tokens);
        let block = |id: &Value| {
            let name = id.as_u64().or_else(|| id.to_string().trim_matches('"').trim_end_matches(".0").parse().ok())?;
            Some(Passage { name, tokens })
        };
        let blocks = serde_json::from_str::<Vec<Value>>(text).ok().and_then(|ids| ids.iter().map(block).collect());
        let blocks: Vec<Passage> = blocks.ok_or_else(|| about("hash_ids", text, "are no list of ids"))?;
        // One more may hold the start of the answer.
        if prompt > 0 && blocks.len() > prompt.div_ceil(tokens) + 1 {
            let fault = format!("{} hash_ids are too many for {prompt} tokens in blocks of {tokens}", blocks.len());
            let cure = "give --trace-block-tokens, and --trace-time-unit if the times differ too";
            return Err(format!("{fault}, so this is not {}'s format; {cure}", self.format.name));
        }
        Ok(blocks)
    }
}

impl TimeUnit {
    fn in_ns(self) -> f64 {
        match self {
            Self::S => 1e9,
            Self::Ms => 1e6,
            Self::Us => 1e3,
            Self::Ns => 1.0,
        }
    }
}

fn about(what: &str, text: &str, fault: &str) -> String {
    format!("the {what} {:?} {fault}", format!("{text:.40}"))
}
