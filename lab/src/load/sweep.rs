//! The search for the highest rate within the SLO: it doubles or halves until it has both outcomes, and then bisects.

const MOST_PASSES: usize = 10;
/// It stops once a rate that passed and one that failed are this close.
const CLOSE: f64 = 1.2;

#[derive(Default)]
pub(super) struct Sweep {
    pub(super) passed: Option<f64>,
    failed: Option<f64>,
    passes: usize,
}

impl Sweep {
    /// The next rate to try, if any.
    pub(super) fn after(&mut self, rate: f64, passed: bool) -> Option<f64> {
        *if passed { &mut self.passed } else { &mut self.failed } = Some(rate);
        self.passes += 1;
        match (self.passed, self.failed) {
            _ if self.passes == MOST_PASSES => None,
            (Some(low), Some(high)) => (high / low > CLOSE).then(|| (low * high).sqrt()),
            (Some(low), None) => Some(2.0 * low),
            // Each halving doubles the time that a pass takes.
            (None, _) => (self.passes < 4).then_some(rate / 2.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_just_below_the_capacity_from_either_side_or_finds_none() {
        let search = |capacity: f64| {
            let (mut sweep, mut next) = (Sweep::default(), Some(4.0));
            while let Some(rate) = next {
                next = sweep.after(rate, rate <= capacity);
            }
            sweep.passed
        };
        for capacity in [0.7, 4.0, 23.0, 300.0] {
            assert!((capacity / CLOSE..=capacity).contains(&search(capacity).unwrap()), "{capacity}");
        }
        assert_eq!(search(0.1), None);
    }
}
