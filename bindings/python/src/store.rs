//! A store's client.

use std::{sync::Arc, time::Duration};

use kvfabric_handles::{self as handles, Answer, Kind};
use kvfabric_store::{ClientOptions, Key, Scope};
use pyo3::{IntoPyObjectExt, prelude::*, pybacked::PyBackedBytes};

use crate::{
    Detached, Result,
    cache::{Pages, Settings, configured},
    node::Node,
    operation::Operation,
};

#[pyclass(frozen)]
pub(crate) struct Store(Detached<handles::Store>);

#[pyclass(frozen)]
pub(crate) struct Keys {
    all: Vec<Key>,
    /// What the client that made them has for [`Store::sample_key`].
    sample: Key,
}

#[pyclass(frozen)]
pub(crate) struct Found(Arc<kvfabric_store::Found>);

/// The list of stores, the tokens of a block, and the seconds that a look-up may take.
type Stores = (String, Option<usize>, f64);

fn options((stores, block_tokens, look_up_timeout): Stores) -> Result<ClientOptions> {
    let options = ClientOptions::new(&stores).with_look_up_timeout(duration("look_up_timeout", look_up_timeout)?);
    Ok(block_tokens.into_iter().fold(options, ClientOptions::with_block_tokens))
}

fn duration(name: &str, seconds: f64) -> Result<Duration> {
    let refusal = |_| Kind::Argument.because(format!("{name} is {seconds}, but must be a number of seconds from 0"));
    Ok(Duration::try_from_secs_f64(seconds).map_err(refusal)?)
}

fn scope(adapter: &[u8], salt: &[u8]) -> Scope {
    Scope::default().with_adapter(adapter).with_salt(salt)
}

impl Store {
    /// It differs between models, and between block sizes.
    fn sample_key(&self) -> Result<Key> {
        Ok(self.0.with(|client| client.keys(&Scope::default(), [""])[0])?)
    }

    fn own<'a>(&self, keys: &'a Keys) -> Result<&'a [Key]> {
        if keys.sample != self.sample_key()? {
            return Err(Kind::Argument.because("the keys are of another model or block size; make them here").into());
        }
        Ok(&keys.all)
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python, node: &Node, stores: Stores) -> Result<Self> {
        let options = options(stores)?;
        Ok(Self(py.detach(|| handles::Store::connect(&node.0, options))?.into()))
    }

    #[staticmethod]
    fn for_ranks(py: Python, ranks: Vec<u128>, settings: Settings, stores: Stores) -> Result<Self> {
        let network = configured(&settings)?;
        let options = options(stores)?;
        Ok(Self(py.detach(|| handles::Store::connect_for_ranks(&ranks, &network, options))?.into()))
    }

    /// Its rank, and the tokens of a block.
    fn facts(&self) -> Result<(u128, usize)> {
        Ok(self.0.with(|client| (client.rank(), client.block_tokens()))?)
    }

    fn stores(&self) -> Result<Vec<(String, bool, String, u64)>> {
        let stores = self.0.with(|client| client.stores())?.into_iter();
        Ok(stores.map(|store| (store.address, store.up, store.description, store.capacity_bytes)).collect())
    }

    fn take_log(&self) -> Vec<String> {
        self.0.take_log()
    }

    fn keys(&self, names: Vec<PyBackedBytes>, adapter: &[u8], salt: &[u8]) -> Result<Keys> {
        Ok(Keys { all: self.0.with(|client| client.keys(&scope(adapter, salt), &names))?, sample: self.sample_key()? })
    }

    fn keys_of_tokens(&self, tokens: Vec<u32>, adapter: &[u8], salt: &[u8]) -> Result<Keys> {
        let all = self.0.with(|client| client.keys_of_tokens(&scope(adapter, salt), &tokens))?;
        Ok(Keys { all, sample: self.sample_key()? })
    }

    fn look_up(&self, keys: &Keys) -> Result<Operation> {
        let keys = self.own(keys)?;
        Ok(self.0.ask(|client| client.look_up(keys))?.into())
    }

    fn prefetch(&self, keys: &Keys) -> Result<Operation> {
        let keys = self.own(keys)?;
        Ok(self.0.ask(|client| client.prefetch(keys))?.into())
    }

    fn pin(&self, keys: &Keys, seconds: f64) -> Result<Operation> {
        let time = duration("the pin's time", seconds)?;
        let keys = self.own(keys)?;
        Ok(self.0.ask(|client| client.pin(keys, time))?.into())
    }

    fn put(&self, keys: &Keys, pages: Pages, timeout: f64) -> Result<Operation> {
        Ok(self.0.put(self.own(keys)?, pages.location(), timeout)?.into())
    }

    fn get(&self, keys: &Keys, pages: Pages, timeout: f64) -> Result<Operation> {
        Ok(self.0.get(self.own(keys)?, pages.location(), timeout)?.into())
    }

    fn load(&self, keys: &Keys, pages: Pages, seconds: f64) -> Result<Operation> {
        Ok(self.0.load(self.own(keys)?, pages.location(), seconds)?.into())
    }

    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}

#[pymethods]
impl Keys {
    fn __len__(&self) -> usize {
        self.all.len()
    }
}

#[pymethods]
impl Found {
    fn blocks(&self) -> usize {
        self.0.blocks()
    }

    /// A byte for each of the first blocks, which is 1 if the group has it.
    fn mask(&self, group: &str, blocks: usize) -> Result<Vec<u8>> {
        let groups = Vec::from_iter(self.0.groups());
        if !groups.is_empty() && !groups.contains(&group) {
            return Err(Kind::Argument.because(format!("there is no group {group:?}, but only {groups:?}")).into());
        }
        Ok((0..blocks).map(|block| self.0.has(group, block).into()).collect())
    }

    fn load_seconds(&self, start: usize, end: usize) -> f64 {
        self.0.load_time(start..end).as_secs_f64()
    }

    fn worth_loading(&self, cached: usize, block_seconds: f64) -> Result<(usize, usize)> {
        let each = duration("the time to compute a block", block_seconds)?;
        let blocks = self.0.worth_loading(cached, |blocks| each.saturating_mul(blocks.len() as u32));
        Ok((blocks.start, blocks.end))
    }
}

pub(crate) fn to_python(py: Python, answer: Answer) -> PyResult<Py<PyAny>> {
    match answer {
        Answer::Found(found) => Found(found).into_py_any(py),
        Answer::Saved(bytes) => bytes.into_py_any(py),
        Answer::Loaded(blocks, bytes, stopped) => (blocks, bytes, stopped).into_py_any(py),
    }
}
