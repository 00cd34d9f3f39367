//! Hand-offs over shared links. Each worker has one link, and bytes need the sender's and the receiver's at once.

use std::collections::HashMap;

use kvfabric_scheduler::{Link, Seconds};

use super::{
    Mode, Profile,
    journal::{Journal, Stage},
};
use crate::cluster::messages::Layers;

/// A layer's K and V exist this far into its compute, after their projection.
const WRITTEN_AT: f64 = 0.1;

struct Handoff {
    from: usize,
    to: usize,
    prompt: usize,
    started: Seconds,
    /// When the receiver had room, and the first token that has not been sent to it.
    room: Option<(Seconds, usize)>,
    /// Each step of its prefill: the start, the end, and one past its last token.
    steps: Vec<(Seconds, Seconds, usize)>,
    /// What has been given to the link: from when, its bytes, and its step if its layers leave one by one.
    bursts: Vec<(Seconds, f64, Option<usize>)>,
    through: Seconds,
}

pub(super) struct Network<'a> {
    profile: &'a Profile,
    mode: Mode,
    /// When each worker's link is through with what it has been given.
    free: Vec<Seconds>,
    handoffs: HashMap<usize, Handoff>,
}

impl<'a> Network<'a> {
    pub(super) fn new(profile: &'a Profile, mode: Mode, workers: usize) -> Self {
        Self { profile, mode, free: vec![0.0; workers], handoffs: HashMap::new() }
    }

    pub(super) fn open(&mut self, request: usize, (from, to): (usize, usize), prompt: usize) {
        let (started, room, steps, bursts, through) = Default::default();
        self.handoffs.insert(request, Handoff { from, to, prompt, started, room, steps, bursts, through });
    }

    /// The sender and the receiver.
    pub(super) fn ends(&self, request: usize) -> (usize, usize) {
        (self.handoffs[&request].from, self.handoffs[&request].to)
    }

    /// The scheduler expects bytes to leave during prefill. In bulk they do not, which it sees as latency.
    pub(super) fn estimate(&self, (from, to): (usize, usize), usual_tokens: f64, now: Seconds) -> Link {
        let unhidden =
            if self.mode == Mode::Bulk { usual_tokens * self.profile.token_bytes as f64 / self.rate() } else { 0.0 };
        Link::new(
            self.profile.link_latency_s + unhidden,
            self.rate(),
            (self.free[from].max(self.free[to]) - now).max(0.0),
        )
    }

    /// A step from `now` until `end` computes the tokens before `tokens`. Gives the time of the commit, once known.
    pub(super) fn computing(&mut self, request: usize, tokens: usize, now: Seconds, end: Seconds) -> Option<Seconds> {
        let handoff = self.handoffs.get_mut(&request)?;
        handoff.started = handoff.steps.first().map_or(now, |first| first.0);
        handoff.steps.push((now, end, tokens));
        self.send(request, now)
    }

    /// The receiver has pages, and lacks the tokens from `cached` on. Gives the time of the commit, once known.
    pub(super) fn room(&mut self, request: usize, cached: usize, now: Seconds) -> Option<Seconds> {
        self.handoffs.get_mut(&request)?.room = Some((now, cached));
        self.send(request, now)
    }

    /// Accounts for the time since its prefill ended.
    pub(super) fn close(&mut self, request: usize, now: Seconds, journal: &mut Journal) {
        let Some(handoff) = self.handoffs.remove(&request) else { return };
        let (Some((room, _)), Some(&(_, prefilled, _))) = (handoff.room, handoff.steps.last()) else { return };
        journal.add(request, Stage::Reserve, (room - prefilled).max(0.0));
        journal.add(request, Stage::Transfer, now - room.max(prefilled));
        if journal.slowest.as_ref().is_none_or(|(longest, _)| now - handoff.started > *longest) {
            journal.slowest = Some((now - handoff.started, self.timeline(&handoff)));
        }
    }

    fn send(&mut self, request: usize, now: Seconds) -> Option<Seconds> {
        let (rate, layers, token_bytes) = (self.rate(), self.profile.layers as f64, self.profile.token_bytes as f64);
        let handoff = self.handoffs.get_mut(&request)?;
        let ((_, sent), &(start, end, tokens)) = (handoff.room.as_mut()?, handoff.steps.last()?);
        let (last, layerwise) = (tokens == handoff.prompt, self.mode == Mode::Layerwise);
        if !(last || layerwise) {
            return None;
        }
        let (bytes, layer) = (tokens.saturating_sub(*sent) as f64 * token_bytes, (end - start) / layers);
        let (first_ready, last_ready) =
            if layerwise { (start + WRITTEN_AT * layer, end - (1.0 - WRITTEN_AT) * layer) } else { (end, end) };
        let busy = self.free[handoff.from].max(self.free[handoff.to]).max(now);
        let leaves = busy.max(first_ready);
        (self.free[handoff.from], self.free[handoff.to]) = (leaves + bytes / rate, leaves + bytes / rate);
        handoff.through = handoff.through.max(leaves + bytes / rate).max(last_ready + bytes / layers / rate);
        handoff.bursts.push((leaves, bytes, layerwise.then_some(handoff.steps.len() - 1)));
        *sent = tokens.max(*sent);
        last.then(|| handoff.through.max(end) + self.profile.link_latency_s)
    }

    fn timeline(&self, handoff: &Handoff) -> Layers {
        let (count, mut all) = (self.profile.layers as f64, Layers::default());
        let at = |(start, end, _): (Seconds, Seconds, usize), layers: f64| start + (end - start) * layers / count;
        let ms = |moment: Seconds| 1e3 * (moment - handoff.started);
        for (&step, layer) in handoff.steps.iter().flat_map(|step| (0..count as u16).map(move |layer| (step, layer))) {
            all.compute.push((layer, ms(at(step, layer.into())), ms(at(step, f64::from(layer) + 1.0))));
        }
        for &(mut free, bytes, step) in &handoff.bursts {
            for layer in 0..count as u16 {
                let leaves = step.map_or(free, |step| at(handoff.steps[step], f64::from(layer) + WRITTEN_AT).max(free));
                free = leaves + bytes / count / self.rate();
                all.transfer.push((layer, ms(leaves), ms(free)));
            }
        }
        all.shortened()
    }

    fn rate(&self) -> f64 {
        self.profile.link_gbps * 1e9 / 8.0
    }
}
