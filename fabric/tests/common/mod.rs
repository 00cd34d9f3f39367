#![allow(dead_code, reason = "each test file uses its own share")]

pub(crate) mod hybrid;

use std::time::{Duration, Instant};

use kvfabric::{DType, Fabric, Layout, Options, Pages, Peer, Pool, pool::Part};

pub(crate) const LANES: [&str; 3] = ["shm", "tcp", "quic"];

/// 4 KiB a token.
pub(crate) const LAYOUT: Layout = Layout::new(4, 4, 64, DType::Bf16);

/// A deadline that only a hang would reach.
pub(crate) fn far() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

pub(crate) fn options(lane: &str) -> Options {
    Options::new("model").with_lane(lane).with_listen(([127, 0, 0, 1], 0)).with_peer_timeout(Duration::from_secs(60))
}

/// Whether this is the emulated machine of `scripts/guest`, which has real verbs.
pub(crate) fn in_guest() -> bool {
    std::env::var_os("KVFABRIC_GUEST").is_some()
}

/// Past the test harness, which would swallow it.
pub(crate) fn say_skipped(what: &str, why: impl std::fmt::Display) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("SKIPPED {what}: {why}\n").as_bytes()).unwrap();
}

pub(crate) struct Side {
    pub(crate) fabric: Fabric,
    pub(crate) peer: Peer,
    pub(crate) pool: Pool,
}

pub(crate) async fn join(pools: [Pool; 2], options: Options) -> (Side, Side) {
    let [a, b] = pools.map(|pool| Fabric::new(pool, options.clone()).unwrap());
    let side = |fabric: Fabric, peer| Side { pool: fabric.pool().clone(), fabric, peer };
    let (dialed, accepted) = (a.connect(b.local_address().unwrap()).await.unwrap(), b.accept().await.unwrap());
    (side(a, dialed), side(b, accepted))
}

pub(crate) async fn pair(options: Options, pages: usize) -> (Side, Side) {
    join([(); 2].map(|()| Pool::new(LAYOUT, pages).unwrap()), options).await
}

/// One token's heads, with bytes that depend on the request and on their place in the model, but not on the layout.
fn vector(layout: &Layout, request: u64, layer: usize, part: Part, token: usize) -> Vec<u8> {
    let mut bytes = vec![0; layout.heads * layout.head_bytes()];
    for (head, bytes) in layout.head_range().zip(bytes.chunks_mut(layout.head_bytes())) {
        let place = [layout.first_layer + layer, part as usize, head, token]
            .iter()
            .fold(request, |seed, &at| seed.wrapping_mul(8191).wrapping_add(at as u64));
        fastrand::Rng::with_seed(place).fill(bytes);
    }
    bytes
}

fn places(pages: &Pages) -> impl Iterator<Item = (usize, Part, usize)> + use<> {
    let (layout, tokens) = (*pages.pool().layout(), pages.tokens());
    let parts = move |layer| [Part::K, Part::V].into_iter().take(layout.part_count()).map(move |part| (layer, part));
    (0..layout.layers).flat_map(parts).flat_map(move |(layer, part)| (0..tokens).map(move |token| (layer, part, token)))
}

/// Writes the request's KV past the cached prefix.
pub(crate) fn filled(mut pages: Pages, request: u64) -> Pages {
    let (layout, cached) = (*pages.pool().layout(), pages.cached());
    for (layer, part, token) in places(&pages).filter(|place| place.2 >= cached) {
        pages.write(layer, part, token, &vector(&layout, request, layer, part, token)).unwrap();
    }
    pages
}

pub(crate) fn holds(pages: &Pages, request: u64) -> bool {
    let layout = pages.pool().layout();
    let mut bytes = vec![0; layout.heads * layout.head_bytes()];
    places(pages).all(|(layer, part, token)| {
        pages.read(layer, part, token, &mut bytes).unwrap();
        bytes == vector(layout, request, layer, part, token)
    })
}

pub(crate) async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = far();
    while !holds() {
        assert!(Instant::now() < deadline, "still waiting until {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// A whole hand-off from `a` to `b`, checked bit for bit.
pub(crate) async fn round_trip(a: &Side, b: &Side, id: u64, tokens: usize) {
    let arriving = b.peer.receive(kvfabric::HandoffId(id.into()), b.pool.try_reserve(tokens).unwrap(), far());
    let pages = filled(a.pool.try_reserve(tokens).unwrap(), id);
    a.peer.send(kvfabric::HandoffId(id.into()), &pages, far()).unwrap().commit().await.unwrap();
    let pages = arriving.await.unwrap().pages;
    assert!(pages.tokens() == tokens && holds(&pages, id));
}
