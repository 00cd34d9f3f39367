//! Fabrics, their peers, and the start of hand-offs.

use std::{
    ffi::{CString, c_char},
    ptr,
};

use kvfabric::{HandoffId, Peer};
use kvfabric_handles::{Location, Node, Remote, Result, To};

use crate::{
    boundary::{array, free, give, given, text},
    config::device_of,
    kvf_config, kvf_operation, kvf_status,
    status::guard,
};

/// One rank's cache, and its connections.
pub struct kvf_fabric(pub(crate) Node, Option<CString>);

/// Another worker: one peer, or all of its ranks that share heads and layers with this one.
pub struct kvf_peers {
    pub(crate) remotes: Vec<Remote>,
}

/// The name that both sides give a hand-off. Use a new one for each attempt at each request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvf_id {
    /// The upper 64 bits.
    pub high: u64,
    /// The lower 64 bits.
    pub low: u64,
}

/// Where a sequence lies in the cache.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvf_sequence {
    /// Its page table, from position 0. It is copied.
    pub pages: *const u32,
    /// The length of the table.
    pub page_count: usize,
    /// The length of the sequence.
    pub tokens: usize,
}

impl kvf_fabric {
    fn of(node: Node) -> Result<Self> {
        let address = node.address()?.and_then(|address| CString::new(address.to_string()).ok());
        Ok(Self(node, address))
    }
}

impl kvf_peers {
    fn tell(&self, say: fn(&Peer, HandoffId, &str), id: kvf_id, reason: &str) -> Result<()> {
        self.remotes.iter().try_for_each(|remote| remote.peer().map(|peer| say(&peer, HandoffId(id.whole()), reason)))
    }
}

impl kvf_id {
    pub(crate) fn whole(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }
}

impl kvf_sequence {
    /// The table must be valid for `'a`. Its first `skipped` pages are left out.
    pub(crate) unsafe fn read<'a>(self, cached: usize, skipped: usize) -> Result<Location<'a>> {
        // SAFETY: the caller vouches for the table.
        let pages = unsafe { array(self.pages, self.page_count, "pages")? };
        Ok(Location::Sequence { pages: pages.get(skipped..).unwrap_or_default(), tokens: self.tokens, cached })
    }
}

/// Starts the fabric's threads, and listens if the configuration says so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_fabric_new(config: Option<&kvf_config>, out: Option<&mut *mut kvf_fabric>) -> kvf_status {
    // SAFETY: the caller promised the tensors until `kvf_fabric_free`, which closes the node.
    give(out, || kvf_fabric::of(unsafe { given(config, "config")?.0.start(())? }))
}

/// Like kvf_fabric_new, with no tensors, for batch writes between regions on `device`. It meets only fabrics of its kind.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_fabric_for_regions(
    config: Option<&kvf_config>,
    device: i32,
    out: Option<&mut *mut kvf_fabric>,
) -> kvf_status {
    give(out, || kvf_fabric::of(given(config, "config")?.0.start_for_regions(device_of(device))?))
}

/// Adds the tensors of `config`, which must have the shape of the fabric's own, with any number of pages. It returns once
/// the lanes reach them. The result has the same peers, and freeing it takes only these tensors out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_fabric_add_cache(
    fabric: Option<&kvf_fabric>,
    config: Option<&kvf_config>,
    out: Option<&mut *mut kvf_fabric>,
) -> kvf_status {
    // SAFETY: the caller promised the tensors until `kvf_fabric_free`, which closes the node.
    give(out, || kvf_fabric::of(unsafe { given(fabric, "fabric")?.0.add_cache(&given(config, "config")?.0, ())? }))
}

/// The "host:port" at which peers reach it, for as long as it lives, or null if it only dials.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_fabric_address(fabric: Option<&kvf_fabric>) -> *const c_char {
    fabric.and_then(|fabric| fabric.1.as_ref()).map_or(ptr::null(), |address| address.as_ptr())
}

/// Cancels what is under way and leaves the peers. Once it returns, nothing touches the tensors.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_fabric_free(fabric: Option<Box<kvf_fabric>>) {
    free(fabric, |fabric| fabric.0.close());
}

