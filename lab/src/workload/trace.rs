//! Public trace formats. The names of the fields say which one a file has.

use std::path::Path;

use serde_json::Value;

use super::{Item, MAX_REQUESTS, Passage, fields};
use crate::{
    failure::{Failure, Result},
    output, text_file,
};

const MAX_BYTES: usize = 1 << 30;
/// A header may come after this many lines of title.
const TITLE_LINES: usize = 20;
const MOONCAKE_BLOCK: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Mooncake,
    Azure,
    BurstGpt,
}

/// The fields of time, prompt, answer and sharing, in lower case and with only their letters.
const FORMATS: [(Format, [&str; 4]); 3] = [
    (Format::Mooncake, ["timestamp", "inputlength", "outputlength", "hashids"]),
    (Format::Azure, ["timestamp", "contexttokens", "generatedtokens", "-"]),
    (Format::BurstGpt, ["timestamp", "requesttokens", "responsetokens", "sessionid"]),
];

/// A line's number, and what is wrong with it.
type Fault = (usize, String);
/// With its time in nanoseconds.
type Row = (i128, Item);

pub fn read(path: &Path) -> Result<Vec<Item>> {
    let text = text_file::read(path, "trace", MAX_BYTES)?;
    let name = path.display();
    let mut rows = parse(&text).map_err(|(line, fault)| Failure::input(format!("line {line} of {name}: {fault}")))?;
    // BurstGPT records a request that failed with no answer.
    let empty = rows.extract_if(.., |(_, item)| item.prompt == 0 || item.output == 0).count();
    if empty > 0 {
        output::progress(&format!("Leaving out {empty} requests of {name} that have no prompt or no answer"));
    }
    if !(1..=MAX_REQUESTS).contains(&rows.len()) {
        return Err(Failure::input(format!("{name} has {} requests, but must have 1 to {MAX_REQUESTS}", rows.len())));
    }
    rows.sort_by_key(|(at, _)| *at);
    let start = rows[0].0;
    Ok(rows.into_iter().map(|(at, item)| Item { at: (at - start) as f64 / 1e9, ..item }).collect())
}

fn parse(text: &str) -> Result<Vec<Row>, Fault> {
    let mut rest = text;
    for skipped in 0..TITLE_LINES {
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        if line.trim_start().starts_with(['{', '[']) {
            return json(rest, skipped);
        }
        for separator in *b",;\t|" {
            let names = Vec::from_iter(line.split(char::from(separator)).map(letters));
            if let Some((format, columns)) = recognize(&names).map_err(|fault| (skipped + 1, fault))? {
                return table(after, skipped + 1, separator, (format, columns), names.len());
            }
        }
        rest = after;
    }
    let cure = "give a trace in the format of Mooncake, Azure or BurstGPT, with the names of its columns";
    Err((1, format!("no known header follows; {cure}")))
}

fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphabetic()).flat_map(char::to_lowercase).collect()
}

type Columns = (Format, [Option<usize>; 4]);

fn recognize(names: &[String]) -> Result<Option<Columns>, String> {
    let find = |wanted: &str| names.iter().position(|name| name == wanted);
    let Some((format, wanted)) =
        FORMATS.into_iter().find(|(_, wanted)| wanted[..3].iter().all(|name| find(name).is_some()))
    else {
        return Ok(None);
    };
    match wanted.into_iter().find(|&wanted| names.iter().filter(|name| *name == wanted).count() > 1) {
        Some(twice) => Err(format!("there are two fields named {twice}; remove one")),
        None => Ok(Some((format, wanted.map(find)))),
    }
}

fn table(text: &str, before: usize, separator: u8, columns: Columns, width: usize) -> Result<Vec<Row>, Fault> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    let mut rows = Vec::new();
    let (mut reader, mut record) = (reader.from_reader(text.as_bytes()), csv::StringRecord::new());
    while reader.read_record(&mut record).map_err(|error| (before, error.to_string()))? {
        let field = |at: Option<usize>| at.and_then(|at| record.get(at)).unwrap_or_default();
        if record.iter().all(str::is_empty) || letters(field(columns.1[0])) == "timestamp" {
            continue;
        }
        let row = match record.iter().skip(width).all(str::is_empty) {
            true => row(columns.0, columns.1.map(field), separator == b';'),
            false => Err(format!("it has more than the header's {width} fields; quote any that holds the separator")),
        };
        // The reader has passed the record's line end, unless the file has none.
        let line = || before + text[..reader.position().byte() as usize].trim_end_matches('\n').split('\n').count();
        rows.push(row.map_err(|fault| (line(), fault))?);
    }
    Ok(rows)
}

/// Objects one after another, or in a list.
fn json(text: &str, before: usize) -> Result<Vec<Row>, Fault> {
    let (mut values, mut rows) = (serde_json::Deserializer::from_str(text).into_iter::<Value>(), Vec::new());
    while let Some(value) = values.next() {
        let value = value.map_err(|error| (before + error.line(), "it is not valid JSON".to_owned()))?;
        for (index, object) in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice).iter().enumerate() {
            let entry = if value.is_array() {
                format!("entry {} of the list that ends here: ", index + 1)
            } else {
                String::new()
            };
            let line = || before + text[..values.byte_offset()].split('\n').count();
            rows.push(json_row(object).map_err(|fault| (line(), entry + &fault))?);
        }
    }
    Ok(rows)
}

fn json_row(object: &Value) -> Result<Row, String> {
    let (names, values): (Vec<_>, Vec<_>) =
        object.as_object().into_iter().flatten().map(|(name, value)| (letters(name), value)).unzip();
    let (format, columns) = recognize(&names)?.ok_or("it lacks timestamp, input_length or output_length")?;
    let texts = columns.map(|at| match at.map(|at| values[at]) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.trim().to_owned(),
        Some(other) => other.to_string(),
    });
    row(format, texts.each_ref().map(String::as_str), false)
}

