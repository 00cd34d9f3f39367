//! Finding workers and servers: from flags, DNS, files and etcd. Each list may change at any time.

mod etcd;
mod etcd_flags;
mod source;

use std::{
    collections::{HashMap, HashSet},
    fmt,
    hash::Hash,
};

pub use etcd::Etcd;
pub(crate) use etcd_flags::EtcdFlags;
use kvfabric_command::{failure, flags};
pub(crate) use source::Source;
use tokio::sync::{mpsc::unbounded_channel, watch};

use crate::Task;

/// What a list holds.
pub trait Member: Clone + Eq + Hash + fmt::Display + Send + Sync + 'static {
    /// Checks the form alone, since the host may not be up yet.
    fn parse(text: &str) -> Result<Self, &'static str>;

    /// One member for each address of its name. It blocks.
    fn at_each_address(&self) -> Result<Vec<Self>, String>;
}

/// The `HOST[:PORT]` of one of our own workers.
impl Member for String {
    fn parse(text: &str) -> Result<Self, &'static str> {
        flags::host(text)
    }

    fn at_each_address(&self) -> Result<Vec<Self>, String> {
        Ok(flags::addresses(self)?.0.iter().map(ToString::to_string).collect())
    }
}

/// The members that each source has named last. Clones share them.
#[derive(Clone)]
pub struct Lists<M> {
    updates: watch::Sender<HashMap<usize, HashSet<M>>>,
    current: watch::Receiver<HashMap<usize, HashSet<M>>>,
}

impl<M: Member> Default for Lists<M> {
    fn default() -> Self {
        let (updates, current) = watch::channel(HashMap::new());
        Self { updates, current }
    }
}

impl<M: Member> Lists<M> {
    /// Adds an empty list. The function replaces it, and says whether anybody still follows the lists.
    pub fn add(&self) -> impl Fn(Vec<M>) -> bool + Send + use<M> {
        let updates = self.updates.clone();
        let mut index = 0;
        updates.send_modify(|lists| {
            index = lists.len();
            lists.insert(index, HashSet::new());
        });
        move |members| {
            let list = HashSet::from_iter(members);
            updates.send_if_modified(|lists| lists.insert(index, list.clone()) != Some(list));
            !updates.is_closed()
        }
    }

    pub(crate) fn contains(&self, member: &M) -> bool {
        self.current.borrow().values().any(|list| list.contains(member))
    }

    /// Keeps a task for each member, and starts it again if it ends while the member is listed. It ends if one fails.
    pub(crate) async fn follow<F>(mut self, attend: impl Fn(M, Self) -> F) -> failure::Result<()>
    where
        F: Future<Output = failure::Result<()>> + Send + 'static,
    {
        let mut tasks = HashMap::new();
        let (ends, mut ended) = unbounded_channel();
        loop {
            let members = Vec::from_iter(self.current.borrow_and_update().values().flatten().cloned());
            for member in members {
                tasks.entry(member.clone()).or_insert_with(|| {
                    let attending = attend(member.clone(), self.clone());
                    let ends = ends.clone();
                    Task::spawn(async move { drop(ends.send((member, attending.await))) })
                });
            }
            tokio::select! {
                () = self.changed() => {}
                Some((member, outcome)) = ended.recv() => {
                    tasks.remove(&member);
                    outcome?;
                }
            }
        }
    }

    /// Waits for a change that this clone has not seen.
    pub(crate) async fn changed(&mut self) {
        let _ = self.current.changed().await;
    }
}
