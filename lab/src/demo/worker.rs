//! One process of the demo: an engine, a pool, and a fabric around that pool.

use std::{net::Ipv4Addr, time::Instant};

use kvfabric::{Device, Fabric, HandoffId, Key, Pages, Peer, Pool, Received, Report, Sending, pool::Part};
use kvfabric_engine::{Checkpoint, Engine, Sampler};
use pollster::block_on;

use super::{
    layer_times::LayerTimes,
    messages::{Event, Order, Prefill, Setup, Transfer},
};
use crate::{
    child::Parent,
    clock::Stamp,
    failure::{Failure, Result},
    flags::Side,
};

const HANDOFF: HandoffId = HandoffId(1);
const SECOND_HANDOFF: HandoffId = HandoffId(2);

struct Worker<'a> {
    parent: &'a Parent,
    setup: Setup,
    engine: Engine,
    sampler: Sampler,
    pool: Pool,
}

pub fn work(parent: &Parent) -> Result<()> {
    let mut worker = Worker::load(parent)?;
    let fabric = (!worker.setup.local).then(|| worker.listen()).transpose()?;
    parent.tell(&Event::Ready(fabric.as_ref().and_then(Fabric::local_address)))?;

    let mut peer = None;
    let mut prompt_kv = None;
    loop {
        match (parent.order()?, &fabric, &peer) {
            (Order::Digest, ..) => parent.tell(&Event::Digest(digest(prompt_kv.as_ref().ok_or_else(out_of_turn)?)?))?,
            (Order::Connect(address), Some(fabric), _) => {
                let peer = peer.insert(block_on(fabric.connect(address))?);
                parent.tell(&Event::Connected { lane: peer.lane().into(), description: peer.describe().into() })?;
            }
            (Order::Prefill { prompt, layerwise }, _, Some(peer)) => {
                drop(prompt_kv.take());
                prompt_kv = Some(worker.prefill_and_send(peer, &prompt, layerwise)?);
            }
            (Order::Decode { tokens }, _, Some(peer)) => {
                drop(prompt_kv.take());
                prompt_kv = Some(worker.receive_and_decode(peer, tokens)?);
            }
            (Order::SendAgain, _, Some(peer)) => worker.send_again(peer, &prompt_kv.take().ok_or_else(out_of_turn)?)?,
            (Order::ReceiveAgain, _, Some(peer)) => {
                drop(prompt_kv.take());
                worker.receive_again(peer)?;
            }
            (Order::Local { prompt }, ..) => worker.prefill_and_decode(&prompt)?,
            _ => return Err(out_of_turn()),
        }
    }
}

fn out_of_turn() -> Failure {
    Failure::runtime("a worker got its orders out of turn")
}

impl<'a> Worker<'a> {
    fn load(parent: &'a Parent) -> Result<Self> {
        let (setup, side): (Setup, Side) = parent.order()?;
        let mut engine = Engine::load(&Checkpoint::open(&setup.engine.model)?, setup.engine.options(side))?;
        let layout = engine.config().layout(setup.engine.kv_dtype.into());
        let pool = Pool::on_device(layout, layout.pages_for(setup.prompt_tokens + setup.max_tokens), engine.device())?;
        // A running server is warm. One token brings mapped weights into memory, but a GPU loads kernels for each size.
        let warm_up = vec![0; if engine.device() == Device::Host { 1 } else { setup.prompt_tokens }];
        engine.prefill(&mut pool.try_reserve(warm_up.len())?, &warm_up, |_| {})?;
        Ok(Self { parent, sampler: setup.sampling.sampler()?, setup, engine, pool })
    }

    fn listen(&self) -> Result<Fabric> {
        let options = self.setup.lane.options(self.engine.fingerprint())?.with_key(Key::new(&self.setup.secret)?);
        Ok(Fabric::new(self.pool.clone(), options.with_listen((Ipv4Addr::LOCALHOST, 0)))?)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.setup.timeout
    }

    /// Returns the first token. With a hand-off, each layer is released as soon as it is written.
    fn prefill(&mut self, pages: &mut Pages, prompt: &[u32], handoff: Option<&Sending>) -> Result<(u32, Prefill)> {
        let mut times = LayerTimes::new(self.engine.device());
        let started = Stamp::now();
        let logits = self.engine.prefill(pages, prompt, |kv| {
            handoff.inspect(|handoff| crate::cluster::worker::release(handoff, &kv));
            times.note(kv);
        })?;
        let token = self.sampler.sample(logits, prompt.len())?;
        let ended = Stamp::now();
        Ok((token, Prefill { started, written: times.finish(), ended }))
    }

