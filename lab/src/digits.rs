//! Numbers with no more digits than a model or a short measurement knows.

/// Rounded to this many significant digits.
pub(crate) fn significant(value: f64, digits: usize) -> f64 {
    // Adding 0 turns -0, which an empty sum gives, into 0.
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value) + 0.0
}

/// For a prediction.
pub(crate) fn rough(value: f64) -> f64 {
    significant(value, 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rough_number_prints_two_digits_at_any_size() {
        let printed = [0.000_513_4, -0.0, 9.96, 82.14, 12_345.0].map(|value| rough(value).to_string());
        assert_eq!(printed, ["0.00051", "0", "10", "82", "12000"]);
    }
}