/// Starts to dial the ranks of another worker, each "host:port". Wait, and then call kvf_peers_of.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_connect(
    fabric: Option<&kvf_fabric>,
    addresses: *const *const c_char,
    count: usize,
    out: Option<&mut *mut kvf_operation>,
) -> kvf_status {
    give(out, || {
        // SAFETY: the caller vouches for `count` strings.
        let addresses = unsafe { array(addresses, count, "addresses")?.iter().map(|&one| text(one, "an address")) };
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        given(fabric, "fabric")?.0.connect_ranks(&addresses).map(kvf_operation)
    })
}

/// Starts to wait for the next peer that dials this fabric. Wait, and then call kvf_peers_of.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_accept(fabric: Option<&kvf_fabric>, out: Option<&mut *mut kvf_operation>) -> kvf_status {
    give(out, || given(fabric, "fabric")?.0.accept().map(kvf_operation))
}

/// The seconds that `bytes` bytes for each of the peers would take now. It fails if one of them is gone.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_estimate(peers: Option<&kvf_peers>, bytes: usize, seconds: Option<&mut f64>) -> kvf_status {
    guard(|| {
        let slowest = |so_far: f64, remote: &Remote| {
            remote.check().and(remote.peer()).map(|peer| so_far.max(peer.estimate(bytes).as_secs_f64()))
        };
        *given(seconds, "seconds")? = given(peers, "peers")?.remotes.iter().try_fold(0.0, slowest)?;
        Ok(())
    })
}

/// Tells the peers that this side will not send `id`, so that their receive fails now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_reject(peers: Option<&kvf_peers>, id: kvf_id, reason: *const c_char) -> kvf_status {
    // SAFETY: the caller vouches for the string.
    guard(|| given(peers, "peers")?.tell(Peer::reject, id, &unsafe { text(reason, "reason")? }))
}

/// Tells the peers that this side will not receive `id`, so that their send or offer ends now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_decline(peers: Option<&kvf_peers>, id: kvf_id, reason: *const c_char) -> kvf_status {
    // SAFETY: the caller vouches for the string.
    guard(|| given(peers, "peers")?.tell(Peer::decline, id, &unsafe { text(reason, "reason")? }))
}

/// Tells the peers that this side still means to take their offer `id`, whose time-out then starts again.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_renew(peers: Option<&kvf_peers>, id: kvf_id) -> kvf_status {
    guard(|| given(peers, "peers")?.tell(|peer, id, _| peer.renew(id), id, ""))
}

/// The sessions go on.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_peers_free(peers: Option<Box<kvf_peers>>) {
    free(peers, |_| {});
}

/// Starts a send, with nothing released yet. If `to` is null, it is an offer to whichever worker asks for `id`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_send(
    fabric: Option<&kvf_fabric>,
    to: Option<&kvf_peers>,
    id: kvf_id,
    sequence: kvf_sequence,
    timeout_s: f64,
    out: Option<&mut *mut kvf_operation>,
) -> kvf_status {
    give(out, || {
        // SAFETY: the caller vouches for the table during this call.
        let (sequence, to) = (unsafe { sequence.read(0, 0)? }, to.map(|peers| To::Ranks(&peers.remotes)));
        given(fabric, "fabric")?.0.send(to, id.whole(), sequence, timeout_s).map(kvf_operation)
    })
}

/// Starts to receive the positions from `cached` on. Leave the pages alone until it has ended or been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_receive(
    fabric: Option<&kvf_fabric>,
    from: Option<&kvf_peers>,
    id: kvf_id,
    sequence: kvf_sequence,
    cached: usize,
    timeout_s: f64,
    out: Option<&mut *mut kvf_operation>,
) -> kvf_status {
    give(out, || {
        // SAFETY: the caller vouches for the table during this call.
        let (sequence, from) = (unsafe { sequence.read(cached, 0)? }, To::Ranks(&given(from, "from")?.remotes));
        given(fabric, "fabric")?.0.receive(from, id.whole(), sequence, timeout_s).map(kvf_operation)
    })
}
