//! The tests that every lane must pass, whoever wrote it.
//!
//! ```
//! mod tcp {
//!     kvfabric_transport::conformance_tests!(kvfabric_transport::Tcp::default());
//! }
//! ```
//!
//! Each case opens the lane between two sessions on loopback, over each kind of memory that it can move: memory with a
//! file behind it, plain memory in two regions, and, if there is a GPU, device memory. A case that fails panics.

mod arena;
mod rig;

use std::sync::Arc;

use arena::ARENA_BYTES;
use rig::{End, Place, each_pair, slice};

use crate::{Gate, Slice, Transport};

/// Declares a `#[test]` for each case of the [`conformance`](crate::conformance) suite, given a [`Transport`].
#[macro_export]
macro_rules! conformance_tests {
    ($transport:expr) => {
        $crate::conformance_tests!($transport =>
            bytes_land_in_order_however_each_side_cuts_them
            both_directions_move_at_once
            a_long_queue_is_served_whole
            unwanted_slices_are_reported_and_the_lane_goes_on
            each_answer_is_that_of_its_own_slice
            a_closed_sink_is_never_written_again
            a_closed_source_is_let_go_and_the_lane_goes_on
            a_slice_that_the_owner_refuses_fails_the_lane
            a_place_of_the_wrong_size_fails_the_lane
            dropping_one_end_fails_the_other_and_frees_both_ports
        );
    };
    ($transport:expr => $($case:ident)+) => {$(
        #[test]
        fn $case() {
            $crate::conformance::$case(&$transport);
        }
    )+};
}

const MIB: usize = 1 << 20;

/// Sends one slice, and checks that its bytes arrive and that nothing else changes.
fn round_trip(from: &End, to: &End, number: u64, source: Place, sink: Place) {
    let slice = slice(number, source.len());
    let mut expected = to.snapshot();
    sink.store(&mut expected, &source.load(&from.snapshot()));
    from.plan(slice, &source, &from.gate);
    to.plan(slice, &sink, &to.gate);
    from.send(slice);
    assert!(from.wait_for_answer(slice), "slice {number} was not kept");
    assert!(to.snapshot() == expected, "slice {number} landed wrongly");
}

/// The two sides' spans differ in size and alignment, from one byte to the limits of a slice.
pub fn bytes_land_in_order_however_each_side_cuts_them(transport: &dyn Transport) {
    let most = Slice::MAX_SPANS;
    let cuts = [(1, 1, 1), (4097, 4097, 13), (MIB, 4096, 32 << 10), (3 * MIB + 5, 300, 70_001), (most * 3, 3, 3)];
    each_pair(transport, |a, b| {
        for (number, (len, from, to)) in (0..).zip(cuts.into_iter().chain([(Slice::MAX_BYTES, MIB, 4096)])) {
            round_trip(&a, &b, number, Place::scattered(number as usize, len, from), Place::scattered(7, len, to));
        }
    });
}

/// Neither direction's data holds up the other's answers.
pub fn both_directions_move_at_once(transport: &dyn Transport) {
    const HALF: usize = ARENA_BYTES / 2;
    each_pair(transport, |a, b| {
        let slices = |first: u64| (0..HALF / MIB).map(move |index| (slice(first + index as u64, MIB), index * MIB));
        let directions = [(&a, &b, 0), (&b, &a, 1000)];
        for (from, to, first) in directions {
            for (slice, at) in slices(first) {
                from.plan(slice, &Place::contiguous(at, MIB), &from.gate);
                to.plan(slice, &Place::contiguous(HALF + at, MIB), &to.gate);
                from.send(slice);
            }
        }
        for (from, _, first) in directions {
            assert!(slices(first).all(|(slice, _)| from.wait_for_answer(slice)));
        }
        let (a, b) = (a.snapshot(), b.snapshot());
        assert!(a[..HALF] == b[HALF..] && b[..HALF] == a[HALF..]);
    });
}

/// A lane has no "queue full".
pub fn a_long_queue_is_served_whole(transport: &dyn Transport) {
    const COUNT: usize = 20_000;
    const LEN: usize = 100;
    each_pair(transport, |a, b| {
        let slices = || (0..COUNT).map(|index| (slice(index as u64, LEN), Place::contiguous(index * LEN, LEN)));
        for (slice, place) in slices() {
            [&a, &b].iter().for_each(|end| end.plan(slice, &place, &end.gate));
        }
        slices().for_each(|(slice, _)| a.send(slice));
        assert!(slices().all(|(slice, _)| a.wait_for_answer(slice)));
        assert!(a.snapshot()[..COUNT * LEN] == b.snapshot()[..COUNT * LEN]);
    });
}

