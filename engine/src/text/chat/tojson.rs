//! transformers' `tojson` filter, which is Python's `json.dumps`. minijinja's own escapes HTML and has other options.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, Value};

use super::{MAX_DEPTH, invalid};

/// A mistyped indent must not take all memory.
const MAX_INDENT: i64 = 1000;

/// The options, in the order in which a template may give them without their names.
const OPTIONS: [&str; 4] = ["ensure_ascii", "indent", "separators", "sort_keys"];

pub(super) fn filter(value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let mut writer = Writer::new(&args.into_values())?;
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct Writer {
    json: String,
    ensure_ascii: bool,
    /// With one, each item has a line of its own.
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

impl Writer {
    fn new(args: &[Value]) -> Result<Self, Error> {
        let [ensure_ascii, indent, separators, sort_keys] = options(args)?;
        let indent = indent.as_ref().map(indent_text).transpose()?;
        let [item_separator, key_separator] = match separators {
            Some(pair) => separator_pair(&pair)?,
            None if indent.is_some() => [",".into(), ": ".into()],
            None => [", ".into(), ": ".into()],
        };
        Ok(Self {
            json: String::new(),
            ensure_ascii: ensure_ascii.is_some_and(|option| option.is_true()),
            indent,
            item_separator,
            key_separator,
            sort_keys: sort_keys.is_some_and(|option| option.is_true()),
        })
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("the value is nested too deeply for JSON")),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => self.list(value, depth)?,
            ValueKind::Map => self.dictionary(value, depth)?,
            _ => self.json.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn list(&mut self, list: &Value, depth: usize) -> Result<(), Error> {
        let items: Vec<_> = list.try_iter()?.collect();
        self.json.push('[');
        self.each(&items, depth, |writer, item| writer.value(item, depth + 1))?;
        self.json.push(']');
        Ok(())
    }

    fn dictionary(&mut self, dictionary: &Value, depth: usize) -> Result<(), Error> {
        let mut keys: Vec<_> = dictionary.try_iter()?.collect();
        if self.sort_keys {
            keys.sort();
        }
        self.json.push('{');
        self.each(&keys, depth, |writer, key| {
            match key.as_str() {
                Some(text) => writer.string(text),
                None => writer.string(&scalar(key)?),
            }
            writer.json.push_str(&writer.key_separator);
            writer.value(&dictionary.get_item(key)?, depth + 1)
        })?;
        self.json.push('}');
        Ok(())
    }

    /// Writes what stands between two brackets: the items, their separators and their line breaks.
    fn each(
        &mut self,
        items: &[Value],
        depth: usize,
        write: impl Fn(&mut Self, &Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.json.push_str(&self.item_separator);
            }
            self.break_line(depth + 1);
            write(self, item)?;
        }
        if !items.is_empty() {
            self.break_line(depth);
        }
        Ok(())
    }

    fn break_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        for character in quoted.chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.json.push_str(&format!("\\u{unit:04x}"));
                }
            } else {
                self.json.push(character);
            }
        }
    }
}

/// The values of [`OPTIONS`], whether they were given by position or by name.
fn options(args: &[Value]) -> Result<[Option<Value>; 4], Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(args)?;
    if positional.len() > OPTIONS.len() {
        return Err(invalid("tojson has too many arguments"));
    }
    let mut values = [const { None }; 4];
    for (index, name) in OPTIONS.into_iter().enumerate() {
        let by_position = positional.get(index).filter(|value| !value.is_none()).cloned();
        values[index] = by_position.or(named.get(name)?);
    }
    named.assert_all_used()?;
    Ok(values)
}

fn indent_text(indent: &Value) -> Result<String, Error> {
    match (indent.as_str(), indent.as_i64()) {
        (Some(text), _) => Ok(text.into()),
        (_, Some(spaces @ ..=MAX_INDENT)) => Ok(" ".repeat(spaces.max(0) as usize)),
        _ => Err(invalid(format!("the indent must be a string or at most {MAX_INDENT} spaces"))),
    }
}

fn separator_pair(separators: &Value) -> Result<[String; 2], Error> {
    let texts: Vec<_> = separators.try_iter()?.map(|separator| separator.to_string()).collect();
    texts.try_into().map_err(|_| invalid("there must be two separators"))
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(float(f64::try_from(value.clone())?)),
        kind => Err(invalid(format!("{kind} cannot be written as JSON"))),
    }
}

/// Python turns to an exponent where Rust does, but gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    match exponent.strip_prefix('-') {
        Some(exponent) => format!("{digits}e-{exponent:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}
