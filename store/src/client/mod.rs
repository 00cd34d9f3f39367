//! What a worker uses its stores through.

mod blocks;
mod found;
mod get;
mod link;
mod members;
mod options;
mod put;
mod task;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

pub use blocks::Blocks;
pub(crate) use blocks::tables;
pub use found::Found;
pub use get::Loaded;
use kvfabric::{Fabric, Options};
pub use members::StoreStatus;
use members::{Members, Side};
pub use options::{ClientOptions, StoreAddress};
pub(crate) use put::NO_HURRY;
pub use put::Saved;
pub use task::Task;

use crate::{
    Error, Key, Scope,
    protocol::{MAX_RANKS, Node, Query, Request},
    threads::Threads,
};

/// In one call.
const MAX_BLOCKS: usize = 1 << 20;
const LONGEST_PIN: Duration = Duration::from_secs(7 * 86_400);

/// One rank's way to its stores. Clones share it. It has a thread of its own, and its futures work on any executor.
///
/// Every call takes a sequence's keys from position 0, one for each block of [`block_tokens`](Self::block_tokens).
/// Each key belongs to one of the stores that are up. A store that is down or slow makes its keys miss.
#[derive(Clone)]
pub struct Client {
    threads: Arc<Threads>,
    shared: Arc<Shared>,
}

struct Shared {
    members: Arc<Members>,
    /// None in a client that only looks up.
    fabric: Option<Fabric>,
    /// Those for which a block must be there.
    ranks: Vec<Node>,
    model: String,
    block_tokens: usize,
    look_up_within: Duration,
}

impl Client {
    /// Dials the stores, with the fabric's key and lanes, and keeps dialling those that are down.
    ///
    /// It is ready once each has been tried, which takes at most the fabric's peer time-out. It fails only if the options
    /// cannot work. [`stores`](Self::stores) says which are up.
    pub async fn connect(fabric: &Fabric, options: ClientOptions) -> Result<Self, Error> {
        let block_tokens = blocks::block_tokens(fabric.cache().outline(), options.block_tokens)?;
        Self::start(fabric.options(), Some(fabric.clone()), vec![fabric.node()], block_tokens, options).await
    }

    /// A client with no cache, such as a scheduler's, that looks up, pins and prefetches for all the ranks of a worker.
    ///
    /// `ranks` has the [`rank`](Self::rank) of each one's client, `network` their model and key, and the options their
    /// block size.
    pub async fn connect_for_ranks(ranks: &[u128], network: &Options, options: ClientOptions) -> Result<Self, Error> {
        let block_tokens = options.block_tokens.filter(|&tokens| tokens > 0);
        let block_tokens = block_tokens.ok_or(Error::Invalid("give the ranks' block size, in tokens".into()))?;
        if !(1..=MAX_RANKS).contains(&ranks.len()) {
            return Err(Error::Invalid(format!("there are {} ranks, but must be 1 to {MAX_RANKS}", ranks.len())));
        }
        Self::start(network, None, ranks.to_vec(), block_tokens, options).await
    }

    async fn start(
        network: &Options,
        fabric: Option<Fabric>,
        ranks: Vec<Node>,
        block_tokens: usize,
        options: ClientOptions,
    ) -> Result<Self, Error> {
        let lists = options.lists()?;
        let threads = Arc::new(Threads::start("kvfabric-store", 1)?);
        let side = Side::new(network, fabric.clone(), options.log.clone())?;
        let members = Arc::new(Members::default());
        threads.handle.spawn(members::follow(members.clone(), lists.clone(), side));
        let shared = Shared {
            members: members.clone(),
            fabric,
            ranks,
            model: network.model().into(),
            block_tokens,
            look_up_within: options.look_up_within,
        };
        let patience = network.peer_timeout();
        let _ = threads.handle.spawn(async move { members.await_first_tries(lists, patience).await }).await;
        Ok(Self { threads, shared: Arc::new(shared) })
    }

    /// The tokens that one key stands for.
    pub fn block_tokens(&self) -> usize {
        self.shared.block_tokens
    }

    /// What the stores know this client's fabric by, for [`connect_for_ranks`](Self::connect_for_ranks).
    pub fn rank(&self) -> u128 {
        self.shared.ranks[0]
    }

