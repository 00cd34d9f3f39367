//! A worker's use of a store: it loads what is faster to load than to compute, and saves what it has computed.
//!
//! Whatever goes wrong here is a miss, and the tokens are computed.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use kvfabric::{Fabric, Pages};
use kvfabric_command::failure::{Failure, Result};
use kvfabric_discovery::{Etcd, Source};
use kvfabric_scheduler::{Seconds, Step, StepCost, StoreAccess};
use kvfabric_store::{Client, ClientOptions, Error, Found, Key, Loaded, Scope, StoreAddress};
use tokio::sync::{oneshot, watch};

use super::input::{Input, Inputs};
use crate::{Task, messages::JobId};

/// A store that looks too slow gets one block to load this often, or it would never be found to have recovered.
const MEASURE_EVERY: Duration = Duration::from_secs(10);
/// A save holds its pages, so one that takes longer is given up.
const SAVE_WITHIN: Duration = Duration::from_secs(30);

pub(super) struct Store {
    client: Client,
    compute_cost: StepCost,
    last_load: Option<Instant>,
    /// What a token would take to load, by the last look-up that found any.
    per_token: Seconds,
    token_bytes: usize,
    /// Every change ends the saves that are under way.
    cancel_saves: watch::Sender<()>,
    inputs: Inputs,
}

/// What the store has of one job's prompt, and how far loading that has come.
#[derive(Default)]
pub(super) struct Prefix {
    keys: Vec<Key>,
    found: Found,
    stage: Stage,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    LookingUp {
        _task: Task,
    },
    /// The job's pages from the token `from` on are with the load.
    Loading {
        from: usize,
        block_tokens: usize,
        outcome: oneshot::Receiver<Result<Loaded<Pages>, Error>>,
        _task: Task,
    },
    /// Those pages wait for the job's other ones to be at rest.
    Loaded(Pages),
    Failed,
}

/// How a load has ended.
pub(super) enum LoadEnd {
    /// These tokens came, which may be none.
    Came(Range<usize>),
    /// Its pages have returned to the pool.
    LostPages,
}

/// Checks an entry of `--store`.
pub(super) fn entry(text: &str) -> Result<String, String> {
    Source::<StoreAddress>::parse(text).map_err(|cure| cure.to_string())?;
    Ok(text.into())
}

impl Store {
    /// It is ready once each store has been tried, and fails only if the entries cannot work.
    pub(super) async fn connect(
        fabric: &Fabric,
        entries: &[String],
        etcd: Option<Etcd>,
        compute_cost: StepCost,
        inputs: Inputs,
    ) -> Result<Self> {
        let options = ClientOptions::new(&entries.join(","))
            .with_block_tokens(fabric.pool().layout().block_tokens)
            .with_etcd(etcd)
            .with_log(kvfabric_command::output::progress);
        let client = Client::connect(fabric, options).await.map_err(Failure::input)?;
        Ok(Self {
            client,
            compute_cost,
            last_load: None,
            per_token: 0.0,
            token_bytes: fabric.pool().layout().token_bytes(),
            cancel_saves: watch::Sender::new(()),
            inputs,
        })
    }

    pub(super) fn set_compute_cost(&mut self, cost: StepCost) {
        self.compute_cost = cost;
    }

    /// What routers count on. It is none while no store is up.
    pub(super) fn access(&self) -> Option<StoreAccess> {
        let capacity: u64 = self.client.stores().iter().map(|store| store.capacity_bytes).sum();
        (capacity > 0).then(|| StoreAccess::new(capacity as usize / self.token_bytes, self.per_token))
    }

    pub(super) fn keys(&self, tokens: &[u32]) -> Vec<Key> {
        self.client.keys_of_tokens(&Scope::default(), tokens)
    }

    /// Asks for the prompt's blocks, unless the prefix cache is expected to have them all. [`Input::LookedUp`] follows.
    pub(super) fn look_up(&self, id: JobId, prompt: &[u32], cached: usize) -> Option<Prefix> {
        // The last token is computed in any case, for its logits.
        let keys = self.keys(&prompt[..prompt.len() - 1]);
        if keys.len() * self.client.block_tokens() <= cached {
            return None;
        }
        let answer = self.client.look_up(&keys);
        let task = self.inputs.when_ready(answer, move |found| Input::LookedUp(id, found.unwrap_or_default()));
        Some(Prefix { keys, found: Found::default(), stage: Stage::LookingUp { _task: task } })
    }

