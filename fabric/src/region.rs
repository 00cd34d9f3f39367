//! Memory that is added to a running fabric.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Instant,
};

use crate::{
    Cache, Error, Peer, Pool,
    driver::{Claim, Contents, Gone, Machine, Running},
    pool::{Memory, Segment},
    protocol::{Key, Shape},
};

/// Memory that was [registered](crate::Fabric::register) with a fabric, or a cache that was
/// [added](crate::Fabric::add_cache) to it. It serves all peers, present and future.
///
/// Dropping it lets nothing new use the memory. What is under way goes on, and the memory is let go after that.
#[must_use = "dropping it takes the memory out of the fabric"]
pub struct Region {
    claim: Arc<Claim>,
    /// What it was before it grew, as long as that is still held.
    earlier: Vec<(Weak<Claim>, Gone)>,
    running: Arc<Running>,
}

impl Region {
    pub(crate) async fn of_memory(running: &Arc<Running>, memory: Box<dyn Memory>) -> Result<Self, Error> {
        let claim = running.core().regions.add(Contents::Plain(memory)).await?;
        Ok(Self { claim, earlier: Vec::new(), running: running.clone() })
    }

    pub(crate) async fn of_cache(running: &Arc<Running>, cache: Cache) -> Result<Self, Error> {
        if Shape::of(&cache) != Shape::of(&running.core().cache) {
            return Err(Error::Invalid(
                "the cache differs from the fabric's first in more than its page counts; give it the same layers, heads, format, block size and order of axes, or a fabric of its own"
                    .into(),
            ));
        }
        let claim = running.core().regions.add(Contents::Cache(cache)).await?;
        Ok(Self { claim, earlier: Vec::new(), running: running.clone() })
    }

    /// Makes registered memory larger. `memory` must contain all of its segments. No batch is disturbed, and after an
    /// error the region is as it was.
    ///
    /// # Safety
    ///
    /// As for [`register`](crate::Fabric::register).
    pub async unsafe fn grow(&mut self, memory: impl Memory) -> Result<(), Error> {
        let Contents::Plain(known) = self.claim.contents() else {
            return Err(Error::Invalid("a cache does not grow; add a larger one, and then drop this".into()));
        };
        let contains = |old: &Segment, new: &Segment| {
            new.address <= old.address && old.address + old.len <= new.address.saturating_add(new.len)
        };
        if !known.segments().iter().all(|old| memory.segments().iter().any(|new| contains(old, new))) {
            return Err(Error::Invalid("the memory does not contain the region; register it by itself".into()));
        }
        let larger = self.running.core().regions.add(Contents::Plain(Box::new(memory))).await?;
        let smaller = std::mem::replace(&mut self.claim, larger);
        self.earlier.retain(|(_, gone)| !gone.has_happened());
        self.earlier.push((Arc::downgrade(&smaller), smaller.gone()));
        Ok(())
    }

    /// Fails whatever uses the memory now. The returned future is ready once the fabric has let the memory go.
    ///
    /// A lane that had it mapped or registered is first opened anew, so a peer that has stopped can hold that up until
    /// its time-out. Dropping the future changes nothing.
    pub fn close(self) -> impl Future<Output = ()> + Send + use<> {
        let running = self.running.clone();
        self.claims().for_each(|claim| running.core().close(&claim.users, "its region was closed"));
        let all: Vec<_> = self.earlier.iter().map(|(_, gone)| gone.clone()).chain([self.claim.gone()]).collect();
        async move {
            for gone in all {
                gone.wait().await;
            }
            drop(running);
        }
    }

    fn claims(&self) -> impl Iterator<Item = Arc<Claim>> {
        self.earlier.iter().filter_map(|(claim, _)| claim.upgrade()).chain([self.claim.clone()])
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.claims().for_each(|claim| claim.users.set_open(false));
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").finish_non_exhaustive()
    }
}

/// The cache of a fabric's that some pages belong to.
pub(crate) struct Found {
    pub(crate) cache: Cache,
    /// None for the first.
    claim: Option<Arc<Claim>>,
}

impl Found {
    pub(crate) fn in_first_memory(cache: Cache) -> Self {
        Self { cache, claim: None }
    }

    pub(crate) fn pool(running: &Running, pool: &Pool) -> Result<Self, Error> {
        Self::find(running, |cache| cache.pool().is_some_and(|known| known.is(pool)))
    }

    pub(crate) fn cache(running: &Running, cache: &Cache) -> Result<Self, Error> {
        Self::find(running, |known| known.is(cache))
    }

    fn find(running: &Running, is_it: impl Fn(&Cache) -> bool) -> Result<Self, Error> {
        let core = running.core();
        if is_it(&core.cache) {
            return Ok(Self { cache: core.cache.clone(), claim: None });
        }
        let (cache, claim) = core.regions.claim_cache(is_it).ok_or_else(foreign_pages)?;
        Ok(Self { cache, claim: Some(claim) })
    }

    pub(crate) fn claims(&self) -> Vec<Arc<Claim>> {
        self.claim.iter().cloned().collect()
    }

    pub(crate) fn check_peers(&self, peers: &[Peer]) -> Result<(), Error> {
        self.claim.as_ref().map_or(Ok(()), |_| Peer::check_all_know_regions(peers))
    }

    /// Starts a hand-off in this cache.
    pub(crate) fn start(
        &self,
        running: &Running,
        start: impl FnOnce(&mut Machine, Instant) -> Result<Key, Error>,
    ) -> Result<Key, Error> {
        running.core().start(self.claim.as_ref().map(|claim| &claim.users).as_slice(), start)
    }
}

pub(crate) fn foreign_pages() -> Error {
    Error::Invalid("the pages belong to another pool; take them from this fabric's pool".into())
}
