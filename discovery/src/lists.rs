//! Who is listed now. Each list may change at any time.

use std::{collections::HashSet, fmt, hash::Hash};

use tokio::{sync::watch, task::JoinSet};

use crate::{DEFAULT_PORT, addresses, host};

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
        host(text)
    }

    fn at_each_address(&self) -> Result<Vec<Self>, String> {
        Ok(addresses(self, DEFAULT_PORT)?.iter().map(ToString::to_string).collect())
    }
}

/// A list is none until its source has answered.
type All<M> = Vec<Option<HashSet<M>>>;

/// The members that each source has named last. Clones share them.
#[derive(Clone)]
pub struct Lists<M> {
    updates: watch::Sender<All<M>>,
    current: watch::Receiver<All<M>>,
}

impl<M: Member> Default for Lists<M> {
    fn default() -> Self {
        let (updates, current) = watch::channel(Vec::new());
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
            lists.push(None);
        });
        move |members| {
            let list = HashSet::from_iter(members);
            updates.send_if_modified(|lists| lists[index].replace(list.clone()) != Some(list));
            !updates.is_closed()
        }
    }

    /// Whether any list has it.
    pub fn contains(&self, member: &M) -> bool {
        self.current.borrow().iter().flatten().any(|list| list.contains(member))
    }

    /// Waits until every source has answered, and gives all that they named.
    pub async fn first_members(&mut self) -> Vec<M> {
        let _ = self.current.wait_for(|lists| lists.iter().all(Option::is_some)).await;
        self.members()
    }

    /// Keeps a task for each member, and starts it again if it ends while the member is listed. It ends if one fails.
    pub async fn follow<F, E>(mut self, attend: impl Fn(M, Self) -> F) -> Result<(), E>
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Send + 'static,
    {
        let mut attended = HashSet::new();
        let mut tasks = JoinSet::new();
        loop {
            for member in self.members() {
                if attended.insert(member.clone()) {
                    let attending = attend(member.clone(), self.clone());
                    tasks.spawn(async move { (member, attending.await) });
                }
            }
            tokio::select! {
                () = self.changed() => {}
                Some(Ok((member, outcome))) = tasks.join_next() => {
                    attended.remove(&member);
                    outcome?;
                }
            }
        }
    }

    /// Waits for a change that this clone has not seen.
    pub async fn changed(&mut self) {
        let _ = self.current.changed().await;
    }

    fn members(&mut self) -> Vec<M> {
        self.current.borrow_and_update().iter().flatten().flatten().cloned().collect()
    }
}