fn row(format: Format, [time, prompt, output, sharing]: [&str; 4], decimal_comma: bool) -> Result<Row, String> {
    let about = |what: &str, text: &str, fault: &str| format!("the {what} {text:.40?} {fault}");
    let at = match format {
        Format::Mooncake => fields::number(time, decimal_comma).map(|ms| (ms * 1e6).round() as i128),
        Format::BurstGpt => fields::number(time, decimal_comma).map(|seconds| (seconds * 1e9).round() as i128),
        Format::Azure => fields::moment(time),
    };
    let at = at.map_err(|fault| about("time", time, fault))?;
    let prompt = fields::tokens(prompt).map_err(|fault| about("prompt's length", prompt, fault))?;
    let output = fields::tokens(output).map_err(|fault| about("answer's length", output, fault))?;
    let shared = match format {
        _ if sharing.is_empty() => Vec::new(),
        Format::Mooncake => {
            let name = |id: &Value| id.to_string().trim_matches('"').trim_end_matches(".0").parse().ok();
            let names = serde_json::from_str::<Vec<Value>>(sharing).ok().and_then(|ids| ids.iter().map(name).collect());
            let names: Vec<u64> = names.ok_or_else(|| about("hash_ids", sharing, "are no list of ids"))?;
            names.into_iter().map(|name| Passage { name, tokens: MOONCAKE_BLOCK }).collect()
        }
        // Each turn of a session repeats those before.
        _ => vec![Passage {
            name: u64::from_le_bytes(std::array::from_fn(|at| blake3::hash(sharing.as_bytes()).as_bytes()[at])),
            tokens: prompt,
        }],
    };
    Ok((at, Item { at: 0.0, prompt, output, shared }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_text(text: &str) -> Result<Vec<(f64, usize, usize)>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let items = read(file.path()).map_err(|failure| failure.message.replace(file.path().to_str().unwrap(), "F"))?;
        Ok(items.iter().map(|item| (item.at, item.prompt, item.output)).collect())
    }

    #[test]
    fn every_format_reads_alike_however_it_was_saved() {
        for text in [
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,1200,7\n2023-11-17 00:00:01.0000000,30,9",
            "\u{feff}My trace;;\r\n\r\ntimestamp;CONTEXTTOKENS;Generated tokens\r\n2023-11-17T01:00:01+01:00;30;9,0\r\n;;\r\n2023/11/16 23:59:59.5;1.200;7\r\n",
            "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,\"a, b\",\"1,200\",7,1207\n6,x,4,0,4\n6.5,x, 30 ,9.0,39,\n",
            "sep=;\nResponse tokens;Request tokens;Timestamp\n7;1 200;5\n9;30;6,5\n",
            "{\"timestamp\": 1500, \"input_length\": 30, \"output_length\": 9}\n\n{\"Timestamp\": 0, \"input_length\": \"1200\", \"output_length\": 7, \"hash_ids\": [1, 2, 3]}\n",
            "[{\"timestamp\": 0, \"input_length\": 1200, \"output_length\": 7},\n {\"timestamp\": 1500, \"input_length\": 30, \"output_length\": 9}]",
        ] {
            assert_eq!(read_text(text), Ok(vec![(0.0, 1200, 7), (1.5, 30, 9)]), "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_wrong_names_its_line() {
        let (azure, burst) =
            ("Title\nTIMESTAMP,ContextTokens,GeneratedTokens\n\n", "Timestamp;Request tokens;Response tokens\n1;2;3\n");
        for (text, told) in [
            (format!("{azure}01/02/2024 10:00,1,1\n"), "line 4 of F: the time \"01/02/2024 10:00\" is no time"),
            (format!("{azure}2024-01-02 10:00,1,200,1"), "line 4 of F: it has more than the header's 3 fields"),
            (format!("{burst}1,500;2;3\n"), "line 3 of F: the time \"1,500\" may have a decimal comma"),
            (format!("{burst}2;1.000;3\n"), "line 3 of F: the prompt's length \"1.000\" is either"),
            (format!("{burst}2;1;-3\n"), "line 3 of F: the answer's length \"-3\" is no token count"),
            (
                "{\"timestamp\": 0, \"input_length\": 1, \"output_length\": 1}\n{\"timestamp\": 0}".into(),
                "line 2 of F: it lacks",
            ),
            ("\n{\"timestamp\": 0,".into(), "line 2 of F: it is not valid JSON"),
            ("a,b\n1,2".into(), "line 1 of F: no known header"),
            (azure.into(), "F has 0 requests"),
        ] {
            let said = read_text(&text).unwrap_err();
            assert!(said.starts_with(told), "{said}");
        }
    }

    #[test]
    fn block_hashes_and_sessions_become_shared_passages() {
        let blocks =
            parse("{\"timestamp\": 0, \"input_length\": 600, \"output_length\": 1, \"hash_ids\": [4.0, \"9\"]}")
                .unwrap();
        assert_eq!(blocks[0].1.shared, [4, 9].map(|name| Passage { name, tokens: 512 }));
        let turns = parse("Timestamp,Session ID,Request tokens,Response tokens\n1,a,32,1\n2,a,64,1\n3,b,64,1\n4,,64,1")
            .unwrap();
        let pages = Vec::from_iter(turns.iter().map(|(_, item)| item.shared_pages(16)));
        assert!(
            pages[1].starts_with(&pages[0]) && pages[0].len() == 2 && pages[2][0] != pages[1][0] && pages[3].is_empty()
        );
    }
}
