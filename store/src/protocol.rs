//! What a client and a store say on their own session, in postcard format. Fields and variants may only be appended.
//!
//! Pages never cross this session. They move as hand-offs between the client's fabric and the store's, on the same port.

use serde::{Deserialize, Serialize};

use crate::Key;

pub(crate) const PROTOCOL: &str = "store";
pub(crate) const VERSION: [u32; 2] = [1, 0];
/// In one message.
pub(crate) const MAX_KEYS: usize = 8192;
pub(crate) const MAX_RANKS: usize = 1024;
pub(crate) const MAX_GROUPS: usize = 96;
pub(crate) const MAX_PAGES_IN_A_BLOCK: usize = 256;

/// One life of one fabric.
pub(crate) type Node = u128;
/// The client's random name for a request, and for its hand-off if it has one.
pub(crate) type RequestId = u128;

/// The store's first message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// It lasts as long as the store's device does, whatever its address.
    pub(crate) id: u128,
    pub(crate) capacity_bytes: u64,
    /// The most that one hand-off may move, unless that is a single page.
    pub(crate) handoff_bytes: usize,
}

/// Blocks, as all the groups of some ranks keep them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    pub(crate) ranks: Vec<Node>,
    pub(crate) block_tokens: usize,
    pub(crate) keys: Vec<Key>,
}

/// Pages of one group of one rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Move {
    pub(crate) rank: Node,
    pub(crate) group: usize,
    pub(crate) keys: Vec<Key>,
    pub(crate) within_ms: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// This fabric has dialled the store's. The answer is `Done`.
    Join(Node),
    /// The answer is `Found`.
    LookUp(Query),
    /// The answer is `Found`, with only what has been pinned. No time ends a pin.
    Pin(Query, u32),
    /// The answer is `Found`, at once.
    Prefetch(Query),
    /// The only answer is the hand-off.
    Get(Move),
    /// The answer is `Wanted`, and then `Done` once the hand-off of those pages has landed.
    Put(Move),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Refused(String),
    Found(Holdings),
    /// For each key.
    Wanted(Vec<bool>),
}

/// What a store has of a query's blocks, and how fast it has been measured to give them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Holdings {
    /// What even an empty hand-off to the slowest rank would take now.
    pub(crate) link_wait: f32,
    /// Fastest first.
    pub(crate) media: Vec<Speed>,
    pub(crate) groups: Vec<GroupHoldings>,
}

/// In seconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Speed {
    pub(crate) wait: f32,
    pub(crate) per_byte: f32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct GroupHoldings {
    pub(crate) name: String,
    pub(crate) is_slot: bool,
    /// Over all ranks.
    pub(crate) block_bytes: u64,
    /// The seconds that a block takes on the link to the slowest rank.
    pub(crate) link_time: f32,
    /// For each key, the number of the slowest medium that a part of it lies in, or [`MISSING`].
    pub(crate) places: Vec<u8>,
}

pub(crate) const MISSING: u8 = u8::MAX;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_messages_keep_their_bytes() {
        fn bytes(message: impl Serialize) -> Vec<u8> {
            postcard::to_stdvec(&message).unwrap()
        }
        let key = [9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let query = || Query { ranks: vec![1], block_tokens: 2, keys: vec![Key(9)] };
        let pages = || Move { rank: 1, group: 2, keys: vec![Key(9)], within_ms: 3 };
        assert_eq!(bytes(Welcome { id: 1, capacity_bytes: 2, handoff_bytes: 3 }), [1, 2, 3]);
        assert_eq!(bytes(Request::Join(1)), [0, 1]);
        assert_eq!(bytes(Request::LookUp(query())), [&[1, 1, 1, 2, 1][..], &key].concat());
        assert_eq!(bytes(Request::Pin(query(), 3)), [&[2, 1, 1, 2, 1][..], &key, &[3]].concat());
        assert_eq!(bytes(Request::Prefetch(query())), [&[3, 1, 1, 2, 1][..], &key].concat());
        assert_eq!(bytes(Request::Get(pages())), [&[4, 1, 2, 1][..], &key, &[3]].concat());
        assert_eq!(bytes(Request::Put(pages())), [&[5, 1, 2, 1][..], &key, &[3]].concat());
        assert_eq!(bytes([Reply::Done, Reply::Refused("a".into()), Reply::Wanted(vec![true])]), [0, 1, 1, 97, 3, 1, 1]);
        let group = GroupHoldings { name: "g".into(), is_slot: true, block_bytes: 5, link_time: 2.0, places: vec![6] };
        let found = Reply::Found(Holdings { link_wait: 2.0, media: vec![Speed::default()], groups: vec![group] });
        assert_eq!(bytes(found), [2, 0, 0, 0, 64, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 103, 1, 5, 0, 0, 0, 64, 1, 6]);
    }
}
