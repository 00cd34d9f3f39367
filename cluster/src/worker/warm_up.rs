//! Steps of many sizes, which bring the weights and kernels in and give the cost model its first fit.

use std::time::Instant;

use kvfabric::{Pages, Pool};
use kvfabric_command::failure::Result;
use kvfabric_engine::{Engine, Input, Sampler, Sampling};
use kvfabric_scheduler::{CostFit, Seconds, Step, Streams};

/// A size is not raised past the first step that takes this long.
const LONG_STEP: Seconds = 0.1;
/// A step shorter than this runs again, since its first run may have loaded kernels or grown buffers.
const CHEAP_STEP: Seconds = 0.05;
const DEEPEST: usize = 2048;
const WIDEST: usize = 64;

pub(super) fn warm_up(engine: &mut Engine, pool: &Pool) -> Result<CostFit> {
    let room = pool.page_count() * pool.layout().block_tokens;
    let (depth, chunk) = (room.min(engine.config().context).min(DEEPEST), engine.options().chunk_tokens);
    let mut trial = Trial { engine, pool, fit: CostFit::default() };
    trial.run(1, 0, 1)?;

    let sizes = |most: usize| (0..).map(|power| 4usize.pow(power)).take_while(move |&size| size <= most);
    for tokens in sizes(chunk.min(room).min(trial.engine.config().context)).skip(1) {
        if trial.measure(1, 0, tokens)? > LONG_STEP {
            break;
        }
    }
    let tokens = chunk.min(depth).min(32);
    trial.measure(1, depth - tokens, tokens)?;
    trial.measure(1, depth - 1, 1)?;
    for streams in sizes(WIDEST.min(pool.page_count())) {
        if trial.measure(streams, 0, 1)? > LONG_STEP / 2.0 {
            break;
        }
    }
    Ok(trial.fit)
}

struct Trial<'a> {
    engine: &'a mut Engine,
    pool: &'a Pool,
    fit: CostFit,
}

impl Trial<'_> {
    fn measure(&mut self, sequences: usize, position: usize, tokens: usize) -> Result<Seconds> {
        let mut took = self.run(sequences, position, tokens)?;
        if took < CHEAP_STEP {
            took = took.min(self.run(sequences, position, tokens)?);
        }
        let streams = (0..sequences).fold(Streams::default(), |streams, _| streams.with(position + 1, 1.0));
        let step = if tokens == 1 { Step::decoding(&streams) } else { Step::default().with_chunk(position, tokens) };
        self.fit.observe(&step, took);
        Ok(took)
    }

    /// Earlier positions hold whatever the pool does, which changes the result but not the time.
    fn run(&mut self, sequences: usize, position: usize, tokens: usize) -> Result<Seconds> {
        let (prompt, sampler) = (vec![0; tokens], Sampler::new(Sampling::default())?);
        let pages = (0..sequences).map(|_| self.pool.try_reserve(position + tokens));
        let (mut pages, mut samplers) = (pages.collect::<Result<Vec<Pages>, _>>()?, vec![sampler; sequences]);
        let mut inputs: Vec<_> = pages.iter_mut().map(|pages| Input::new(pages, position, &prompt)).collect();
        let started = Instant::now();
        self.engine.step_and_sample(&mut inputs, &mut Vec::from_iter(&mut samplers), |_| {})?;
        Ok(started.elapsed().as_secs_f64())
    }
}
