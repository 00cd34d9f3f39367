//! What a cache of groups promises and refuses, one case at a time.

mod common;

use common::{LAYOUT, eventually, far, filled, options};
use kvfabric::{
    Cache, Coding, DType, Error, Fabric, Group, HandoffId, Layout, Peer, Plane, Pool, State, Table,
    pool::{Format, PageId, Part, Stripe},
};

const ID: HandoffId = HandoffId(1);

fn plane(name: &str) -> Plane {
    Plane::new(name, DType::F32, 2, 64)
}

/// Layer 0 has a row for each token, layer 1 opaque pages, and layer 2 a slot.
fn hybrid() -> Vec<Group> {
    vec![
        Group::paged("paged", 16, 4).with_layer("0", [plane("k")]).with_layer("1", [plane("packed").opaque()]),
        Group::slots("slots", 2).with_layer("2", [plane("state")]),
    ]
}

async fn meet(ours: Cache, theirs: Cache, coding: Coding) -> Result<(Fabric, Fabric, Peer), Error> {
    let [ours, theirs] =
        [ours, theirs].map(|cache| Fabric::with_cache(cache, options("tcp").with_coding(coding)).unwrap());
    let peer = ours.connect(theirs.address().unwrap()).await?;
    Ok((ours, theirs, peer))
}

/// The receiver, the sender, and the receiver's peer.
async fn pair(groups: Vec<Group>, coding: Coding) -> (Fabric, Fabric, Peer) {
    meet(Cache::new(groups.clone()).unwrap(), Cache::new(groups).unwrap(), coding).await.unwrap()
}

fn table(tokens: usize) -> Table {
    Table::new(Vec::from_iter((0..16).map(PageId)), tokens)
}

fn slot(tokens: usize) -> Table {
    Table::new(Vec::from_iter((tokens > 0).then_some(PageId(0))), tokens)
}

fn claim(fabric: &Fabric, tables: [Table; 2]) -> State {
    fabric.cache().claim(tables.into()).unwrap()
}

