//! The requests that a load test or a simulation makes: when, how long, and which prefixes they share.

mod item;
mod synthetic;
pub mod trace;

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use fastrand::Rng;
pub use item::Item;
pub(crate) use item::Passage;
use synthetic::Named;
use trace::{MAX_REQUESTS, TimeUnit};

use crate::{
    digits::rough,
    failure::{Failure, Result},
    flags::{count, label, number},
    output,
};

const BURST: usize = 8;
/// A trace's own rate is doubted outside these, as is a pause of most of its time. Fewer requests say too little.
const LIKELY_RATES: std::ops::Range<f64> = 0.01..500.0;
const ENOUGH_TO_DOUBT: usize = 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Arrivals {
    /// Independent of each other
    Poisson,
    /// Eight at once, with the bursts independent of each other
    Bursty,
    /// At equal gaps
    Even,
}

#[derive(clap::Args)]
pub(crate) struct WorkloadFlags {
    /// A made-up workload [default: chat]
    #[arg(long, value_enum, value_name = "NAME", conflicts_with = "trace")]
    workload: Option<Named>,
    /// A trace in the format of Mooncake, Qwen-Bailian, Azure or BurstGPT, which may be compressed
    #[arg(long, value_name = "F")]
    trace: Option<PathBuf>,
    /// The tokens that each of a trace's hash_ids stands for [default: its format's]
    #[arg(long, value_name = "N", requires = "trace", value_parser = count::<1_000_000>)]
    trace_block_tokens: Option<usize>,
    /// The unit of a trace's times, where they are numbers [default: its format's]
    #[arg(long, value_enum, value_name = "UNIT", requires = "trace")]
    trace_time_unit: Option<TimeUnit>,
    /// Mean requests a second [default: a trace's own, or 1]
    #[arg(long, value_name = "R", value_parser = number::<1_000_000>)]
    pub(crate) rate: Option<f64>,
    /// When requests come [default: at a trace's own times, or as suits the workload]
    #[arg(long, value_enum)]
    arrivals: Option<Arrivals>,
    /// The first N requests [default: all of a trace]
    #[arg(long, value_name = "N", value_parser = count::<MAX_REQUESTS>)]
    pub(crate) requests: Option<usize>,
    /// Multiplies the length of every prompt and answer
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = number::<100>)]
    length_scale: f64,
    /// Decides the lengths and times that are random
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

/// At least one request, in order of time from 0.
#[derive(Clone)]
pub(crate) struct Workload {
    pub(crate) name: String,
    pub(crate) items: Vec<Item>,
}

impl WorkloadFlags {
    /// `usual` is the number of requests of a made-up workload, unless the flags say.
    pub(crate) fn build(&self, usual: usize) -> Result<Workload> {
        let mut random = Rng::with_seed(self.seed);
        let mut arrivals = self.arrivals;
        let mut workload = match &self.trace {
            Some(path) => self.read_trace(path)?,
            None => {
                let named = self.workload.unwrap_or(Named::Chat);
                arrivals.get_or_insert(if named == Named::Bursts { Arrivals::Bursty } else { Arrivals::Poisson });
                Workload { name: label(named), items: named.make(self.requests.unwrap_or(usual), &mut random) }
            }
        };
        workload.items.iter_mut().for_each(|item| item.scale(self.length_scale));
        let rate = self.rate.or(workload.rate()).or(arrivals.map(|_| 1.0));
        arrivals.into_iter().for_each(|arrivals| arrivals.assign(&mut workload.items, &mut random));
        if self.rate.is_some() && arrivals.is_none() && workload.rate().is_none() && workload.items.len() > 1 {
            return Err(Failure::input(
                "those requests all have one time, so --rate cannot stretch them; add --arrivals",
            ));
        }
        Ok(match rate {
            Some(rate) => workload.at_rate(rate),
            None => workload,
        })
    }

    fn read_trace(&self, path: &Path) -> Result<Workload> {
        let overrides = trace::Overrides { block_tokens: self.trace_block_tokens, time_unit: self.trace_time_unit };
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        let workload = Workload { name, items: trace::read(path, self.requests, overrides)? };
        if let Some(doubt) = workload.doubt_about_times() {
            output::progress(&doubt);
        }
        Ok(workload)
    }
}

impl Arrivals {
    fn assign(self, items: &mut [Item], random: &mut Rng) {
        let mut at = 0.0;
        for (index, item) in items.iter_mut().enumerate() {
            item.at = at;
            at += match self {
                Self::Bursty if (index + 1) % BURST != 0 => 0.0,
                Self::Even => 1.0,
                Self::Poisson | Self::Bursty => -(1.0 - random.f64()).ln(),
            };
        }
    }
}

impl Workload {
    /// None if all requests come at once.
    pub(crate) fn rate(&self) -> Option<f64> {
        let span = self.items.last()?.at;
        (span > 0.0).then(|| (self.items.len() - 1) as f64 / span)
    }

    pub(crate) fn describe(&self) -> String {
        self.rate().map_or(format!("{}, all at once", self.name), |rate| {
            format!("{} at {} a second", self.name, (rate * 1e3).round() / 1e3)
        })
    }

    pub(crate) fn at_rate(mut self, rate: f64) -> Self {
        let stretch = self.rate().map_or(1.0, |own| own / rate);
        self.items.iter_mut().for_each(|item| item.at *= stretch);
        self
    }

    /// Plays it again and again at its rate, until it has this many requests. No round shares a prefix with another.
    pub(crate) fn repeat_up_to(&mut self, requests: usize) {
        let count = self.items.len();
        let Some(rate) = self.rate() else { return };
        for index in count..requests {
            let mut item = self.items[index - count].clone();
            item.at += count as f64 / rate;
            item.shared.iter_mut().for_each(|passage| passage.name = Rng::with_seed(passage.name).u64(..));
            self.items.push(item);
        }
    }

    fn doubt_about_times(&self) -> Option<String> {
        let rate = self.rate().filter(|_| self.items.len() >= ENOUGH_TO_DOUBT)?;
        let pause = self.items.windows(2).map(|pair| pair[1].at - pair[0].at).fold(0.0, f64::max);
        if pause > 0.9 * self.items.last()?.at {
            return Some(format!(
                "Most of {} is one pause of {} s; check it for a wrong time",
                self.name,
                rough(pause)
            ));
        }
        let doubt = format!("{} has {} requests a second; if not, give --trace-time-unit", self.name, rough(rate));
        (!LIKELY_RATES.contains(&rate)).then_some(doubt)
    }

    pub(crate) fn mean(&self, of: impl Fn(&Item) -> usize) -> f64 {
        self.items.iter().map(of).sum::<usize>() as f64 / self.items.len() as f64
    }
}
