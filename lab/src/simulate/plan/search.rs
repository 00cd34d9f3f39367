//! Simulates clusters of different sizes, until it has the smallest for each policy.

use std::fmt;

use indicatif::ProgressBar;
use kvfabric_scheduler::{Policy, Slo};
use parking_lot::Mutex;

use super::{Hardware, MAX_WORKERS, fewest::fewest, policy_name};
use crate::{
    digits::rough,
    failure::Result,
    output,
    results::Record,
    simulate::{Mode, Setup, StoreFlags},
    workload::Workload,
};

/// The link speeds that are tried, in each power of ten.
const ROUND_SPEEDS: [f64; 6] = [1.0, 1.5, 2.0, 3.0, 5.0, 7.0];

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Cluster {
    pub(super) policy: Policy,
    pub(super) prefill: usize,
    pub(super) decode: usize,
}

/// What a worker of each role costs for an hour.
#[derive(Clone, Copy)]
pub(super) struct Prices {
    pub(super) prefill: f64,
    pub(super) decode: f64,
}

impl fmt::Display for Cluster {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.policy {
            Policy::Local => write!(out, "{} in all", self.decode),
            _ => write!(out, "{} prefill and {} decode", self.prefill, self.decode),
        }
    }
}

impl Cluster {
    fn workers(self) -> usize {
        self.prefill + self.decode
    }
}

impl Prices {
    pub(super) fn of(self, cluster: Cluster) -> f64 {
        self.prefill * cluster.prefill as f64 + self.decode * cluster.decode as f64
    }

    /// The first, of those that cost the same to a millionth.
    pub(super) fn cheapest(self, clusters: impl IntoIterator<Item = Cluster>) -> Option<Cluster> {
        clusters.into_iter().min_by_key(|cluster| (1e6 * self.of(*cluster)).round() as u64)
    }
}

