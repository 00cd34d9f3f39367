//! The methods of Python's strings that minijinja-contrib lacks, or has with another idea of white space.

use minijinja::value::{Kwargs, StringInput, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::invalid;

/// Calls a Python method on a value of any kind.
pub(super) fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "strip") => Ok(text.trim_matches(to_strip(args)?).into()),
        (Some(text), "lstrip") => Ok(text.trim_start_matches(to_strip(args)?).into()),
        (Some(text), "rstrip") => Ok(text.trim_end_matches(to_strip(args)?).into()),
        (Some(text), "split") => Ok(Split::parse(args)?.forwards(text).into_iter().collect()),
        (Some(text), "rsplit") => Ok(Split::parse(args)?.backwards(text).into_iter().collect()),
        (Some(text), "removeprefix") => Ok(text.strip_prefix(one_string(args)?).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(one_string(args)?).unwrap_or(text).into()),
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// Jinja's `trim` filter, which is Python's `strip`.
pub(super) fn trim(text: StringInput, characters: Option<&str>) -> Value {
    text.as_str().trim_matches(one_of(characters)).into()
}

/// Python counts ASCII's four separators as white space, and Rust does not.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Matches these characters, or else white space.
fn one_of(characters: Option<&str>) -> impl Fn(char) -> bool {
    move |character| characters.map_or(is_space(character), |characters| characters.contains(character))
}

fn to_strip(args: &[Value]) -> Result<impl Fn(char) -> bool, Error> {
    let (characters,) = from_args(args)?;
    Ok(one_of(characters))
}

fn one_string(args: &[Value]) -> Result<&str, Error> {
    let (text,) = from_args(args)?;
    Ok(text)
}

/// The arguments of `split` and `rsplit`.
struct Split {
    /// Without one, runs of white space separate the parts, and no part is empty.
    separator: Option<String>,
    max_parts: usize,
}

impl Split {
    fn parse(args: &[Value]) -> Result<Self, Error> {
        let (separator, max_splits, named): (Option<String>, Option<i64>, Kwargs) = from_args(args)?;
        let separator = separator.or(named.get("sep")?);
        let max_splits = max_splits.or(named.get("maxsplit")?);
        named.assert_all_used()?;
        if separator.as_deref() == Some("") {
            return Err(invalid("the separator is empty"));
        }
        // A negative number means no limit.
        let max_splits = max_splits.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX);
        Ok(Self { separator, max_parts: max_splits.saturating_add(1) })
    }

    fn forwards<'a>(&self, text: &'a str) -> Vec<&'a str> {
        if let Some(separator) = &self.separator {
            return text.splitn(self.max_parts, separator).collect();
        }
        let mut parts = Vec::new();
        let mut rest = text.trim_start_matches(is_space);
        while !rest.is_empty() {
            let may_split = parts.len() + 1 < self.max_parts;
            let (part, after) = rest.split_once(is_space).filter(|_| may_split).unwrap_or((rest, ""));
            parts.push(part);
            rest = after.trim_start_matches(is_space);
        }
        parts
    }

    /// Splits the text's mirror image, so that the limit counts from the end.
    fn backwards(mut self, text: &str) -> Vec<String> {
        self.separator = self.separator.as_deref().map(reversed);
        self.forwards(&reversed(text)).into_iter().rev().map(reversed).collect()
    }
}

fn reversed(text: &str) -> String {
    text.chars().rev().collect()
}
