//! `kvfabric demo`: one request through a prefill process and a decode process.

mod args;
mod summary;
mod timeline;

use std::time::Duration;

pub(crate) use args::Args;
use args::Mode;
use kvfabric_engine::{Checkpoint, Tokenizer};
use kvfabric_lab::demo::{Cluster, Setup};
use summary::{Request, Summary};

use crate::{
    child,
    clock::Stamp,
    failure::{Failure, Result},
    model,
    output::{self, Output},
};

const DEFAULT_MAX_TOKENS: usize = 64;

pub(crate) fn run(mut args: Args, output: Output) -> Result<()> {
    // Everything that can be refused is, before the weights are fetched.
    let text = args.prompt()?;
    args.sampling.sampler()?;
    let checkpoint = Checkpoint::open(&args.engine.model)?;
    let tokenizer = Tokenizer::load(&checkpoint)?;
    let config = checkpoint.config();
    let prompt = tokenizer.encode_prompt(&text, args.raw)?;
    let room = config.context.saturating_sub(prompt.len());
    let max_tokens = args.max_tokens.unwrap_or(room.clamp(1, DEFAULT_MAX_TOKENS));
    config.check_prompt(&prompt, max_tokens)?;
    args.engine.place.follow(&args.lane);
    args.engine.choose_device(config)?;
    model::fetch_weights(&checkpoint)?;

    let mut setup = Setup {
        engine: args.engine.clone(),
        lane: args.lane.clone(),
        sampling: args.sampling,
        local: args.mode == Mode::Local,
        secret: child::new_secret()?,
        max_tokens,
        prompt_tokens: prompt.len(),
        timeout: Duration::from_secs(args.timeout as u64),
    };
    setup.engine.model = checkpoint.folder().into();
    let mut cluster = Cluster::start(&setup)?;
    let model = args.engine.model.display().to_string();
    let device = args.engine.place.name();
    let tokens = prompt.len();
    output::progress(&format!("Model  {model} on {device}, with a prompt of {tokens} tokens"));
    if let Some((_, description)) = &cluster.lane {
        output::progress(&format!("Lane   {description}"));
    }

    output.text(&format!("\n{}\n", summary::quote(&text)))?;
    let mut answer = tokenizer.stream();
    // The clock starts as it would in a server that is up: with the prompt still as text.
    let started = Stamp::now();
    let prompt = tokenizer.encode_prompt(&text, args.raw)?;
    let tokenized = Stamp::now();
    let trace = cluster.generate(&prompt, args.mode == Mode::Layerwise, |token| output.text(&answer.push(token)?))?;
    output.text(&answer.finish()?)?;
    let kv_identical = cluster.compare_kv()?;
    if kv_identical == Some(false) && !args.lane.is_lossy() {
        return Err(Failure::runtime("the decode worker's KV differs from the prefill worker's; this is a bug"));
    }

    let bulk = (args.mode == Mode::Layerwise).then(|| cluster.time_bulk_transfer()).transpose()?;

    let answer = tokenizer.decode(&trace.tokens)?;
    let request = Request { model, device, text, prompt, answer, started, tokenized, kv_identical, bulk };
    let summary = Summary::new(&args, request, cluster.lane.take(), &trace);
    let timeline = timeline::draw(config.layers, &trace.prefill, trace.transfer.as_ref());
    output.result(&summary, &format!("\n\n{timeline}\n{}", summary.to_text()))
}