/// A slice that the sender withdrew, or that the receiver has no place for, is "not kept".
pub fn unwanted_slices_are_reported_and_the_lane_goes_on(transport: &dyn Transport) {
    each_pair(transport, |a, b| {
        let before = b.snapshot();
        let (withdrawn, unexpected) = (slice(0, MIB), slice(1, MIB));
        a.plan(unexpected, &Place::contiguous(0, MIB), &a.gate);
        [withdrawn, unexpected].into_iter().for_each(|slice| a.send(slice));
        assert!(!a.wait_for_answer(withdrawn) && !a.wait_for_answer(unexpected));
        assert!(b.snapshot() == before);
        round_trip(&a, &b, 2, Place::contiguous(5, MIB), Place::contiguous(0, MIB));
    });
}

/// Short slices that nobody wants finish before the long ones ahead of them.
pub fn each_answer_is_that_of_its_own_slice(transport: &dyn Transport) {
    each_pair(transport, |a, b| {
        let is_wanted = |number: u64| number.is_multiple_of(8);
        let slices: Vec<_> =
            (0..64).map(|number| slice(number, if is_wanted(number) { 4 * MIB } else { 100 })).collect();
        for (number, &slice) in (0..).zip(&slices) {
            let place = Place::contiguous(number as usize / 8 * 4 * MIB, slice.len);
            a.plan(slice, &place, &a.gate);
            if is_wanted(number) {
                b.plan(slice, &place, &b.gate);
            }
            a.send(slice);
        }
        assert!((0..).zip(slices).all(|(number, slice)| a.wait_for_answer(slice) == is_wanted(number)));
    });
}

/// Starts 16 slices, and closes the gate of `closer` once the first has been answered. Returns when the lane has let go.
fn close_midway(a: &End, b: &End, closer: &End) -> Vec<Slice> {
    let hold = Arc::new(());
    let gate = Gate::new(hold.clone());
    let slices: Vec<_> = (0..16).map(|number| slice(number, 8 * MIB)).collect();
    for (index, &slice) in slices.iter().enumerate() {
        for end in [a, b] {
            let gate = if std::ptr::eq(end, closer) { gate.clone() } else { end.gate.clone() };
            end.plan(slice, &Place::contiguous(index % 4 * 8 * MIB, slice.len), &gate);
        }
    }
    slices.iter().for_each(|&slice| a.send(slice));
    a.wait_for_answer(slices[0]);
    gate.close();
    rig::eventually("the lane lets go of the gate's value", || Arc::strong_count(&hold) == 1);
    slices
}

/// Once the gate's value has been let go, the memory may have a new owner.
pub fn a_closed_sink_is_never_written_again(transport: &dyn Transport) {
    each_pair(transport, |a, b| {
        let slices = close_midway(&a, &b, &b);
        b.arena.fill(0xEE);
        slices.into_iter().for_each(|slice| _ = a.wait_for_answer(slice));
        assert!(b.snapshot().iter().all(|&byte| byte == 0xEE), "a late write reached the new owner's memory");
        round_trip(&a, &b, 99, Place::contiguous(5, MIB), Place::contiguous(0, MIB));
    });
}

/// Slices under way are finished or withdrawn, and the frames after them are understood.
pub fn a_closed_source_is_let_go_and_the_lane_goes_on(transport: &dyn Transport) {
    each_pair(transport, |a, b| {
        close_midway(&a, &b, &a).into_iter().for_each(|slice| _ = a.wait_for_answer(slice));
        round_trip(&a, &b, 99, Place::contiguous(5, MIB), Place::contiguous(0, MIB));
    });
}

/// The error that the port gave is the one that the lane reports.
pub fn a_slice_that_the_owner_refuses_fails_the_lane(transport: &dyn Transport) {
    each_pair(transport, |a, b| {
        let slice = slice(rig::REFUSED, 10);
        a.plan(slice, &Place::contiguous(0, 10), &a.gate);
        a.send(slice);
        assert_eq!(b.wait_for_failure(), rig::refusal());
    });
}

/// A lane never writes past a sink, whatever the peer claims.
pub fn a_place_of_the_wrong_size_fails_the_lane(transport: &dyn Transport) {
    each_pair(transport, |a, b| {
        let (slice, before) = (slice(0, 4096), b.snapshot());
        a.plan(slice, &Place::contiguous(0, 4096), &a.gate);
        b.plan(slice, &Place::contiguous(0, 100), &b.gate);
        a.send(slice);
        b.wait_for_failure();
        assert!(b.snapshot()[100..] == before[100..]);
    });
}

/// No thread or task outlives its lane.
pub fn dropping_one_end_fails_the_other_and_frees_both_ports(transport: &dyn Transport) {
    each_pair(transport, |mut a, mut b| {
        round_trip(&a, &b, 0, Place::contiguous(5, MIB), Place::contiguous(0, MIB));
        a.drop_lane();
        b.wait_for_failure();
        b.drop_lane();
        rig::eventually("both lanes let go of their ports", || a.port_is_free() && b.port_is_free());
    });
}
