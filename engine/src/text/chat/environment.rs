//! The settings, functions, filters and tests that transformers offers to a template.

use jiff::Zoned;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::tests::is_sameas;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use super::{MAX_DEPTH, invalid, rewrite, strings, tojson};

pub(super) fn like_transformers() -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(strings::call_method);
    jinja.add_function("raise_exception", raise_exception);
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_filter("tojson", tojson::filter);
    jinja.add_filter("trim", strings::trim);
    jinja.add_filter(rewrite::LOOP_FILTER, require_iterable);
    jinja.add_filter(rewrite::STORE_FILTER, require_storable);
    jinja.add_test("iterable", is_iterable);
    jinja.add_test("sequence", is_sequence);
    Ok(jinja)
}

fn raise_exception(reason: &Value) -> Result<Value, Error> {
    Err(invalid(reason.to_string()))
}

/// The local time, as Python's `datetime.now().strftime(format)` writes it.
fn strftime_now(format: &str) -> Result<String, Error> {
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    let now = BrokenDownTime::from(&Zoned::now());
    now.to_string_with_config(&config, jiff_format(format)).map_err(|cause| invalid(cause.to_string()))
}

/// Translates the directives that mean something else to jiff than to Python.
fn jiff_format(format: &str) -> String {
    // `%%` is a percent sign, and starts no directive. `datetime.now()` knows no time zone.
    let parts = format.split("%%").map(|part| part.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
    parts.collect::<Vec<_>>().join("%%")
}

/// minijinja takes `none` for an empty list. Python does not, and so templates find out that there are no tools.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// In Python, whatever has a length and can be indexed: strings, dictionaries, and sums and slices of lists too.
fn is_sequence(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map => true,
        ValueKind::Iterable => value.len().is_some(),
        _ => false,
    }
}

fn require_iterable(value: &Value) -> Result<Value, Error> {
    if value.is_none() { Err(invalid("none is not iterable")) } else { Ok(value.clone()) }
}

/// A namespace is all that a template can change, so it is how a value comes to contain itself or to grow ever deeper.
/// minijinja prints and frees values by recursion, and such a one would overflow the stack and end the process.
fn require_storable(value: &Value, namespace: &Value) -> Result<Value, Error> {
    check_nesting(value, namespace, 0)?;
    Ok(value.clone())
}

fn check_nesting(value: &Value, namespace: &Value, depth: usize) -> Result<(), Error> {
    let Some(object) = value.as_object() else { return Ok(()) };
    if is_sameas(value, namespace) {
        return Err(invalid("a namespace cannot contain itself"));
    }
    if depth > MAX_DEPTH {
        return Err(invalid("the value is nested too deeply"));
    }
    for (key, item) in object.try_iter_pairs().into_iter().flatten() {
        check_nesting(&key, namespace, depth + 1)?;
        check_nesting(&item, namespace, depth + 1)?;
    }
    Ok(())
}
