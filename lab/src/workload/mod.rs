//! The requests that a load test or a simulation makes: when, how long, and which prefixes they share.

mod fields;
mod synthetic;
pub mod trace;

use std::path::PathBuf;

use clap::ValueEnum;
use fastrand::Rng;
use kvfabric_scheduler::Seconds;
use synthetic::Named;

use crate::{
    failure::{Failure, Result},
    flags::{count, number},
};

const MAX_REQUESTS: usize = 10_000_000;
const MAX_TOKENS: usize = 1 << 24;
const BURST: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub at: Seconds,
    pub(crate) prompt: usize,
    pub(crate) output: usize,
    /// How the prompt starts. The rest of it is its own.
    pub(crate) shared: Vec<Passage>,
}

/// The first `tokens` tokens of an endless text that `name` stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Passage {
    pub(crate) name: u64,
    pub(crate) tokens: usize,
}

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
    /// A trace in the format of Mooncake, Azure or BurstGPT
    #[arg(long, value_name = "F")]
    trace: Option<PathBuf>,
    /// Mean requests a second [default: a trace's own, or 1]
    #[arg(long, value_name = "R", value_parser = number::<1_000_000>)]
    pub(crate) rate: Option<f64>,
    /// When requests come [default: at a trace's own times, or as suits the workload]
    #[arg(long, value_enum)]
    arrivals: Option<Arrivals>,
    /// The first N requests [default: all of a trace]
    #[arg(long, value_name = "N", value_parser = count::<MAX_REQUESTS>)]
    requests: Option<usize>,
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
        let (mut random, named) = (Rng::with_seed(self.seed), self.workload.unwrap_or(Named::Chat));
        let (mut workload, arrivals) = match &self.trace {
            Some(path) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into();
                (Workload { name, items: trace::read(path)? }, self.arrivals)
            }
            None => {
                let suits = if named == Named::Bursts { Arrivals::Bursty } else { Arrivals::Poisson };
                let items = named.make(self.requests.unwrap_or(usual), &mut random);
                (Workload { name: crate::flags::label(named), items }, self.arrivals.or(Some(suits)))
            }
        };
        workload.items.truncate(self.requests.unwrap_or(usize::MAX));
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

    pub(crate) fn mean(&self, of: impl Fn(&Item) -> usize) -> f64 {
        self.items.iter().map(of).sum::<usize>() as f64 / self.items.len() as f64
    }
}

impl Item {
    /// Passages end where their scaled ends fall, so prompts that shared a prefix still do.
    fn scale(&mut self, by: f64) {
        let scaled = |tokens: usize| ((tokens as f64 * by).round() as usize).min(MAX_TOKENS);
        (self.prompt, self.output) = (scaled(self.prompt).max(1), scaled(self.output).max(1));
        let mut end = 0;
        for passage in &mut self.shared {
            end += passage.tokens;
            passage.tokens = scaled(end) - scaled(end - passage.tokens);
        }
    }

    /// The prompt, as numbers of any size. `salt` changes all of it, and `own` the part that is not shared.
    pub(crate) fn contents(&self, salt: u64, own: u64) -> impl Iterator<Item = u32> {
        let passages = self.shared.iter().copied().chain([Passage { name: own, tokens: self.prompt }]);
        let text = move |Passage { name, tokens }| {
            let mut random = Rng::with_seed(Rng::with_seed(name).u64(..) ^ salt);
            std::iter::repeat_with(move || random.u32(..)).take(tokens)
        };
        passages.flat_map(text).take(self.prompt)
    }

    /// A number for each whole page of the shared part. Prompts have the same as far as they have the same text.
    pub(crate) fn shared_pages(&self, page_tokens: usize) -> Vec<u32> {
        let (mut pages, mut end, mut story) = (Vec::new(), 0, 0u64);
        for passage in &self.shared {
            story = Rng::with_seed(story ^ passage.name ^ (end as u64).rotate_left(40)).u64(..);
            end += passage.tokens;
            pages.resize(end.min(self.prompt) / page_tokens, story as u32);
        }
        pages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_keep_their_shared_prefix_at_any_scale() {
        let item = |names: [u64; 2]| {
            let mut item = Item {
                at: 0.0,
                prompt: 1100,
                output: 9,
                shared: names.map(|name| Passage { name, tokens: 512 }).into(),
            };
            item.scale(0.1);
            item
        };
        let (a, b) = (item([1, 2]), item([1, 3]));
        let alike =
            |salt, other: &Item| a.contents(0, 7).zip(other.contents(salt, 8)).take_while(|(a, b)| a == b).count();
        assert_eq!(
            (a.contents(0, 7).count(), a.output, alike(0, &a), alike(0, &b), alike(1, &a)),
            (110, 1, 102, 51, 0)
        );
        let (a, b) = (a.shared_pages(16), b.shared_pages(16));
        assert_eq!((a.len(), a.iter().zip(&b).take_while(|(a, b)| a == b).count()), (6, 3));
    }
}
