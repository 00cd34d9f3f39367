//! `kvfabric serve`: a router in this process, and its workers as children that are started again if they die.

use std::{
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use kvfabric::Key;
use kvfabric_engine::Checkpoint;
use kvfabric_scheduler::Role;

use crate::{
    child::{self, Children, Parent},
    cluster::discovery::Lists,
    failure::{Failure, Result},
    flags::count,
    model,
    output::{self, Output},
    router::{Native, RouterFlags},
    worker::{self, Settings, WorkerFlags},
};

const RESTART_AFTER: Duration = Duration::from_secs(1);
const A_YEAR: Duration = Duration::from_secs(365 * 86_400);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Prefill workers
    #[arg(long, value_name = "N", default_value = "1", value_parser = workers)]
    prefill: usize,
    /// Decode workers
    #[arg(long, value_name = "N", default_value = "1", value_parser = count::<64>)]
    decode: usize,
    #[command(flatten)]
    router: RouterFlags,
    #[command(flatten)]
    worker: WorkerFlags,
}

fn workers(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count <= 64).ok_or("use a whole number from 0 to 64")
}

pub(crate) fn run(Args { prefill, decode, router: flags, mut worker }: Args, output: Output) -> Result<()> {
    flags.choose_log();
    if prefill == 0 && flags.always_splits() {
        return Err(Failure::input("the policy split needs a prefill worker; raise --prefill"));
    }
    let (listener, checkpoint) = (flags.bind()?, Checkpoint::open(&worker.engine.model)?);
    let router = Native::new(flags, &worker.engine.model, &checkpoint)?;
    worker.engine.place.follow(&worker.lane);
    worker.engine.choose_device(checkpoint.config())?;
    model::fetch_weights(&checkpoint)?;
    worker.engine.model = checkpoint.folder().into();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    worker.engine.threads.get_or_insert((cores / (prefill + decode)).max(1));

    // One after another, so that each measures its steps, and a GPU's free memory, undisturbed.
    let (secret, lists) = (child::new_secret()?, Lists::default());
    for index in 0..prefill + decode {
        let role = if index < prefill { Role::Prefill } else { Role::Decode };
        let (listen, sharers) = ((Ipv4Addr::LOCALHOST, 0).into(), prefill + decode - index);
        let settings = Settings {
            role,
            listen,
            kv_port: 0,
            outer_kv_port: None,
            sharers,
            stores: Vec::new(),
            flags: worker.clone(),
        };
        let launch = Launch { orders: (settings, secret.clone()), list: Box::new(lists.add()) };
        let first = launch.start()?;
        thread::spawn(move || launch.supervise(first));
    }
    router.await_workers(prefill, decode);
    router.serve(listener, lists, Some(Key::new(&secret)?), worker.timeout.peer_timeout, output)
}

/// A child says where it listens, and a line for the user.
type Ready = (SocketAddr, String);

struct Launch {
    orders: (Settings, Vec<u8>),
    /// Tells the router the worker's address.
    list: Box<dyn Fn(Vec<String>) -> bool + Send>,
}

impl Launch {
    fn start(&self) -> Result<Children<Ready>> {
        let mut children = Children::new();
        let child = children.spawn("serve-worker", "worker")?;
        children.order(child, &self.orders)?;
        let (address, line): Ready =
            children.next(Instant::now() + A_YEAR)?.ok_or(Failure::runtime("a worker hangs"))?;
        output::progress(&format!("{line} (process {})", children.process_id(child)));
        (self.list)(vec![address.to_string()]);
        Ok(children)
    }

    fn supervise(self, first: Children<Ready>) {
        let mut running = Ok(first);
        loop {
            // A child says nothing more until it ends.
            let ended = running.as_ref().map(|children| children.next(Instant::now() + A_YEAR));
            let why = match ended {
                Ok(Ok(_)) => continue,
                Ok(Err(failure)) => failure.message,
                Err(Failure { message, .. }) => message.clone(),
            };
            drop(running);
            (self.list)(Vec::new());
            thread::sleep(RESTART_AFTER);
            output::progress(&format!("A worker is started again, because {why}"));
            running = self.start();
        }
    }
}

pub(crate) fn work(parent: &Parent) -> Result<()> {
    let (settings, secret): (Settings, Vec<u8>) = parent.order()?;
    let ready = |address, hello: &_| parent.tell(&(address, worker::describe(address, hello)));
    worker::serve(settings, Some(Key::new(secret)?), None, ready)?;
    Err(Failure::runtime("it was told to stop"))
}
