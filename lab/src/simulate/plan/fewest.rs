//! Finds the least count that is enough, with few tries near a guess.

use crate::failure::Result;

/// From 1 to `most`, if more is never worse. None if even `most` is not enough.
pub(super) fn fewest(
    guess: usize,
    most: usize,
    mut is_enough: impl FnMut(usize) -> Result<bool>,
) -> Result<Option<usize>> {
    if most == 0 {
        return Ok(None);
    }
    let mut count = guess.clamp(1, most);
    let mut stride = count.div_ceil(4);
    let mut too_few = 0;
    let mut enough = None;
    loop {
        if is_enough(count)? {
            enough = Some(count);
        } else {
            too_few = count;
        }
        count = match enough {
            None if count == most => return Ok(None),
            None => most.min(count + stride),
            Some(enough) if enough == too_few + 1 => return Ok(Some(enough)),
            Some(enough) => enough.saturating_sub(stride).max(too_few.midpoint(enough)),
        };
        stride = most.min(2 * stride);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_is_found_from_any_guess_and_no_count_is_tried_twice() {
        for least in 1..=41 {
            for guess in 0..=45 {
                let mut tried = Vec::new();
                let found = fewest(guess, 40, |count| {
                    assert!((1..=40).contains(&count) && !tried.contains(&count) && tried.len() < 12);
                    tried.push(count);
                    Ok(count >= least)
                });
                assert_eq!(found.unwrap(), (least <= 40).then_some(least));
            }
        }
    }
}
