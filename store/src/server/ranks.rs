//! The fabrics that use a store, each with the forms of its groups.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kvfabric::{
    Cache, Device, Peer, Table,
    pool::{Borrowed, PageId},
};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Shared;
use crate::{
    form::Form,
    protocol::{MAX_GROUPS, Node},
    shelf::UNIT,
};

/// The client has its end of the hand-offs' session, so ours is about to come.
const MEET_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct Rank {
    pub(super) peer: Peer,
    /// The store's memory, seen as this rank's packed pages.
    pub(super) cache: Cache,
    /// For each group.
    pub(super) forms: Vec<Arc<Form>>,
}

#[derive(Default)]
pub(super) struct Ranks(Mutex<HashMap<Node, Arc<Rank>>>);

impl Ranks {
    pub(super) fn get(&self, node: Node) -> Option<Arc<Rank>> {
        self.0.lock().get(&node).cloned()
    }

    pub(super) fn count(&self) -> usize {
        self.0.lock().len()
    }
}

impl Rank {
    /// Of a hand-off of these entries of one group.
    pub(super) fn tables(&self, group: usize, pages: Vec<PageId>) -> Vec<Table> {
        crate::client::tables(self.cache.outline(), group, pages)
    }
}

/// Keeps a fabric among the ranks until its session ends.
pub(super) async fn join(shared: &Arc<Shared>, node: Node) -> Result<(), String> {
    let peer = timeout(MEET_WITHIN, shared.fabric.peer_of(node)).await.map_err(|_| "its fabric is no peer")?;
    if shared.ranks.get(node).is_some_and(|known| known.peer == peer) {
        return Ok(());
    }
    let packed = peer.own_outline().packed();
    let largest = packed.page_bytes.iter().copied().fold(0, usize::max);
    if packed.page_bytes.len() > MAX_GROUPS {
        return Err(format!(
            "the cache has {} groups, but a store takes at most {MAX_GROUPS}",
            packed.page_bytes.len()
        ));
    } else if largest > shared.tiers.largest_entry() {
        let limit = shared.tiers.largest_entry();
        return Err(format!(
            "a page has {largest} bytes, but the store takes at most {limit}: an eighth of its memory, up to 1 GiB"
        ));
    }
    let memory = shared.tiers.memory.clone();
    // SAFETY: the owner keeps the memory, and a hand-off gets only entries that are held for it.
    let memory = unsafe { Borrowed::new(Device::Host, memory.memory().segments().to_vec(), memory) };
    let cache = packed.lay_over(memory, UNIT).map_err(|error| error.to_string())?;
    let forms = Vec::from_iter((0..packed.page_bytes.len()).map(|group| Arc::new(Form::of_group(&packed, group))));
    for form in &forms {
        timeout(MEET_WITHIN, shared.tiers.forms.add(&shared.tiers, form))
            .await
            .map_err(|_| "its memory is all in use")?;
    }
    shared.ranks.0.lock().insert(node, Arc::new(Rank { peer: peer.clone(), cache, forms }));
    let shared = shared.clone();
    tokio::spawn(async move {
        peer.closed().await;
        let mut ranks = shared.ranks.0.lock();
        if ranks.get(&node).is_some_and(|known| known.peer == peer) {
            ranks.remove(&node);
        }
    });
    Ok(())
}
