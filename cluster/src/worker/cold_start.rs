//! From nothing to a warm engine, with the time of each phase.

use std::{num::NonZeroU16, time::Instant};

use kvfabric::{Device, Fabric, Key, Layout, Pool, cuda::Gpu};
use kvfabric_command::{failure::Result, flags::Side, model};
use kvfabric_engine::{Checkpoint, Engine};
use kvfabric_scheduler::{CostFit, Load, Pace, Role, Seconds, WorkerId};

use super::{Settings, warm_up::warm_up};
use crate::messages::{ColdStart, Hello, Model, Shape};

const HOST_POOL_BYTES: usize = 512 << 20;
/// A small model's default pool holds no more than this many of its longest sequences.
const MOST_CONTEXTS: usize = 64;

pub(super) struct Started {
    pub(super) fabric: Fabric,
    pub(super) fit: CostFit,
    pub(super) hello: Hello,
}

pub(super) fn start(settings: Settings, key: Option<Key>) -> Result<(Engine, Started)> {
    let Settings { role, listen, kv_port, outer_kv_port, sharers, mut flags, .. } = settings;
    let (mut phases, mut mark) = (ColdStart::default(), Instant::now());
    let mut end = |phase: &mut Seconds| *phase += std::mem::replace(&mut mark, Instant::now()).elapsed().as_secs_f64();
    let checkpoint = Checkpoint::open(&flags.engine.model)?;
    end(&mut phases.fetch);

    let side = if role == Role::Prefill { Side::Sender } else { Side::Receiver };
    flags.engine.place.keep_to(side);
    flags.engine.place.follow(&flags.lane);
    flags.engine.choose_device(checkpoint.config())?;
    end(&mut phases.device_setup);
    model::fetch_weights(&checkpoint)?;
    end(&mut phases.fetch);
    let mut engine = Engine::load(&checkpoint, flags.engine.options(side))?;
    end(&mut phases.weight_load);

    let layout = engine.config().layout(flags.engine.kv_dtype.into());
    let tokens = flags.pool_tokens.map_or_else(|| default_tokens(&engine, &layout, sharers), Ok)?;
    let pool = Pool::on_device(layout, layout.pages_for(tokens), engine.device())?;
    let options = flags.lane.options(engine.fingerprint())?.with_listen((listen.ip(), kv_port));
    let options =
        key.into_iter().fold(options.with_peer_timeout(flags.timeout.peer_timeout), |all, key| all.with_key(key));
    let fabric = Fabric::new(pool, options)?;
    end(&mut phases.device_setup);
    let fit = warm_up(&mut engine, fabric.pool())?;
    end(&mut phases.warm_up);

    let bound_port = fabric.local_address().map_or(kv_port, |address| address.port());
    let hello = Hello {
        id: WorkerId(fastrand::u64(..)),
        role,
        model: Model {
            shape: Shape::of(engine.config()),
            fingerprint: engine.fingerprint().into(),
            kv_dtype: layout.dtype.to_string(),
            block_tokens: layout.block_tokens,
            token_bytes: layout.token_bytes(),
        },
        device: flags.engine.place.name().into(),
        kv_port: outer_kv_port.map_or(bound_port, NonZeroU16::get),
        cold_start: phases,
        load: Load::idle(Pace::new(fit.cost(), engine.options().chunk_tokens), fabric.pool().page_count()),
    };
    Ok((engine, Started { fabric, fit, hello }))
}

fn default_tokens(engine: &Engine, layout: &Layout, sharers: usize) -> Result<usize> {
    let bytes = match engine.device() {
        Device::Cuda(ordinal) => Gpu::open(ordinal)?.memory()?.0 / (2 * sharers),
        _ => HOST_POOL_BYTES,
    };
    Ok((bytes / layout.token_bytes()).clamp(1, MOST_CONTEXTS * engine.config().context))
}
