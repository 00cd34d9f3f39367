//! When a rail codes its slices: only while its link is slower than the codec, and is measured to gain from it.

use crate::{Coding, transport::Capacity};

/// The busy seconds over which a rate is measured before each decision.
const SPELL: f64 = 0.02;
/// The spells between two trials of the way that was slower.
const REST: u32 = 40;
/// The share of a lane's threads that the codec may take. They also have the socket to serve.
const CODEC_SHARE: f64 = 0.25;
/// What coding must gain to be worth its CPU time.
const LEAST_GAIN: f64 = 1.05;

#[derive(Clone, Copy, Default)]
pub(crate) struct Switch {
    coding: Option<Coding>,
    /// Bytes a second at and above which the link is not coded. With none, it always is.
    limit: Option<f64>,
    on: bool,
    /// The rate of the last spell without coding.
    plain: f64,
    /// The spells left until the other way is tried.
    rest: u32,
    bytes: f64,
    seconds: f64,
}

impl Switch {
    pub(crate) fn always(coding: Coding) -> Self {
        Self { coding: Some(coding), on: true, ..Self::default() }
    }

    /// `rate` is what one thread codes in a second.
    pub(crate) fn measured(rate: f64, capacity: Capacity) -> Self {
        let limit = CODEC_SHARE * rate * capacity.streams as f64;
        let (on, plain) = (capacity.nominal_rate < limit, capacity.nominal_rate);
        Self {
            coding: Some(Coding::Lossless),
            limit: Some(limit),
            on,
            plain,
            rest: if on { REST } else { 0 },
            ..Self::default()
        }
    }

    pub(super) fn coding(&self) -> Option<Coding> {
        self.coding.filter(|_| self.on)
    }

    /// A slice of `bytes` before coding took the link `seconds`.
    pub(super) fn delivered(&mut self, coded: bool, bytes: usize, seconds: f64) {
        let Some(limit) = self.limit.filter(|_| coded == self.on) else { return };
        self.bytes += bytes as f64;
        self.seconds += seconds;
        if self.seconds < SPELL {
            return;
        }
        let rate = std::mem::take(&mut self.bytes) / std::mem::take(&mut self.seconds);
        self.rest = self.rest.saturating_sub(1);
        if !self.on {
            self.plain = rate;
            // On a link this slow the codec cannot be what holds it up, so there is nothing to try.
            if rate < limit / 2.0 || rate < limit && self.rest == 0 {
                (self.on, self.rest) = (true, REST);
            }
        } else if rate >= limit / 2.0 {
            if rate < LEAST_GAIN * self.plain {
                (self.on, self.rest) = (false, REST);
            } else if self.rest == 0 {
                self.on = false;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of five busy seconds spent coding, on a link with these rates in GB/s.
    fn coded_share(switch: &mut Switch, plain: f64, coded: f64) -> f64 {
        let step = |_: &u32| {
            let on = switch.coding().is_some();
            switch.delivered(on, (if on { coded } else { plain } * 1e6) as usize, 1e-3);
            on
        };
        (0..5000).filter(step).count() as f64 / 5000.0
    }

    #[test]
    fn coding_follows_the_link_and_stops_where_it_does_not_pay() {
        let switch = &mut Switch::measured(2e9, Capacity::new(2, 1 << 20, 3e9));
        assert_eq!(coded_share(switch, 3.0, 1.5), 0.0);
        assert!(coded_share(switch, 0.1, 0.14) > 0.99);
        assert!(coded_share(switch, 0.6, 0.85) > 0.95);
        assert!(coded_share(switch, 3.0, 1.5) < 0.2);
        assert_eq!(coded_share(switch, 3.0, 1.5), 0.0);
        assert!(coded_share(switch, 0.9, 0.7) < 0.05);
    }
}
