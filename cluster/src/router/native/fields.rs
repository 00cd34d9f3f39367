//! A JSON object read field by field, so that every error names its parameter.

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::router::front::error::{ApiError, Result};

pub(super) struct Fields(Map<String, Value>);

impl Fields {
    /// A field that is null counts as absent.
    pub(super) fn parse(body: &[u8]) -> Result<Self> {
        // A body that was saved as a file may have a byte-order mark, or be UTF-16.
        let (text, _, malformed) = encoding_rs::UTF_8.decode(body);
        let parsed = match serde_json::from_str(&text) {
            _ if malformed => Err("is not UTF-8".to_owned()),
            Ok(Value::Object(fields)) => Ok(fields),
            Ok(_) => Err("must be a JSON object".to_owned()),
            Err(error) => Err(format!("is not JSON ({error})")),
        };
        let refuse = |why| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body {why}"));
        Ok(Self(parsed.map_err(refuse)?.into_iter().filter(|(_, value)| !value.is_null()).collect()))
    }

    /// `what` says what the value must be, and `check` tests that beyond its type.
    pub(super) fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        what: &str,
        check: fn(&T) -> bool,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.remove(name) else { return Ok(None) };
        let value = serde_json::from_value(value).ok().filter(check);
        value.map(Some).ok_or_else(|| ApiError::invalid(name, format!("{name} must be {what}")))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str, what: &str, check: fn(&T) -> bool) -> Result<T> {
        self.take(name, what, check)?.ok_or_else(|| ApiError::invalid(name, format!("{name} is missing; give {what}")))
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name, "true or false", |_| true)?.unwrap_or(false))
    }

    /// Refuses the first field that is left, unless `harmless` says that honouring it would change nothing.
    pub(super) fn finish(self, harmless: fn(&str, &Value) -> bool) -> Result<()> {
        let Some((name, value)) = self.0.iter().find(|(name, value)| !harmless(name, value)) else { return Ok(()) };
        let message = format!("this server cannot honour {name:.64} = {:.64}; leave it out", value.to_string());
        Err(ApiError::new(StatusCode::BAD_REQUEST, "unsupported_parameter", message).about(name))
    }
}
