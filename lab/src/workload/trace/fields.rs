//! The numbers and times of a trace, as programs and spreadsheets write them.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use crate::workload::item::MAX_TOKENS;

fn plain(text: &str) -> String {
    text.trim_start_matches('\'').replace([' ', '\u{a0}', '\u{202f}', '\'', '_'], "")
}

/// Whether `mark` stands before each group of three digits.
fn is_grouped(text: &str, mark: char) -> bool {
    let mut groups = text.split(mark);
    let digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let first =
        groups.next().is_some_and(|first| (1..=3).contains(&first.len()) && !first.starts_with('0') && digits(first));
    first && text.contains(mark) && groups.all(|group| group.len() == 3 && digits(group))
}

pub(super) fn tokens(text: &str) -> Result<usize, &'static str> {
    let mut text = plain(text);
    if let Some(mark) = [',', '.'].into_iter().find(|&mark| is_grouped(text.strip_suffix(".0").unwrap_or(&text), mark))
    {
        if text.split(mark).skip(1).eq(["000"]) {
            return Err("is either a whole number or a thousand times that; write it with no separator");
        }
        text = text.replace(mark, "");
    }
    let number = text.replace(',', ".").parse::<f64>().ok().filter(|number| number.fract() == 0.0);
    number
        .filter(|number| (0.0..=MAX_TOKENS as f64).contains(number))
        .map(|number| number as usize)
        .ok_or("is no token count")
}

/// With `decimal_comma`, the file's own separator suggests that a point may group thousands.
pub(super) fn number(text: &str, decimal_comma: bool) -> Result<f64, &'static str> {
    let mut text = plain(text);
    match (text.rfind(','), text.rfind('.')) {
        (Some(comma), Some(point)) => text = text.replace(if comma < point { ',' } else { '.' }, ""),
        (Some(_), None) if is_grouped(&text, ',') => {
            return Err("may have a decimal comma or not; write it like 1234.5");
        }
        (None, Some(_)) if decimal_comma && is_grouped(&text, '.') => {
            return Err("may have a decimal point or not; save the file with commas between its fields");
        }
        _ => {}
    }
    text.replace(',', ".").parse().ok().filter(|number: &f64| number.abs() < 1e19).ok_or("is no number")
}

/// In nanoseconds. One with no zone is in UTC.
pub(super) fn moment(text: &str) -> Result<i128, &'static str> {
    if text.parse::<f64>().is_ok() {
        return Err("is no time like 2023-11-16 18:15:46.68; for numbers, give --trace-time-unit");
    }
    // With the year first, the order of day and month is not in doubt.
    let text = text.trim_start_matches('\'').trim_end_matches(" UTC").replace('/', "-");
    let zoneless = || Ok(text.parse::<DateTime>()?.to_zoned(TimeZone::UTC)?.timestamp());
    let moment = text.parse::<Timestamp>().or_else(|_| zoneless());
    moment.map(|moment| moment.as_nanosecond()).map_err(|_: jiff::Error| "is no time like 2023-11-16 18:15:46.68")
}
