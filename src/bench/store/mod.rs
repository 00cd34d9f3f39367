//! `kvfabric bench store`: timed puts and gets, with the store in a process of its own.

mod process;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use kvfabric::{Fabric, Pages, Pool};
use kvfabric_store::{Client, ClientOptions, Key, Scope};
use pollster::block_on;
pub(crate) use process::serve_for_parent;
use process::{Setup, StoreProcess};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    contents,
    shape::{Named, Shape},
};
use crate::{
    child,
    failure::{Failure, Result},
    flags::{DeviceFlags, LaneFlags, Side, count},
    output::{self, Output, size},
};

const WARM_UPS: usize = 1;
/// With less, a store moves less at once.
const LEAST_MEMORY: usize = 1 << 30;
/// These only end a call over a hopeless link.
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The request to put and get
    #[arg(long, value_enum, value_name = "NAME", default_value = "llama8b-2k")]
    shape: Named,
    /// Where the gets come from
    #[arg(long, value_enum, value_name = "NAME", default_value = "memory")]
    medium: Medium,
    /// The file or device of disk or dax, which must be empty or a store's [default: a temporary file]
    #[arg(long, value_name = "PATH")]
    path: Option<PathBuf>,
    /// Timed requests, after one that warms up. A device must hold them all
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = count::<10_000>)]
    runs: usize,
    #[command(flatten)]
    place: DeviceFlags,
    #[command(flatten, next_help_heading = "Lane")]
    lane: LaneFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Medium {
    Memory,
    Disk,
    Dax,
}

/// The client's side.
struct Bench {
    client: Client,
    pool: Pool,
    shape: Shape,
    /// So that nothing of an earlier benchmark on the same device is found.
    scope: Scope,
    verified: bool,
}

pub(super) fn run(mut args: Args, output: Output) -> Result<()> {
    args.place.follow(&args.lane);
    if args.path.is_some() && args.medium == Medium::Memory {
        return Err(Failure::input("--path is for a device; add --medium disk or --medium dax"));
    }
    let shape = args.shape.shape();
    let requests = WARM_UPS + args.runs;
    let folder = tempfile::tempdir()?;
    let path = args.path.clone().unwrap_or(folder.path().join("store"));
    let setup = Setup {
        medium: args.medium,
        memory_bytes: (4 * shape.bytes())
            .max(if shape.blocks > 1 { LEAST_MEMORY } else { 0 })
            .max(8 * shape.bytes() / shape.blocks),
        device_bytes: (!path.exists()).then_some(((requests + 1) * shape.bytes() * 21 / 20) as u64),
        path,
        lane: args.lane.clone(),
        secret: child::new_secret()?,
    };
    let pool = Pool::on_device(shape.layout(), 2 * shape.blocks, args.place.of(Side::Receiver))?;
    let fabric = Fabric::new(pool.clone(), setup.options("bench store")?)?;
    let mut store = StoreProcess::start(&setup)?;
    let scope = Scope::default().with_salt(setup.secret.clone());
    let mut bench = Bench { client: connect(&fabric, &store)?, pool, shape, scope, verified: true };
    let lane = bench.client.stores().remove(0).description;
    output::progress(&format!("Lane   {lane}"));

    let mut puts = Vec::new();
    let mut gets = Vec::new();
    for request in 0..requests {
        puts.push(bench.put(request, &mut store)?);
        if args.medium == Medium::Memory {
            gets.push(bench.get(request)?);
        }
    }
    if args.medium != Medium::Memory {
        // A new process has nothing in its memory, so every byte comes from the device.
        drop(store);
        store = StoreProcess::start(&setup)?;
        bench.client = connect(&fabric, &store)?;
        gets = (0..requests).map(|request| bench.get(request)).collect::<Result<_>>()?;
    }

    let [put_gb_per_s, get_gb_per_s] =
        [puts, gets].map(|times| shape.bytes() as f64 / median(times).as_secs_f64() / 1e9);
    let verified = bench.verified;
    let document = json!({
        "lane": lane, "device": args.place.name(), "medium": args.medium, "shape": shape, "bytes": shape.bytes(),
        "runs": args.runs, "put_gb_per_s": put_gb_per_s, "get_gb_per_s": get_gb_per_s, "verified": verified,
    });
    let text = format!(
        "Shape  {shape} = {}\n\
         Put    {put_gb_per_s:.2} GB/s at the median, until the blocks lie in the medium\n\
         Get    {get_gb_per_s:.2} GB/s\n{}\n",
        size(shape.bytes()),
        contents::verdict(verified),
    );
    output.result(&document, &text)?;
    contents::check(verified)
}

fn connect(fabric: &Fabric, store: &StoreProcess) -> Result<Client> {
    let client = block_on(Client::connect(fabric, ClientOptions::new(&store.address.to_string())))?;
    match client.stores().into_iter().find(|store| !store.up) {
        Some(down) => Err(Failure::runtime(format!("the store cannot be reached: {}", down.description))),
        None => Ok(client),
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.drain(..WARM_UPS);
    times.sort();
    times[times.len() / 2]
}

impl Bench {
    fn keys(&self, request: usize) -> Vec<Key> {
        self.client.keys(&self.scope, (0..self.shape.blocks).map(|block| format!("{request}/{block}")))
    }

    fn pages(&self, side: Side) -> Result<Pages> {
        let ids = &contents::shuffled(&self.pool, side)[..self.shape.blocks];
        Ok(self.pool.claim(ids, ids.len() * self.pool.layout().block_tokens, 0)?)
    }

    fn put(&self, request: usize, store: &mut StoreProcess) -> Result<Duration> {
        let keys = self.keys(request);
        let mut pages = self.pages(Side::Sender)?;
        contents::fill(&mut pages, request as u64)?;
        let began = Instant::now();
        block_on(self.client.put(&keys, &pages, began + PATIENCE))?;
        store.flush()?;
        Ok(began.elapsed())
    }

    fn get(&mut self, request: usize) -> Result<Duration> {
        let keys = self.keys(request);
        let mut pages = self.pages(Side::Receiver)?;
        contents::scrub(&mut pages)?;
        let began = Instant::now();
        let loaded = block_on(self.client.get(&keys, pages, began + PATIENCE))?;
        let time = began.elapsed();
        self.verified &= loaded.bytes == self.shape.bytes() && contents::verify(&loaded.pages, request as u64)?;
        Ok(time)
    }
}