#[tokio::test]
async fn a_slot_and_a_part_full_opaque_page_wait_for_a_release_with_no_end() {
    let (receiver, sender, peer) = pair(hybrid(), Coding::Off).await;
    let arriving = peer.receive_state(ID, receiver.cache().try_reserve(10).unwrap(), far());
    let sending = sender.offer_state(ID, &sender.cache().try_reserve(10).unwrap(), far()).unwrap();
    let landed = || peer.rails()[0].received_bytes / 128;
    (0..3).for_each(|layer| sending.release_tokens(layer, 10));
    // Small releases may wait for the next one.
    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    sending.release(2);
    eventually("ten rows, two pages and the slot have landed", || landed() >= 13).await;
    assert_eq!(landed(), 13);
    let refusal = sending.extend_state(&sender.cache().claim_to_send(vec![table(10), slot(11)]).unwrap()).unwrap_err();
    assert!(refusal.to_string().contains(r#"layer "2" was released with no end"#), "{refusal}");
    sending.commit().await.unwrap();
    assert_eq!(arriving.await.unwrap().report.bytes, 14 * 128);
}

#[tokio::test]
async fn a_sender_that_lacks_what_is_needed_fails_both_sides_by_name() {
    let cases = [
        ([table(10), slot(9)], "slot in layer \"2\" belongs to 9 tokens, and the receiver's to 10"),
        ([table(10), slot(0)], "no pages for layer \"2\""),
        ([table(9), slot(10)], "has tokens 0..9 of layer \"0\", but the receiver needs 0..10"),
        ([table(10).with_start(4), slot(10)], "has tokens 4..10"),
    ];
    for (tables, cause) in cases {
        let (receiver, sender, peer) = pair(hybrid(), Coding::Off).await;
        let arriving = peer.receive_state(ID, claim(&receiver, [table(10), slot(10)]), far());
        let sent = sender.offer_state(ID, &claim(&sender, tables), far()).unwrap().commit().await;
        for error in [sent.unwrap_err(), arriving.await.unwrap_err()] {
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[tokio::test]
async fn a_window_may_start_later_than_asked_and_a_group_may_join_with_the_last_chunk() {
    let (receiver, sender, peer) = pair(hybrid(), Coding::Off).await;
    let window = table(30).with_start(8).with_needed(17..30);
    let arriving = peer.receive_state(ID, claim(&receiver, [window, slot(30)]), far());
    let sending = sender.offer_state(ID, &claim(&sender, [table(0), slot(0)]), far()).unwrap();
    sending.extend_state(&claim(&sender, [table(30).with_start(14), slot(30)])).unwrap();
    sending.commit().await.unwrap();
    // The opaque page of tokens 12 to 15 is only half the sender's, so it stays behind.
    assert_eq!(arriving.await.unwrap().report.groups, [Some(16..30), Some(0..30)]);
}

#[tokio::test]
async fn caches_that_differ_are_refused_by_name() {
    let one = |plane: Plane, block_tokens| Group::paged("g", 2, block_tokens).with_layer("0", [plane]);
    let named = |format: &str| Plane::new("k", format.parse::<Format>().unwrap(), 2, 64);
    let striped = |tokens| one(plane("k"), 4).with_stripe(Stripe::new(tokens, 2, 0));
    let cases = [
        (one(named("float8_e4m3fn"), 4), one(named("float8_e5m2"), 4), "(float8_e4m3fn here, float8_e5m2 there)"),
        (one(plane("k"), 4), one(plane("key"), 4), r#"in layer "0", the two sides differ in planes (["k"] here"#),
        (one(plane("k").opaque(), 4), one(plane("k").opaque(), 8), "(4 tokens here, 8 tokens there)"),
        (one(plane("k"), 4), Group::slots("g", 1).with_layer("0", [plane("k")]), "(1 token here, a slot there)"),
        (one(plane("k"), 4), one(Plane::new("k", DType::F32, 2, 32), 4), r#"in plane "k" of layer "0""#),
        (one(plane("k"), 4), one(plane("k").with_first_head(2), 4), "share nothing"),
        (striped(4), striped(8), "differ in stripe"),
    ];
    for (ours, theirs, cause) in cases {
        let [ours, theirs] = [ours, theirs].map(|group| Cache::new(vec![group]).unwrap());
        let error = meet(ours, theirs, Coding::Off).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn pools_of_two_8_bit_formats_are_refused_unless_one_names_none() {
    let pool = |format: Option<&str>| {
        let mut layout = Layout::new(1, 1, 8, DType::Fp8);
        layout.format = format.map(|name| name.parse().unwrap());
        Cache::from(Pool::new(layout, 1).unwrap())
    };
    let error = meet(pool(Some("float8_e4m3fn")), pool(Some("float8_e5m2")), Coding::Off).await.unwrap_err();
    assert!(error.to_string().contains("element format (float8_e4m3fn here, float8_e5m2 there)"), "{error}");
    meet(pool(Some("float8_e4m3fn")), pool(None), Coding::Off).await.unwrap();
}

#[test]
fn a_description_that_cannot_work_is_refused_by_name() {
    let paged = || Group::paged("g", 2, 4);
    let cases = [
        (vec![], "the group count is 0"),
        (vec![paged().with_layer("0", [plane("k")]).with_layer("1", [])], "layer \"1\" has no plane"),
        (vec![paged().with_layer("0", [plane("k"), plane("k")])], "\"k\" names more than one plane"),
        (vec![paged().with_layer("0", [plane("k")]), Group::slots("s", 1).with_layer("0", [plane("k")])], "one layer"),
        (vec![paged().with_layer("0", [plane("k").with_rows(3)])], "3 rows for 4 tokens"),
        (
            vec![paged().with_layer("0", [plane("k").opaque()]).with_stripe(Stripe::new(1, 2, 0))],
            "4 tokens move together",
        ),
        (vec![paged().with_layer("0", [plane("k")]).with_stripe(Stripe::new(1, 2, 2))], "the rank of a stripe is 2"),
        (vec![paged().with_layer("0", [Plane::new("k", DType::F32, usize::MAX, 4)])], "size in bytes"),
        (vec![Group::paged("g", 2, 0).with_layer("0", [plane("k")])], "is 0"),
        (vec![Group::slots("g", 0).with_layer("0", [plane("k")])], "in group \"g\", the page count is 0"),
    ];
    for (groups, cause) in cases {
        let error = Cache::new(groups).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_pool_fills_a_cache_that_names_its_layers_and_planes_alike() {
    let planes = || ["v", "k"].map(|name| Plane::new(name, DType::Bf16, LAYOUT.heads, LAYOUT.head_bytes()));
    let group =
        (0..LAYOUT.layers).fold(Group::paged("g", 8, 24), |all, layer| all.with_layer(layer.to_string(), planes()));
    let pool = Pool::new(LAYOUT, 8).unwrap();
    let (receiver, sender, peer) =
        meet(Cache::new(vec![group]).unwrap(), pool.clone().into(), Coding::Off).await.unwrap();
    let pages = filled(pool.try_reserve(50).unwrap(), 1);
    let arriving = peer.receive_state(ID, receiver.cache().try_reserve(50).unwrap(), far());
    sender.offer(ID, &pages, far()).unwrap().commit().await.unwrap();
    let state = arriving.await.unwrap().pages;
    let [mut sent, mut received] = [[0; 512]; 2];
    for token in 0..50 {
        pages.read(3, Part::V, token, &mut sent).unwrap();
        state.read(3, "v", token, &mut received).unwrap();
        assert_eq!(sent, received);
    }
}

#[tokio::test]
async fn a_slot_larger_than_any_slice_arrives_and_lossy_coding_leaves_it_exact() {
    const BYTES: usize = 40 << 20;
    let groups = vec![
        Group::paged("paged", 1, 4).with_layer("0", [plane("k")]),
        Group::slots("extras", 1).with_layer("hidden", [Plane::new("hidden", DType::F32, 1, BYTES)]),
    ];
    let (receiver, sender, peer) = pair(groups, Coding::Fp8).await;
    let written: Vec<u8> = (0..BYTES / 4).flat_map(|index| (index as f32).sqrt().to_le_bytes()).collect();
    let mut state = sender.cache().try_reserve(1).unwrap();
    state.write(0, "k", 0, &written[..128]).unwrap();
    state.write(1, "hidden", 0, &written).unwrap();
    let arriving = peer.receive_state(ID, receiver.cache().try_reserve(1).unwrap(), far());
    sender.offer_state(ID, &state, far()).unwrap().commit().await.unwrap();

    let state = arriving.await.unwrap().pages;
    let mut read = vec![0; BYTES];
    state.read(1, "hidden", 0, &mut read).unwrap();
    assert!(read == written);
    state.read(0, "k", 0, &mut read[..128]).unwrap();
    assert_ne!(read[..128], written[..128]);
}
