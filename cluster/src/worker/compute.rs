//! One step on the compute thread, with each layer's KV released as soon as it is written.

use std::time::Instant;

use kvfabric::{Pages, Sending};
use kvfabric_engine::{Engine, Input, Sampler, Written};
use kvfabric_scheduler::Seconds;

use crate::messages::JobId;

/// What a job lends to the compute thread for a step.
pub(super) struct Sequence {
    pub(super) pages: Pages,
    pub(super) sampler: Sampler,
    pub(super) handoff: Option<Sending>,
}

pub(super) struct Piece {
    pub(super) id: JobId,
    pub(super) sequence: Sequence,
    pub(super) position: usize,
    pub(super) tokens: Vec<u32>,
    /// It reaches the sequence's end, so a new token follows.
    pub(super) samples: bool,
}

pub(super) struct Stepped {
    pub(super) pieces: Vec<Piece>,
    pub(super) tokens: kvfabric_engine::Result<Vec<Option<u32>>>,
    pub(super) took: Seconds,
    /// Each layer, from when the one before had written its KV until it had. A GPU's times are not known here.
    pub(super) layers: Vec<LayerTime>,
}

#[derive(Clone, Copy)]
pub(super) struct LayerTime {
    pub(super) layer: usize,
    pub(super) start: Instant,
    pub(super) end: Instant,
}

pub(super) fn step(engine: &mut Engine, mut pieces: Vec<Piece>) -> Stepped {
    let started = Instant::now();
    let (mut inputs, mut samplers, mut handoffs) = (Vec::new(), Vec::new(), Vec::new());
    for Piece { sequence, position, tokens, samples, .. } in &mut pieces {
        let input = Input::new(&mut sequence.pages, *position, tokens);
        inputs.push(if *samples { input } else { input.without_logits() });
        samplers.push(&mut sequence.sampler);
        handoffs.push(sequence.handoff.as_ref());
    }
    let mut layers: Vec<LayerTime> = Vec::new();
    // Without a counter, the layers come with events.
    let _ = engine.count_layers(handoffs.iter().any(Option::is_some));
    let tokens = engine.step_and_sample(&mut inputs, &mut samplers, |kv| {
        handoffs[kv.input].inspect(|handoff| release(handoff, &kv));
        let is_computed = kv.ready.is_none() && kv.mark.is_none();
        if handoffs[kv.input].is_some() && is_computed && layers.last().is_none_or(|last| last.layer != kv.layer) {
            let start = layers.last().map_or(started, |last| last.end);
            layers.push(LayerTime { layer: kv.layer, start, end: Instant::now() });
        }
    });
    Stepped { pieces, tokens, took: started.elapsed().as_secs_f64(), layers }
}

pub fn release(handoff: &Sending, kv: &Written) {
    match (&kv.mark, &kv.ready) {
        (Some(mark), _) => handoff.release_at(mark, kv.layer, kv.tokens.end),
        (None, Some(event)) => handoff.release_after(event.clone(), kv.layer, kv.tokens.end),
        (None, None) => handoff.release_tokens(kv.layer, kv.tokens.end),
    }
}
