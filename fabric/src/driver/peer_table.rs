//! Who is connected: at most one session for each fabric, and one fabric for each listening address.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Connection, greeting::NodeId};

struct Entry {
    connection: Arc<Connection>,
    listens_at: Option<SocketAddr>,
    /// It dialled, and `accept` has not returned it yet.
    unseen: bool,
}

#[derive(Default)]
struct Entries {
    live: HashMap<NodeId, Entry>,
    opening: HashSet<NodeId>,
}

#[derive(Default)]
pub(crate) struct PeerTable {
    entries: Mutex<Entries>,
    changed: Notify,
}

/// The sole right to open a session with a node.
pub(super) struct Claim<'a>(&'a PeerTable, NodeId);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.entries.lock().opening.remove(&self.1);
    }
}

impl PeerTable {
    /// Gives none if a session with the node is live or being opened.
    pub(super) fn claim(&self, node: NodeId) -> Option<Claim<'_>> {
        let mut entries = self.entries();
        (!entries.live.contains_key(&node) && entries.opening.insert(node)).then(|| Claim(self, node))
    }

    /// Enters a new session, and returns those that it proves stale.
    pub(super) fn enter(
        &self,
        node: NodeId,
        listens_at: Option<SocketAddr>,
        connection: Arc<Connection>,
        unseen: bool,
    ) -> Vec<Arc<Connection>> {
        let mut entries = self.entries();
        let stale =
            |old: &NodeId, entry: &mut Entry| *old == node || listens_at.is_some() && entry.listens_at == listens_at;
        let stale = entries.live.extract_if(stale).map(|(_, entry)| entry.connection).collect();
        entries.live.insert(node, Entry { connection, listens_at, unseen });
        self.changed.notify_waiters();
        stale
    }

    pub(super) fn connections(&self) -> Vec<Arc<Connection>> {
        self.entries().live.values().map(|entry| entry.connection.clone()).collect()
    }

    pub(crate) async fn wait_for(&self, node: NodeId) -> Arc<Connection> {
        self.wait(|entries| Some(entries.live.get(&node)?.connection.clone())).await
    }

    /// The earliest peer that dialled and has not been returned yet.
    pub(super) async fn next_unseen(&self) -> Arc<Connection> {
        self.wait(|entries| {
            let entry =
                entries.live.values_mut().filter(|entry| entry.unseen).min_by_key(|entry| entry.connection.id.0)?;
            entry.unseen = false;
            Some(entry.connection.clone())
        })
        .await
    }

    async fn wait(&self, find: impl Fn(&mut Entries) -> Option<Arc<Connection>>) -> Arc<Connection> {
        loop {
            let changed = self.changed.notified();
            let found = find(&mut self.entries());
            match found {
                Some(connection) => return connection,
                None => changed.await,
            }
        }
    }

    fn entries(&self) -> parking_lot::MutexGuard<'_, Entries> {
        let mut entries = self.entries.lock();
        entries.live.retain(|_, entry| entry.connection.check().is_ok());
        entries
    }
}