    fn prefill_and_send(&mut self, peer: &Peer, prompt: &[u32], layerwise: bool) -> Result<Pages> {
        let mut pages = self.pool.try_reserve(prompt.len())?;
        let handoff = peer.send(HANDOFF, &pages, self.deadline())?;
        let (token, times) = self.prefill(&mut pages, prompt, layerwise.then_some(&handoff))?;
        let report = block_on(handoff.commit_with(token.to_le_bytes()))?;
        self.parent.tell(&Event::Prefilled(times))?;
        self.parent.tell(&Event::Sent(transfer(report)))?;
        Ok(pages)
    }

    fn receive_and_decode(&mut self, peer: &Peer, tokens: usize) -> Result<Pages> {
        let asked = Stamp::now();
        let arriving = peer.receive(HANDOFF, self.pool.try_reserve(tokens)?, self.deadline());
        self.parent.tell(&Event::Reserved { asked, reserved: Stamp::now() })?;
        let Received { mut pages, note, .. } = block_on(arriving)?;
        let arrived = Stamp::now();
        let token = note.try_into().map_err(|_| Failure::runtime("the hand-off came without its first token"))?;
        self.decode(&mut pages, u32::from_le_bytes(token), arrived)?;
        pages.truncate(tokens);
        Ok(pages)
    }

    fn send_again(&self, peer: &Peer, pages: &Pages) -> Result<()> {
        let report = block_on(peer.send(SECOND_HANDOFF, pages, self.deadline())?.commit_with([]))?;
        self.parent.tell(&Event::Sent(transfer(report)))
    }

    fn receive_again(&self, peer: &Peer) -> Result<()> {
        let asked = Stamp::now();
        let arriving = peer.receive(SECOND_HANDOFF, self.pool.try_reserve(self.setup.prompt_tokens)?, self.deadline());
        self.parent.tell(&Event::Reserved { asked, reserved: Stamp::now() })?;
        block_on(arriving)?;
        Ok(())
    }

    fn prefill_and_decode(&mut self, prompt: &[u32]) -> Result<()> {
        let asked = Stamp::now();
        let mut pages = self.pool.try_reserve(prompt.len())?;
        self.parent.tell(&Event::Reserved { asked, reserved: Stamp::now() })?;
        let (token, times) = self.prefill(&mut pages, prompt, None)?;
        self.decode(&mut pages, token, times.ended)?;
        self.parent.tell(&Event::Prefilled(times))
    }

    fn decode(&mut self, pages: &mut Pages, mut token: u32, arrived: Stamp) -> Result<()> {
        let started = Stamp::now();
        self.parent.tell(&Event::Token(token))?;
        self.parent.tell(&Event::Decoding { arrived, started })?;
        for position in (pages.tokens()..).take(self.setup.max_tokens - 1) {
            if self.engine.config().end_tokens.contains(&token) {
                break;
            }
            pages.grow(position + 1)?;
            token = self.engine.decode_and_sample(pages, position, token, &mut self.sampler)?;
            self.parent.tell(&Event::Token(token))?;
        }
        self.parent.tell(&Event::Finished)
    }
}

fn transfer(Report { bytes, wire_bytes, queued, wire, exposed, slices, .. }: Report) -> Transfer {
    let slices = slices.into_iter().map(|slice| (slice.layers, Stamp::of(slice.sent)..Stamp::of(slice.landed)));
    Transfer { bytes, wire_bytes, queued, wire, exposed, slices: slices.collect() }
}

fn digest(pages: &Pages) -> Result<String> {
    let layout = pages.pool().layout();
    let mut hasher = blake3::Hasher::new();
    let mut bytes = vec![0; layout.heads * layout.head_bytes()];
    for layer in 0..layout.layers {
        for (token, part) in (0..pages.tokens()).flat_map(|token| [(token, Part::K), (token, Part::V)]) {
            pages.read(layer, part, token, &mut bytes)?;
            hasher.update(&bytes);
        }
    }
    Ok(hasher.finalize().to_string())
}
