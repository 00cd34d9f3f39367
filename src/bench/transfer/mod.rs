//! `kvfabric bench transfer`: timed hand-offs between two processes.

mod args;
mod fan_in;
mod memory;
mod probe;
mod receiver;
mod sender;
mod talk;

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

pub(crate) use args::Args;
use args::Plan;
pub(crate) use fan_in::send_for_parent;
use kvfabric::{Fabric, Key, Options};
use memory::Memory;
use pollster::block_on;
pub(crate) use probe::{ProbeListener, probe};
use sender::Measured;
use serde_json::json;

use crate::{
    bad_link::BadLink,
    bench::contents::{check, verdict},
    child::{self, Children, Parent},
    failure::{Failure, Result},
    flags::Side,
    output::{self, Output, size},
};

/// Enough to fault in a pool of hundreds of gigabytes.
const CHILD_START: Duration = Duration::from_secs(600);

pub(super) fn run(mut args: Args, output: Output) -> Result<()> {
    args.plan.place.follow(&args.plan.lane);
    let plan = &args.plan;
    args.link.weather(&plan.lane)?;
    if let Some(senders) = args.senders {
        return fan_in::run(plan, senders, output);
    }
    match (args.remote.listen, args.remote.connect.clone()) {
        (Some(address), _) => {
            let announce = |address| {
                output::progress(&format!("Listening on {address}"));
                Ok(())
            };
            let verified = receive(plan, plan.options(args.remote.key()?)?.with_listen(address), announce)?;
            let document = json!({ "bytes": plan.shape().bytes(), "verified": verified });
            output.result(&document, &format!("{}\n", verdict(verified)))?;
            check(verified)
        }
        (_, Some(addresses)) => send(&args, plan.options(args.remote.key()?)?, addresses.0, output),
        _ => {
            let secret = child::new_secret()?;
            let (options, mut children) = (plan.options(Some(Key::new(&secret)?))?, Children::new());
            let receiver = children.spawn("bench-receiver", "receiver")?;
            children.order(receiver, &(plan, secret))?;
            let address = children.next(Instant::now() + CHILD_START)?;
            let address = address.ok_or(Failure::runtime("the receiver did not start"))?;
            send(&args, options, vec![address], output)
        }
    }
}

pub(crate) fn receive_for_parent(parent: &Parent) -> Result<()> {
    let (plan, secret): (Plan, Vec<u8>) = parent.order()?;
    let options = plan.options(Some(Key::new(secret)?))?.with_listen((Ipv4Addr::LOCALHOST, 0));
    receive(&plan, options, |address| parent.tell(&address)).map(drop)
}

fn receive(plan: &Plan, options: Options, announce: impl FnOnce(SocketAddr) -> Result<()>) -> Result<bool> {
    let memory = Memory::claim(plan, &memory::pool(plan, Side::Receiver)?, Side::Receiver)?;
    let fabric = Fabric::new(memory.pool.clone(), options)?;
    announce(fabric.local_address().expect("it listens"))?;
    let peer = block_on(fabric.accept())?;
    let background_peer = if plan.background_peer { block_on(fabric.accept())? } else { peer.clone() };
    Ok(receiver::run(plan, &peer, background_peer, memory)?.verified)
}

fn send(args: &Args, options: Options, addresses: Vec<SocketAddr>, output: Output) -> Result<()> {
    let plan = &args.plan;
    let link = args.link.weather(&plan.lane)?.map(|weather| BadLink::to(addresses[0], weather, 0)).transpose()?;
    let addresses = link.as_ref().map_or(addresses, |link| vec![link.address]);
    let memory = Memory::claim(plan, &memory::pool(plan, Side::Sender)?, Side::Sender)?;
    let connect = || block_on(Fabric::new(memory.pool.clone(), options.clone())?.connect_any(addresses.clone()));
    let peer = connect()?;
    let background_peer = if plan.background_peer { connect()? } else { peer.clone() };
    output::progress(&format!("Lane   {}", peer.describe()));
    let measured = sender::run(plan, &peer, background_peer, memory, args.remote.connect.is_none())?;

    let (shape, gb_per_s, [p50_ms, p99_ms]) =
        (plan.shape(), measured.gb_per_s(plan), [50, 99].map(|p| measured.percentile_ms(p)));
    let Measured { times, exposed_ms, background_bytes, rails, rerouted, cpu, beyond_pools, verified } = measured;
    let runs = times.len();
    let shares: Vec<_> =
        rails.iter().map(|(name, bytes)| format!("{name} {}%", 100 * bytes / (runs * shape.bytes()))).collect();
    let cpu_s_per_gb = cpu.as_secs_f64() / ((runs * shape.bytes() + background_bytes) as f64 / 1e9);
    let document = json!({
        "transport": peer.lane(), "lane": peer.describe(), "device": plan.place.name(), "mode": plan.mode,
        "shape": shape, "bytes": shape.bytes(), "runs": runs, "link_gbps": plan.lane.link_gbps,
        "p50_ms": p50_ms, "p99_ms": p99_ms, "gb_per_s": gb_per_s, "cpu_s_per_gb": cpu_s_per_gb,
        "exposed_ms": exposed_ms, "rails": rails, "rerouted_bytes": rerouted,
        "background_bytes": background_bytes, "beyond_pools_bytes": beyond_pools, "verified": verified,
    });
    let exposed = exposed_ms.map_or(String::new(), |ms| {
        format!("\nWait   {ms:.3} ms from the last release until the receiver has its pages")
    });
    let text = format!(
        "Shape  {shape} = {}\n\
         Time   {p50_ms:.3} ms at the median and {p99_ms:.3} ms at p99, over {runs} runs{exposed}\n\
         Rate   {gb_per_s:.2} GB/s, for {cpu_s_per_gb:.3} CPU seconds a GB on both sides together\n\
         Rails  {}, and {} sent again\n\
         Memory {} beyond the pools, at most, in either process\n{}\n",
        size(shape.bytes()),
        shares.join(", "),
        size(rerouted),
        beyond_pools.map_or("an unknown amount".into(), size),
        verdict(verified),
    );
    output.result(&document, &text)?;
    check(verified)
}
