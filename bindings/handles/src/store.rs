//! A store's client, which is closed with its fabric.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use kvfabric::{Cache, Options, State};
use kvfabric_store::{Client, ClientOptions, Error, Found, Key, Loaded, Task};
use parking_lot::Mutex;
use pollster::block_on;

use crate::{
    Config, Failure, Kind, Location, Node, Operation, Outcome, Result,
    node::{Member, Members, deadline},
    operation::{Call, Work},
    slot::Slot,
};

/// Of those that nobody has taken.
const SENTENCES_KEPT: usize = 100;

/// See [`Client`].
pub struct Store(Arc<Shared>);

struct Shared {
    /// With its fabric's cache, unless it only looks up.
    open: Slot<(Client, Option<Cache>)>,
    operations: Members,
    log: Arc<Mutex<VecDeque<String>>>,
}

/// What a store's operation ends with.
#[derive(Clone)]
pub enum Answer {
    /// Of a look-up, a pin or a prefetch.
    Found(Arc<Found>),
    /// The bytes that a put sent.
    Saved(usize),
    /// The blocks, the bytes and the cause of an early stop, as in [`Loaded`].
    Loaded(usize, usize, Option<String>),
}

impl Store {
    /// It waits until each store has been tried.
    pub fn connect(node: &Node, options: ClientOptions) -> Result<Self> {
        let fabric = node.first_fabric()?;
        let shared = Shared::start(options, Some(fabric.cache().clone()), |options| Client::connect(&fabric, options))?;
        node.adopt(shared).map(Self)
    }

    /// See [`Client::connect_for_ranks`]. The settings have the ranks' model and key.
    pub fn connect_for_ranks(ranks: &[u128], network: &Config, options: ClientOptions) -> Result<Self> {
        let network: Options = network.options()?;
        let shared = Shared::start(options, None, |options| Client::connect_for_ranks(ranks, &network, options))?;
        Ok(Self(Arc::new(shared)))
    }

    /// For the calls that neither wait nor start anything.
    pub fn with<T>(&self, call: impl FnOnce(&Client) -> T) -> Result<T> {
        self.0.while_open(|(client, _)| Ok(call(client)))
    }

    /// What the client has had to say since the last call.
    pub fn take_log(&self) -> Vec<String> {
        self.with(|_| self.0.log.lock().drain(..).collect()).unwrap_or_default()
    }

    /// Starts a look-up, a pin or a prefetch.
    pub fn ask(&self, call: impl FnOnce(&Client) -> Task<Found>) -> Result<Operation> {
        self.start(|client, _| Ok(call(client)), |found| Answer::Found(Arc::new(found)))
    }

    /// See [`Client::put`].
    pub fn put(&self, keys: &[Key], location: Location, timeout_s: f64) -> Result<Operation> {
        let put = |client: &Client, cache: Result<&Cache>| {
            let cache = cache?;
            Ok(client.put(keys, &cache.claim_to_send(location.tables(cache)?)?, deadline(timeout_s)?))
        };
        self.start(put, |saved| Answer::Saved(saved.bytes))
    }

    /// See [`Client::get`].
    pub fn get(&self, keys: &[Key], location: Location, timeout_s: f64) -> Result<Operation> {
        let deadline = deadline(timeout_s)?;
        self.fill(location, |client, state| client.get(keys, state, deadline))
    }

    /// See [`Client::load`].
    pub fn load(&self, keys: &[Key], location: Location, seconds: f64) -> Result<Operation> {
        deadline(seconds)?;
        self.fill(location, |client, state| client.load(keys, state, Duration::from_secs_f64(seconds)))
    }

    /// Cancels what is under way, and leaves the stores.
    pub fn close(&self) {
        self.0.close("the store's client is closed");
    }

    fn fill(&self, location: Location, call: impl FnOnce(&Client, State) -> Task<Loaded<State>>) -> Result<Operation> {
        let fill = |client: &Client, cache: Result<&Cache>| {
            let cache = cache?;
            Ok(call(client, cache.claim(location.tables(cache)?)?))
        };
        self.start(fill, |loaded| Answer::Loaded(loaded.blocks, loaded.bytes, loaded.stopped.map(|it| it.to_string())))
    }

    /// Under the client's lock, so that a close misses no operation.
    fn start<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Client, Result<&Cache>) -> Result<Task<T>>,
        answer: fn(T) -> Answer,
    ) -> Result<Operation> {
        self.0.while_open(|(client, cache)| {
            let missing = || Kind::Argument.because("a client for other ranks has no pages to put or get");
            let task = call(client, cache.as_ref().ok_or_else(missing))?;
            let operation = Operation::new(Work::Calling(Box::new(Asking { task, answer, _store: self.0.clone() })));
            self.0.operations.add(operation.member());
            Ok(operation)
        })
    }
}

impl Shared {
    fn while_open<T>(&self, call: impl FnOnce(&(Client, Option<Cache>)) -> Result<T>) -> Result<T> {
        let closed = || Kind::Closed.because("the store's client is closed, or its fabric is");
        call(self.open.lock()?.as_ref().ok_or_else(closed)?)
    }

    fn start<F>(options: ClientOptions, cache: Option<Cache>, connect: impl FnOnce(ClientOptions) -> F) -> Result<Self>
    where
        F: Future<Output = std::result::Result<Client, Error>>,
    {
        let log = Arc::new(Mutex::new(VecDeque::new()));
        let kept = log.clone();
        let options = options.with_log(move |sentence| {
            let mut kept = kept.lock();
            if kept.len() == SENTENCES_KEPT {
                kept.pop_front();
            }
            kept.push_back(sentence.to_owned());
        });
        Ok(Self { open: Slot::new((block_on(connect(options))?, cache)), operations: Members::default(), log })
    }
}

impl Member for Shared {
    fn close(&self, why: &str) {
        let open = self.open.take();
        if open.is_some() {
            self.operations.close(why);
        }
    }
}

struct Asking<T> {
    task: Task<T>,
    answer: fn(T) -> Answer,
    /// Through it, the fabric's close reaches this call even after the store's handle has been dropped.
    _store: Arc<Shared>,
}

impl<T: Send + 'static> Call for Asking<T> {
    fn poll(&mut self, context: &mut Context) -> Poll<Result<Outcome>> {
        Pin::new(&mut self.task).poll(context).map(|end| Ok(Outcome::Store((self.answer)(end?))))
    }

    fn cancel(self: Box<Self>) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(self.task.cancel())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Fabric(error) => error.into(),
            Error::Miss(cause) => Kind::Miss.because(cause),
            other => Kind::Argument.because(other),
        }
    }
}
