//! Ending an answer at a stop string, which may span tokens.

pub(super) struct Stops {
    stops: Vec<String>,
    /// It could be the start of one.
    held: String,
}

impl Stops {
    pub(super) fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// The text that may be shown now, and whether the answer ends after it. With `last`, nothing is held back.
    pub(super) fn push(&mut self, piece: &str, last: bool) -> (String, bool) {
        let mut text = std::mem::take(&mut self.held) + piece;
        // The one that ends first, so that the cut is the same however the text falls into tokens.
        let found = self.stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at))).min();
        let may_start = |at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[*at..]));
        match (found, text.char_indices().map(|(at, _)| at).find(may_start)) {
            (Some((_, at)), _) => text.truncate(at),
            (None, Some(at)) if !last => self.held = text.split_off(at),
            _ => {}
        }
        (text, found.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cut_is_the_same_however_the_text_is_divided() {
        let cases =
            [("aéaébc", "aé", true), ("xéb!c", "xéb!c", false), ("aéaé", "aéaé", false), ("zzébq", "zzé", true)];
        for (text, expected, stopped) in cases {
            for size in 1..=text.len() {
                let mut stops = Stops::new(vec!["aébc".into(), "zébqq".into(), "bq".into()]);
                let (letters, mut outcome) = (Vec::from_iter(text.chars()), (String::new(), false));
                let pieces = letters.chunks(size).map(|piece| (String::from_iter(piece), false));
                for (piece, last) in pieces.chain([(String::new(), true)]) {
                    if !outcome.1 {
                        let (shown, stopped) = stops.push(&piece, last);
                        outcome = (outcome.0 + &shown, stopped);
                    }
                }
                assert_eq!(outcome, (expected.to_owned(), stopped), "{text} in pieces of {size}");
            }
        }
    }
}