pub(super) struct Search<'a> {
    hardware: &'a Hardware,
    store: StoreFlags,
    workload: &'a Workload,
    slo: Slo,
    attainment: f64,
    prices: Prices,
    /// Whether each cluster so far met the SLO.
    tried: Mutex<Vec<(Cluster, bool)>>,
    /// Shows the cluster under way, but only on a terminal.
    spinner: ProgressBar,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        hardware: &'a Hardware,
        store: StoreFlags,
        workload: &'a Workload,
        slo: Slo,
        attainment: f64,
        prices: Prices,
    ) -> Self {
        output::progress(&format!("Simulating {} requests on each cluster", workload.items.len()));
        let spinner = ProgressBar::new_spinner();
        Self { hardware, store, workload, slo, attainment, prices, tried: Mutex::default(), spinner }
    }

    pub(super) fn local(&self, guess: f64) -> Result<Option<Cluster>> {
        self.announce("Sizing a cluster for the policy local");
        let cluster = |decode| Cluster { policy: Policy::Local, prefill: 0, decode };
        self.smallest(guess.ceil() as usize, self.most_workers(), cluster)
    }

    /// The fewest prefill workers beside plenty of decode workers, and then one more, which may save several of those.
    pub(super) fn split(
        &self,
        local: Option<Cluster>,
        prefill_guess: f64,
        decode_guess: f64,
    ) -> Result<Option<Cluster>> {
        self.announce("Sizing a cluster for the policy split");
        let cluster = |prefill, decode| Cluster { policy: Policy::Split, prefill, decode };
        let decode_guess = decode_guess.ceil() as usize;
        let (plenty, prefill_guess, most_prefill) = match local {
            Some(local) => {
                // A prefill role that alone costs more than twice as much would interest nobody.
                let most = 2.0 * self.prices.of(local) / self.prices.prefill + 2.0;
                let plenty = local.decode.min(2 * decode_guess) + 1;
                (plenty, local.decode.saturating_sub(decode_guess), most.max(local.decode as f64) as usize)
            }
            None => (4 * decode_guess + 1, prefill_guess.ceil() as usize, MAX_WORKERS),
        };
        let most_prefill = most_prefill.min(self.most_workers());
        let most_decode = local.map_or(MAX_WORKERS, |local| 2 * local.decode + 2).min(self.most_workers());

        for plenty in [plenty.min(most_decode), most_decode] {
            let Some(ample) = self.smallest(prefill_guess, most_prefill, |prefill| cluster(prefill, plenty))? else {
                continue;
            };
            let first = self.smallest(decode_guess, plenty, |decode| cluster(ample.prefill, decode))?.unwrap_or(ample);
            let fewer = first.decode - 1;
            let second = self.smallest(fewer, fewer, |decode| cluster(ample.prefill + 1, decode))?;
            return Ok(self.prices.cheapest([first].into_iter().chain(second)));
        }
        Ok(None)
    }

    /// With the split cluster's share of prefill workers, and then with half that share if it needs fewer workers.
    pub(super) fn adaptive(&self, local: Option<Cluster>, split: Option<Cluster>) -> Result<Option<Cluster>> {
        let sizes = Vec::from_iter([local, split].into_iter().flatten().map(Cluster::workers));
        let Some(&guess) = sizes.iter().min() else { return Ok(None) };
        self.announce("Sizing a cluster for the policy adaptive");
        let share = split.map_or(0.5, |split| split.prefill as f64 / split.workers() as f64);
        // A count of 1 is the smallest such cluster, with a worker of each role.
        let cluster = |share: f64, count: usize| {
            let prefill = ((share * (count + 1) as f64).round() as usize).clamp(1, count);
            Cluster { policy: Policy::Adaptive, prefill, decode: count + 1 - prefill }
        };
        let most = 2 * guess;
        let first = self.smallest(guess - 1, most, |count| cluster(share, count))?;
        let fewer = first.map_or(most, |first| first.workers() - 2);
        let second = self.smallest(fewer, fewer, |count| cluster(share / 2.0, count))?;
        Ok(self.prices.cheapest(first.into_iter().chain(second)))
    }

    /// The slowest round speed with which it still meets the SLO, or else its own.
    pub(super) fn slowest_link(&self, cluster: Cluster) -> Result<f64> {
        self.announce("Finding the slowest link that is enough");
        let own = self.hardware.decode.link_gbps.max(self.hardware.prefill.link_gbps);
        let all = (-4..6).flat_map(|power| ROUND_SPEEDS.map(|speed| rough(speed * 10f64.powi(power))));
        let speeds = Vec::from_iter(all.filter(|&speed| speed < own));

        // The search starts where the links of the smaller role would be half busy.
        let bits = 8.0 * self.hardware.decode.token_bytes as f64 * self.workload.mean(|item| item.prompt);
        let mean_gbps = self.workload.rate().unwrap_or(0.0) * bits / 1e9 / cluster.prefill.min(cluster.decode) as f64;
        let guess = speeds.partition_point(|&speed| speed < 2.0 * mean_gbps);
        let is_enough = |count: usize| {
            self.spinner.set_message(format!("{} Gb/s", speeds[count - 1]));
            self.meets(&self.hardware.clone().with_links_up_to(speeds[count - 1]), cluster)
        };
        Ok(fewest(guess, speeds.len(), is_enough)?.map_or(own, |count| speeds[count - 1]))
    }

    pub(super) fn record(&self, cluster: Cluster) -> Result<Record> {
        let setup = self.setup(self.hardware, cluster);
        let record = setup.simulate(self.workload)?;
        Ok(setup.titled(record, policy_name(cluster.policy), self.workload))
    }

    fn smallest(&self, guess: usize, most: usize, cluster: impl Fn(usize) -> Cluster) -> Result<Option<Cluster>> {
        Ok(fewest(guess, most, |count| self.is_enough(cluster(count)))?.map(&cluster))
    }

    fn is_enough(&self, cluster: Cluster) -> Result<bool> {
        if let Some(&(_, met)) = self.tried.lock().iter().find(|(tried, _)| *tried == cluster) {
            return Ok(met);
        }
        self.spinner.set_message(cluster.to_string());
        let met = self.meets(self.hardware, cluster)?;
        self.tried.lock().push((cluster, met));
        Ok(met)
    }

    fn meets(&self, hardware: &Hardware, cluster: Cluster) -> Result<bool> {
        let most_misses = ((1.0 - self.attainment) * self.workload.items.len() as f64).ceil() as usize;
        let setup = Setup { most_misses, ..self.setup(hardware, cluster) };
        Ok(setup.simulate(self.workload)?.summary.slo_attainment >= self.attainment)
    }

    fn setup<'h>(&self, hardware: &'h Hardware, Cluster { policy, prefill, decode }: Cluster) -> Setup<'h> {
        Setup {
            hardware,
            store: self.store,
            prefill,
            decode,
            policy,
            mode: Mode::Layerwise,
            slo: self.slo,
            cold: false,
            routers: None,
            most_misses: usize::MAX,
        }
    }

    /// No request needs more than a worker of its own.
    fn most_workers(&self) -> usize {
        MAX_WORKERS.min(self.workload.items.len())
    }

    fn announce(&self, step: &str) {
        self.spinner.suspend(|| output::progress(step));
    }
}

impl Drop for Search<'_> {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}
