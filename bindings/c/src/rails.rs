//! Which rails carried the bytes.

use std::ffi::c_char;

use kvfabric_handles::Result;

use crate::{boundary::given, kvf_operation, kvf_peers, kvf_status, operation::landed, status::guard};

/// One rail of a hand-off or of a peer. Each text ends in a zero, and is cut if it is too long.
#[repr(C)]
pub struct kvf_rail {
    /// Its lane, followed by a number if that has several rails, such as "rdma/1".
    pub name: [c_char; 64],
    /// For a peer's rail, how it works or why it is down.
    pub description: [c_char; 256],
    /// The bytes that it has carried: for a peer's rail in both directions, since the session began.
    pub bytes: u64,
    /// For a peer's rail, whether it works now.
    pub up: bool,
    /// For a peer's rail, whether it is used only while no other is up.
    pub standby: bool,
}

impl kvf_rail {
    fn new(name: &str, description: &str, bytes: u64) -> Self {
        Self { name: fitted(name), description: fitted(description), bytes, up: false, standby: false }
    }
}

fn fitted<const SIZE: usize>(text: &str) -> [c_char; SIZE] {
    let end = (0..SIZE).rev().find(|&end| text.is_char_boundary(end)).unwrap_or(0);
    std::array::from_fn(|at| if at < end { text.as_bytes()[at] as c_char } else { 0 })
}

/// `rails` must have room for `room` of them.
unsafe fn store(found: Vec<kvf_rail>, rails: *mut kvf_rail, room: usize, count: Option<&mut usize>) -> Result<()> {
    given((room == 0 || !rails.is_null()).then_some(()), "rails")?;
    *given(count, "count")? = found.len();
    for (index, rail) in found.into_iter().take(room).enumerate() {
        // SAFETY: the caller vouches for the room.
        unsafe { rails.add(index).write(rail) };
    }
    Ok(())
}

/// The rails that carried a hand-off that has ended. It stores up to `room` of them, and in `count` how many there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_report_rails(
    handoff: Option<&kvf_operation>,
    rails: *mut kvf_rail,
    room: usize,
    count: Option<&mut usize>,
) -> kvf_status {
    guard(|| {
        let report = &landed(handoff)?.0;
        let found = report.rails.iter().map(|(name, bytes)| kvf_rail::new(name, "", *bytes as u64));
        // SAFETY: the caller vouches for the room.
        unsafe { store(found.collect(), rails, room, count) }
    })
}

/// Like kvf_report_rails, for the rails of each of the peers in turn, as they are now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_peers_rails(
    peers: Option<&kvf_peers>,
    rails: *mut kvf_rail,
    room: usize,
    count: Option<&mut usize>,
) -> kvf_status {
    guard(|| {
        let mut found = Vec::new();
        for remote in &given(peers, "peers")?.remotes {
            for rail in remote.peer()?.rails() {
                let shown = kvf_rail::new(&rail.name, &rail.description, rail.sent_bytes + rail.received_bytes);
                found.push(kvf_rail { up: rail.up, standby: rail.standby, ..shown });
            }
        }
        // SAFETY: the caller vouches for the room.
        unsafe { store(found, rails, room, count) }
    })
}
