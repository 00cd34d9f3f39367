//! `kvfabric worker`: an engine, a pool and a fabric that serve the jobs which routers place on them.
//!
//! The main thread only computes steps. A second one runs the event loop, so that pages are reserved, hand-offs end and
//! reports go out while a step runs. Who runs when is decided by [`kvfabric_scheduler::worker`], which `jobs` drives.

mod args;
mod cold_start;
mod compute;
mod event_loop;
mod input;
mod job;
mod jobs;
mod peers;
mod routers;
mod status;
mod store;
mod warm_up;

use std::{net::SocketAddr, sync::mpsc, thread};

pub use args::{Args, Settings, WorkerFlags};
pub use compute::release;
use event_loop::EventLoop;
use input::{Input, Inputs};
use kvfabric::transport::Endpoint;
use kvfabric_command::{failure::Result, output::Output};
use serde_json::json;
use store::Store;

use crate::{Enlisting, Signals, messages::Hello};

pub fn run(args: Args, output: Output) -> Result<()> {
    let etcd = args.enlisting()?;
    let key = args.cluster.key.read()?;
    serve(args.settings(), key, etcd, |address, hello| {
        let document = json!({ "address": address, "role": hello.role, "cold_start_ms": hello.cold_start.in_ms() });
        output.result(&document, &format!("{}\n", describe(address, hello)))
    })
}

/// Starts, calls `on_ready` once it is warm, and serves until it has drained.
pub fn serve(
    settings: Settings,
    key: Option<kvfabric::Key>,
    enlisting: Option<Enlisting>,
    on_ready: impl FnOnce(SocketAddr, &Hello) -> Result<()>,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let entered = runtime.enter();
    // A bad address is refused before the model is fetched. Dialers get no answer until the runtime runs.
    let endpoint = Endpoint::new(Some(settings.listen), key.clone(), settings.flags.timeout.peer_timeout)?;
    let address = endpoint.local_address().unwrap_or(settings.listen);
    let drain_timeout = settings.flags.drain_timeout;
    let stores = settings.stores.clone();
    let (mut engine, started) = cold_start::start(settings, key)?;
    let signals = Signals::catch()?;
    drop(entered);
    let (inputs, inbox) = Inputs::new();
    let mut store = None;
    if !stores.is_empty() {
        let etcd = enlisting.as_ref().map(|enlisting| enlisting.etcd.clone());
        let connecting = Store::connect(&started.fabric, &stores, etcd, started.fit.cost(), inputs.clone());
        store = Some(runtime.block_on(connecting)?);
    }
    on_ready(address, &started.hello)?;

    let listing = enlisting.map(|enlisting| enlisting.start(address));
    let (to_compute, steps) = mpsc::channel();
    let event_loop = EventLoop::new(started, engine.config().clone(), store, inputs.clone(), to_compute);
    let events = thread::Builder::new().name("events".into()).spawn(move || {
        let _listing = listing;
        runtime.block_on(event_loop.run(endpoint, inbox, signals, drain_timeout))
    })?;
    for pieces in steps {
        inputs.send(Input::Stepped(compute::step(&mut engine, pieces)));
    }
    events.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn describe(address: SocketAddr, hello: &Hello) -> String {
    let phases = hello.cold_start.phases().map(|(name, seconds)| format!("{} {seconds:.2} s", name.replace('_', " ")));
    let (role, tokens) = (role_name(hello.role), hello.load.pages * hello.model.block_tokens);
    format!("A {role} worker is ready on {address} ({}, {tokens} tokens of KV): {}", hello.device, phases.join(", "))
}

pub(crate) fn role_name(role: kvfabric_scheduler::Role) -> &'static str {
    if role == kvfabric_scheduler::Role::Prefill { "prefill" } else { "decode" }
}
