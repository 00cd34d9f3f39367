//! The rows of a trace that is JSON: objects one after another, or in a list.

use std::{fmt, io::Read};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::{Map, Value};

use super::{
    earliest::Earliest,
    format::{self, Columns, Overrides},
    text::{Fault, Text},
};

type Object = Map<String, Value>;

/// `values` reads `text`.
pub(super) fn read(text: &Text, values: impl Read, overrides: Overrides, requests: &mut Earliest) -> Result<(), Fault> {
    let mut parser = serde_json::Deserializer::from_reader(values);
    let mut rows = Rows { text, overrides, requests, format_name: None, refusal: None };
    loop {
        let parsed = match parser.end() {
            Ok(()) => return Ok(()),
            Err(error) if error.is_io() => Err(error),
            Err(_) => parser.deserialize_any(&mut rows),
        };
        match (parsed, rows.refusal.take()) {
            _ if rows.requests.has_enough() => return Ok(()),
            (Ok(()), _) => {}
            (Err(_), Some(refusal)) => return Err(text.fault_here(refusal)),
            (Err(error), None) if error.is_io() => return Err(text.unreadable(&std::io::Error::from(error))),
            (Err(error), None) if error.is_data() => return Err(text.fault_here("a request must be an object".into())),
            (Err(_), None) => return Err(text.fault_here("it is not valid JSON".into())),
        }
    }
}

/// Takes each object as soon as it is parsed, so that a list is never held whole.
struct Rows<'a> {
    text: &'a Text,
    overrides: Overrides,
    requests: &'a mut Earliest,
    /// That of the first object.
    format_name: Option<&'static str>,
    refusal: Option<String>,
}

impl Rows<'_> {
    fn add(&mut self, object: Object) -> Result<(), String> {
        let (names, texts): (Vec<_>, Vec<_>) = object.into_iter().map(|(name, value)| (name, as_text(value))).unzip();
        let columns = Columns::find(&names, self.overrides)?;
        let columns = columns.ok_or_else(|| format!("it lacks a field: {}", format::explain(&names)))?;
        let own = columns.format_name();
        let first = *self.format_name.get_or_insert(own);
        if own != first {
            return Err(format!("it has {own}'s fields, but those before have {first}'s; use one format"));
        }
        self.requests.add(columns.row(|column| texts[column].trim(), false)?)?;
        self.text.next_row();
        Ok(())
    }

    /// The parser's errors cannot carry the message, so it waits here.
    fn refuse<E: de::Error>(&mut self, message: String) -> E {
        self.refusal = Some(message);
        E::custom("refused")
    }
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a request, or a list of them")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<(), A::Error> {
        let object = Object::deserialize(MapAccessDeserializer::new(fields))?;
        self.add(object).map_err(|message| self.refuse(message))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let mut entry = 0usize;
        while !self.requests.has_enough() {
            let Some(object) = list.next_element()? else { break };
            entry += 1;
            self.add(object).map_err(|message| self.refuse(format!("entry {entry} of the list: {message}")))?;
        }
        Ok(())
    }
}

fn as_text(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}
