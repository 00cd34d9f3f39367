//! The `ucx` lane: one UCP worker and endpoint, on a thread of its own.

mod callbacks;
mod context;
mod environment;
mod exit;
#[cfg(test)]
mod headers;
pub(crate) mod incoming;
mod interface;
mod library;
mod link;
mod log;
mod mailbox;
mod opening;
mod outgoing;
mod pump;
mod reader;
mod record;
mod resources;
mod settings;
mod sys;
mod windows;

use std::{
    sync::{Arc, mpsc},
    thread,
};

use quinn::{RecvStream, SendStream};
use tokio::task::JoinSet;

use context::Context;
use exit::InUse;
use library::Ucp;
use mailbox::{Mailbox, dropped};
use opening::{Errand, Opening, abandoned};
use pump::Pump;
use settings::Settings;

use crate::{
    BoxFuture, Capacity, Error, Lane, Port, Setup, Slice, Transport,
    session::{paired_stream, read_exact},
};

/// Whatever path UCX finds to the peer: an RDMA card, shared memory or TCP.
///
/// On a card the receiver reads the sender's memory. Elsewhere the bytes go as batched messages. UCX 1.13 or later is
/// loaded when it is first needed, and its `UCX_*` variables are honoured.
#[derive(Clone, Debug, Default)]
pub struct Ucx {
    settings: Settings,
}

impl Ucx {
    /// Sets one of UCX's configuration values, such as `TLS` or `NET_DEVICES`, over the variable of that name. The
    /// prefix `UCX_` is optional. The value is checked when the transport is probed or a lane is opened.
    #[must_use]
    pub fn with_setting(mut self, name: &str, value: &str) -> Self {
        self.settings.set(name, value);
        self
    }
}

impl Transport for Ucx {
    fn name(&self) -> &str {
        "ucx"
    }

    fn open_timeout(&self) -> std::time::Duration {
        crate::setup::SLOW_OPEN
    }

    fn probe(&self) -> Result<String, Error> {
        let resources: Vec<_> = Context::survey(&self.settings)?.iter().map(ToString::to_string).collect();
        Ok(format!("UCX {} with {}", Ucp::get()?.version, resources.join(", ")))
    }

    fn open<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Lane>, Error>> {
        Box::pin(async move {
            let (errands, mut asked) = tokio::sync::mpsc::unbounded_channel();
            let (mailbox, (starter, started)) = (Arc::new(Mailbox::new()?), mpsc::channel());
            let (settings, regions) = (self.settings.clone(), setup.regions.clone());
            let opening = Opening { settings, local_ip: setup.local_ip, regions, errands, mailbox: mailbox.clone() };
            thread::Builder::new().name("kvfabric-ucx".into()).spawn(move || serve(opening, &started))?;
            let (description, capacity) = loop {
                match asked.recv().await.ok_or_else(abandoned)? {
                    Errand::Exchange(ours, reply) => _ = reply.send(setup.channel.exchange(&ours).await?),
                    Errand::Finish(outcome) => break outcome?,
                }
            };
            // A stream that only one side has taken would confuse the next lane's set-up, so both agree first.
            setup.channel.exchange(&()).await?;
            let lifeline = Some(paired_stream(&setup.connection, setup.role).await?);
            let lane = UcxLane { mailbox, starter, lifeline, watcher: JoinSet::new(), description, capacity };
            Ok(Box::new(lane) as Box<dyn Lane>)
        })
    }
}

fn serve(opening: Opening, started: &mpsc::Receiver<Arc<dyn Port>>) {
    let mailbox = opening.mailbox.clone();
    let in_use = InUse::new(mailbox.clone());
    let Some((link, reader)) = opening.run() else { return };
    let Ok(port) = started.recv() else { return };
    let mut pump = Pump::new(link, reader, &*port);
    let Err(why) = pump.run(&mailbox);
    // Before the link closes, or the peer's answer to that might be heard first.
    if why != dropped() {
        port.failed(why);
    }
    drop(pump);
    drop(in_use);
}

struct UcxLane {
    mailbox: Arc<Mailbox>,
    starter: mpsc::Sender<Arc<dyn Port>>,
    /// A stream of the session that carries nothing but its end. UCX does not tell a peer of a forced close.
    lifeline: Option<(SendStream, RecvStream)>,
    watcher: JoinSet<()>,
    description: String,
    capacity: Capacity,
}

impl Lane for UcxLane {
    fn start(&mut self, port: Arc<dyn Port>) -> Result<(), Error> {
        let Some((ours, mut theirs)) = self.lifeline.take() else { return Ok(()) };
        let mailbox = self.mailbox.clone();
        self.watcher.spawn(async move {
            let _ = read_exact(&mut theirs, &mut [0]).await;
            mailbox.end(Error::Closed("the peer closed the lane".into()));
            drop(ours);
        });
        self.starter.send(port).map_err(|_| abandoned())
    }

    fn send(&self, slice: Slice) {
        self.mailbox.queue(slice);
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self) -> String {
        self.description.clone()
    }
}

impl Drop for UcxLane {
    fn drop(&mut self) {
        self.mailbox.end(dropped());
    }
}
