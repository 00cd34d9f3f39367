//! Starts the demo's workers, and takes one request through them.

use std::time::{Duration, Instant};

use super::messages::{Event, Order, Prefill, Setup, Transfer};
use crate::{
    child::{Child, Children},
    clock::Stamp,
    failure::{Failure, Result},
    flags::Side,
};

pub struct Cluster {
    children: Children<Event>,
    timeout: Duration,
    decode: Child,
    /// None if the decode worker prefills for itself.
    prefill: Option<Child>,
    /// The lane's name, and how it works.
    pub lane: Option<(String, String)>,
}

/// What happened to a request, and when.
#[derive(Default)]
pub struct Trace {
    pub asked: Stamp,
    pub reserved: Stamp,
    pub prefill: Prefill,
    pub transfer: Option<Transfer>,
    pub arrived: Stamp,
    pub decoding: Stamp,
    pub first_token: Stamp,
    pub last_token: Stamp,
    pub tokens: Vec<u32>,
}

impl Cluster {
    pub fn start(setup: &Setup) -> Result<Self> {
        let mut children = Children::new();
        let decode = children.spawn("demo-worker", "decode worker")?;
        let prefill = (!setup.local).then(|| children.spawn("demo-worker", "prefill worker")).transpose()?;
        let mut cluster = Self { children, timeout: setup.timeout, decode, prefill, lane: None };

        let mut addresses = Vec::new();
        for (worker, side) in cluster.workers().zip([Side::Sender, Side::Receiver]) {
            let Event::Ready(address) = cluster.ask(worker, &(setup, side))? else { return Err(out_of_turn()) };
            addresses.extend(address);
        }
        // Each dials the other, and both get the same session.
        for (worker, &address) in cluster.workers().zip(addresses.iter().rev()) {
            let connected = cluster.ask(worker, &Order::Connect(address))?;
            let Event::Connected { lane, description } = connected else { return Err(out_of_turn()) };
            cluster.lane = Some((lane, description));
        }
        Ok(cluster)
    }

    /// Calls `on_token` with each token of the answer as it comes.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        layerwise: bool,
        mut on_token: impl FnMut(u32) -> Result<()>,
    ) -> Result<Trace> {
        match self.prefill {
            Some(_) => self.children.order(self.decode, &Order::Decode { tokens: prompt.len() })?,
            None => self.children.order(self.decode, &Order::Local { prompt: prompt.to_vec() })?,
        }
        let mut trace = Trace::default();
        let mut finished = false;
        let mut prefilled = false;
        while !(finished && prefilled && trace.transfer.is_some() == self.prefill.is_some()) {
            match self.next()? {
                Event::Reserved { asked, reserved } => {
                    trace.asked = asked;
                    trace.reserved = reserved;
                    if let Some(prefill) = self.prefill {
                        self.children.order(prefill, &Order::Prefill { prompt: prompt.to_vec(), layerwise })?;
                    }
                }
                Event::Prefilled(times) => {
                    trace.prefill = times;
                    prefilled = true;
                }
                Event::Sent(transfer) => trace.transfer = Some(transfer),
                Event::Decoding { arrived, started } => {
                    trace.arrived = arrived;
                    trace.decoding = started;
                }
                Event::Token(token) => {
                    trace.last_token = Stamp::now();
                    if trace.tokens.is_empty() {
                        trace.first_token = trace.last_token;
                    }
                    trace.tokens.push(token);
                    on_token(token)?;
                }
                Event::Finished => finished = true,
                _ => return Err(out_of_turn()),
            }
        }
        Ok(trace)
    }

    /// Whether both workers hold the same bits for the prompt, or none if there is only one worker.
    pub fn compare_kv(&mut self) -> Result<Option<bool>> {
        let Some(prefill) = self.prefill else { return Ok(None) };
        match (self.ask(prefill, &Order::Digest)?, self.ask(self.decode, &Order::Digest)?) {
            (Event::Digest(sent), Event::Digest(received)) => Ok(Some(sent == received)),
            _ => Err(out_of_turn()),
        }
    }

    /// Sends the last prompt's KV again, all at once, and says how long that took. Both workers then drop it.
    pub fn time_bulk_transfer(&mut self) -> Result<Duration> {
        let prefill = self.prefill.ok_or_else(out_of_turn)?;
        match (self.ask(self.decode, &Order::ReceiveAgain)?, self.ask(prefill, &Order::SendAgain)?) {
            (Event::Reserved { .. }, Event::Sent(transfer)) => Ok(transfer.exposed),
            _ => Err(out_of_turn()),
        }
    }

    fn workers(&self) -> impl Iterator<Item = Child> + use<> {
        self.prefill.into_iter().chain([self.decode])
    }

    fn ask(&mut self, worker: Child, order: &impl serde::Serialize) -> Result<Event> {
        self.children.order(worker, order)?;
        self.next()
    }

    fn next(&self) -> Result<Event> {
        let silent = || Failure::runtime(format!("the workers were silent for {:?}; raise --timeout", self.timeout));
        self.children.next(Instant::now() + self.timeout)?.ok_or_else(silent)
    }
}

fn out_of_turn() -> Failure {
    Failure::runtime("a worker answered out of turn")
}