    /// Each store that is listed now.
    pub fn stores(&self) -> Vec<StoreStatus> {
        self.shared.members.statuses()
    }

    /// A key for each of your own names, such as a serving stack's block hashes. A name must stand for its block and all
    /// that come before it.
    pub fn keys(&self, scope: &Scope, names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<Key> {
        let root = scope.root(&self.shared.model, self.shared.block_tokens);
        names.into_iter().map(|name| Key::of_name(&root, name.as_ref())).collect()
    }

    /// A key for each whole block of these tokens.
    pub fn keys_of_tokens(&self, scope: &Scope, tokens: &[u32]) -> Vec<Key> {
        Key::of_tokens(&scope.root(&self.shared.model, self.shared.block_tokens), tokens, self.shared.block_tokens)
    }

    /// Asks which blocks the stores have, and how long they would take to load. Those blocks count as used.
    pub fn look_up(&self, keys: &[Key]) -> Task<Found> {
        self.ask(keys, Request::LookUp)
    }

    /// Keeps the blocks from being evicted for `time`, of up to 7 days. The result has those that are pinned.
    ///
    /// It replaces any earlier pin of the same blocks, so no time ends one. Pins may take a quarter of each medium, and
    /// end when their store restarts.
    pub fn pin(&self, keys: &[Key], time: Duration) -> Task<Found> {
        if time > LONGEST_PIN {
            return Task::failed(&self.threads, Error::Invalid("a pin may last up to 7 days".into()));
        }
        let seconds = time.as_secs_f64().ceil() as u32;
        self.ask(keys, move |query| Request::Pin(query, seconds))
    }

    /// Like [`look_up`](Self::look_up), but the stores then bring the blocks into their memory, for a get that is to come.
    pub fn prefetch(&self, keys: &[Key]) -> Task<Found> {
        self.ask(keys, Request::Prefetch)
    }

    /// Saves the whole blocks of `pages` that no store has yet. A slot is saved with the block at whose end it stands.
    ///
    /// It keeps its own hold on the pages, and those blocks must not be written meanwhile. It sends nothing while one of
    /// the fabric's hand-offs does. After an error, any of the blocks may have been saved.
    pub fn put(&self, keys: &[Key], pages: &impl Blocks, deadline: Instant) -> Task<Saved> {
        put::start(self, keys, pages, deadline).unwrap_or_else(|error| Task::failed(&self.threads, error))
    }

    /// Fills the whole blocks of `pages` that have a key and lie past their cached prefix: all of them, or else it fails.
    ///
    /// After an error the pages have returned to their cache, and nothing will write to them again.
    pub fn get<B: Blocks>(&self, keys: &[Key], pages: B, deadline: Instant) -> Task<Loaded<B>> {
        get::whole(self, keys, pages, deadline).unwrap_or_else(|error| Task::failed(&self.threads, error))
    }

    /// Like [`get`](Self::get), but it stops once it falls behind an even pace that would take `time` for all the blocks.
    ///
    /// Give it the time that computing them would take. Loading some and computing the rest is then at most 3% slower than
    /// that, however slow a store turns out to be. A miss is no error: the result says how many blocks came.
    pub fn load<B: Blocks>(&self, keys: &[Key], pages: B, time: Duration) -> Task<Loaded<B>> {
        get::paced(self, keys, pages, time).unwrap_or_else(|error| Task::failed(&self.threads, error))
    }

    fn ask(&self, keys: &[Key], request: impl Fn(Query) -> Request + Send + Sync + 'static) -> Task<Found> {
        match check_count(keys) {
            Ok(()) => Task::start(&self.threads, found::ask(self.shared.clone(), keys.to_vec(), request)),
            Err(error) => Task::failed(&self.threads, error),
        }
    }
}

impl Shared {
    fn fabric(&self) -> Result<&Fabric, Error> {
        self.fabric.as_ref().ok_or(Error::Invalid("a client for other ranks has no pages to put or get".into()))
    }
}

fn check_count(keys: &[Key]) -> Result<(), Error> {
    match keys.len() {
        ..=MAX_BLOCKS => Ok(()),
        count => Err(Error::Invalid(format!("there are {count} keys, but the limit is {MAX_BLOCKS}"))),
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("stores", &self.stores()).finish_non_exhaustive()
    }
}