    pub(super) fn looked_up(&mut self, prefix: &mut Prefix, found: Found) {
        let blocks = found.blocks();
        if blocks > 0 {
            self.per_token = found.load_time(0..blocks).as_secs_f64() / (blocks * self.client.block_tokens()) as f64;
        }
        prefix.found = found;
        prefix.stage = Stage::Idle;
    }

    /// Begins to load the tokens that it gives, and takes the pages from those on. [`Input::Loaded`] follows.
    pub(super) fn load(&mut self, id: JobId, prefix: &mut Prefix, pages: &mut Pages) -> Range<usize> {
        let block_tokens = self.client.block_tokens();
        let cached = pages.cached() / block_tokens;
        let blocks = self.blocks_to_load(&prefix.found, cached);
        if blocks.is_empty() {
            return 0..0;
        }
        self.last_load = Some(Instant::now());

        // The load loses nothing for as long as it beats computing its blocks, or the front is still being computed.
        let time = self.compute_time(blocks.clone()).max(self.compute_time(cached..blocks.start));
        let loading = self.client.load(&prefix.keys[blocks.clone()], pages.split_off(blocks.start), time);
        let (sender, outcome) = oneshot::channel();
        let task = self.inputs.when_ready(loading, move |loaded| {
            drop(sender.send(loaded));
            Input::Loaded(id)
        });
        let from = blocks.start * block_tokens;
        prefix.stage = Stage::Loading { from, block_tokens, outcome, _task: task };
        from..blocks.end * block_tokens
    }

    /// Saves the blocks that no store has yet. The client sends nothing while a hand-off does.
    pub(super) fn save(&self, keys: &[Key], pages: &Pages) {
        if keys.is_empty() {
            return;
        }
        let mut saving = self.client.put(keys, pages, Instant::now() + SAVE_WITHIN);
        let mut cancelled = self.cancel_saves.subscribe();
        let inputs = self.inputs.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = &mut saving => {}
                _ = cancelled.changed() => saving.cancel().await,
            }
            inputs.send(Input::Saved);
        });
    }

    /// Makes the saves under way let their pages go. [`Input::Saved`] follows for each.
    pub(super) fn cancel_saves(&self) {
        self.cancel_saves.send_replace(());
    }

    fn blocks_to_load(&self, found: &Found, cached: usize) -> Range<usize> {
        let worth_loading = found.worth_loading(cached, |blocks| self.compute_time(blocks));
        let end = found.blocks();
        let is_unmeasured = self.last_load.is_none_or(|last| last.elapsed() >= MEASURE_EVERY);
        if worth_loading.is_empty() && end > cached && is_unmeasured { end - 1..end } else { worth_loading }
    }

    fn compute_time(&self, blocks: Range<usize>) -> Duration {
        let block_tokens = self.client.block_tokens();
        let step = Step::default().with_chunk(blocks.start * block_tokens, blocks.len() * block_tokens);
        // A step is taken in any case, for the last token.
        Duration::try_from_secs_f64(self.compute_cost.of(&step) - self.compute_cost.fixed).unwrap_or_default()
    }
}

impl Prefix {
    /// None unless a load has just ended. The word of one that was cancelled since may still come.
    pub(super) fn end_load(&mut self) -> Option<LoadEnd> {
        let Stage::Loading { from, block_tokens, outcome, .. } = &mut self.stage else { return None };
        match outcome.try_recv().ok()? {
            Ok(loaded) => {
                let tokens = *from..*from + loaded.blocks * *block_tokens;
                self.stage = Stage::Loaded(loaded.pages);
                Some(LoadEnd::Came(tokens))
            }
            Err(_) => {
                self.found = Found::default();
                self.stage = Stage::Failed;
                Some(LoadEnd::LostPages)
            }
        }
    }

    /// Joins the pages of a load that has ended to the `front`, and says whether the job then has all its pages.
    pub(super) fn give_back(&mut self, front: &mut Pages) -> bool {
        if matches!(self.stage, Stage::Loading { .. } | Stage::Failed) {
            return false;
        }
        if let Stage::Loaded(back) = std::mem::take(&mut self.stage) {
            front.append(back);
        }
        true
    }

    pub(super) fn cancel_load(&mut self) {
        self.stage = Stage::Idle;
    }
}
