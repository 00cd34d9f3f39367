//! Allocation, the prefix cache, waiting, and memory that the caller owns.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use kvfabric_pool::{Borrowed, DType, Device, Error, Layout, PageId, Pages, Part, Pool, Segment};

const LAYOUT: Layout = Layout::new(2, 2, 1, DType::F16).with_block_tokens(4);

fn pool(pages: usize) -> Pool {
    Pool::new(LAYOUT, pages).unwrap()
}

fn prompt(first: u32, len: u32) -> Vec<u32> {
    (first..first + len).collect()
}

fn cache(pool: &Pool, prompt: &[u32]) {
    pool.try_reserve_with_prefix(prompt, prompt.len()).unwrap().publish(prompt);
}

fn hits(pool: &Pool, prompt: &[u32]) -> usize {
    pool.try_reserve_with_prefix(prompt, prompt.len()).unwrap().cached()
}

fn within(seconds: u64) -> Instant {
    Instant::now() + Duration::from_secs(seconds)
}

#[test]
fn pages_return_when_their_last_holder_is_dropped() {
    let pool = pool(8);
    let pages = pool.try_reserve(9).unwrap();
    let pin = pages.pin();
    assert_eq!(pages.check_unshared(), Err(Error::PageInUse { page: PageId(0) }));
    drop(pages);
    assert_eq!(pool.usage().held, 3);
    drop(pin);
    assert_eq!(pool.usage().free, 8);
}

#[test]
fn a_block_is_reused_only_after_the_same_prefix() {
    let pool = pool(8);
    cache(&pool, &[1, 2, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(hits(&pool, &[1, 2, 3, 4, 5, 6, 7, 8, 9]), 8);
    assert_eq!(hits(&pool, &[1, 2, 3, 4, 5, 6, 7, 0]), 4);
    assert_eq!(hits(&pool, &[0, 2, 3, 4, 5, 6, 7, 8]), 0);
    assert_eq!(hits(&pool, &[5, 6, 7, 8]), 0);
}

#[test]
fn the_least_recently_used_prompt_is_evicted_from_its_end() {
    let pool = pool(4);
    let (old, new) = (prompt(0, 8), prompt(100, 8));
    cache(&pool, &new);
    cache(&pool, &old);
    cache(&pool, &new);
    drop(pool.try_reserve(4).unwrap());
    assert_eq!((hits(&pool, &new), hits(&pool, &old)), (8, 4));
}

#[test]
fn a_pinned_page_is_never_evicted() {
    let pool = pool(2);
    let mut pages = pool.try_reserve(8).unwrap();
    pages.publish(&prompt(0, 8));
    let pin = pages.pin();
    drop(pages);
    assert_eq!(pool.try_reserve(1).unwrap_err(), Error::Exhausted { needed: 1, available: 0 });
    drop(pin);
    assert_eq!(pool.usage().cached, 2);
    assert!(pool.try_reserve(8).is_ok());
}

#[tokio::test(start_paused = true)]
async fn waiting_requests_are_served_in_order_when_pages_return() {
    let pool = pool(4);
    let held = pool.try_reserve(12).unwrap();
    let wait = |tokens| {
        let pool = pool.clone();
        tokio::spawn(async move { pool.reserve(tokens, within(60)).await })
    };
    let (large, small) = (wait(16), wait(4));
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!small.is_finished(), "a small request passed a large one");
    drop(held);
    drop(large.await.unwrap().unwrap());
    assert_eq!(small.await.unwrap().unwrap().ids().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_at_its_deadline_and_an_impossible_one_at_once() {
    let pool = pool(4);
    let _held = pool.try_reserve(12).unwrap();
    assert_eq!(pool.reserve(8, within(5)).await.unwrap_err(), Error::Exhausted { needed: 2, available: 1 });
    assert_eq!(pool.reserve(17, within(5)).await.unwrap_err(), Error::TooLarge { tokens: 17, needed: 5, total: 4 });
    assert!(pool.reserve(4, within(60)).await.is_ok());
}

#[test]
fn a_refused_claim_names_the_page_and_holds_nothing() {
    let pool = pool(4);
    let claim = |ids: &[u32], cached| pool.claim(&ids.iter().map(|&id| PageId(id)).collect::<Vec<_>>(), 8, cached);
    assert_eq!(claim(&[0, 4], 0).unwrap_err(), Error::PageOutOfRange { page: PageId(4), total: 4 });
    assert_eq!(claim(&[1, 1], 0).unwrap_err(), Error::PageInUse { page: PageId(1) });
    assert!(claim(&[1], 0).unwrap_err().to_string().contains("token count"));
    assert_eq!(pool.usage().free, 4);
    let (_first, _shares_the_prefix) = (claim(&[3, 0], 4).unwrap(), claim(&[3, 1], 4).unwrap());
    assert_eq!(claim(&[2, 3], 4).unwrap_err(), Error::PageInUse { page: PageId(3) });
    assert_eq!(claim(&[0, 2], 4).unwrap_err(), Error::PageInUse { page: PageId(0) });
}

#[test]
fn a_sequence_never_grows_into_a_page_that_others_may_read() {
    let mut read_only = pool(4).claim(&[PageId(2)], 3, 3).unwrap();
    assert_eq!(read_only.grow(4), Err(Error::PageInUse { page: PageId(2) }));
}

#[test]
fn reads_and_writes_outside_the_pages_are_refused() {
    let pool = pool(4);
    let mut pages = pool.try_reserve(6).unwrap();
    pages.publish(&prompt(0, 6));
    let mut refusal = |layer, token, len| pages.write(layer, Part::V, token, &vec![0; len]).unwrap_err().to_string();
    assert!(refusal(2, 5, 4).contains("layer 2 is out of range"));
    assert!(refusal(1, 6, 4).contains("token 6 is out of range"));
    assert!(refusal(1, 5, 3).contains("the buffer has 3 bytes"));
    assert!(refusal(1, 3, 4).contains("read-only"));
}

#[test]
fn memory_that_the_caller_owns_is_used_in_place_and_kept_alive() {
    let mut layers = vec![vec![0u8; LAYOUT.layer_bytes(2)]; 2];
    let segments = layers.iter_mut().map(|l| Segment { address: l.as_mut_ptr() as usize, len: l.len() }).collect();
    let owner = Arc::new(layers);
    // SAFETY: the clone of `owner` keeps the buffers alive, and they are read only after the pool is gone.
    let pool = Pool::wrap(LAYOUT, 2, unsafe { Borrowed::new(Device::Host, segments, owner.clone()) }).unwrap();
    let mut pages = pool.claim(&[PageId(1)], 4, 0).unwrap();
    drop(pool);
    pages.write(1, Part::V, 3, &[1, 2, 3, 4]).unwrap();
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(pages);
    assert!(Arc::into_inner(owner).unwrap()[1].ends_with(&[1, 2, 3, 4]));
}

#[test]
fn a_pool_that_cannot_exist_names_the_cause() {
    let wrap = |buffers| Pool::wrap(LAYOUT, 2, Borrowed::from_buffers(buffers));
    for (pool, cause) in [
        (Pool::new(LAYOUT, 0), "the page count is 0"),
        (Pool::new(LAYOUT, usize::MAX), "the page count is"),
        (Pool::new(Layout::new(0, 1, 1, DType::F16), 1), "the layer count is 0"),
        (Pool::new(Layout::new(32, 8, 128, DType::F16), 1 << 26), "GiB are free"),
        (wrap(vec![]), "0 segments"),
        (wrap(vec![vec![0; 64]; 3]), "3 segments"),
        (wrap(vec![vec![0; 64]]), "has 64 bytes, but 2 pages need 128"),
    ] {
        let message = pool.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn under_random_use_every_sequence_reads_its_own_tokens_and_no_page_is_lost() {
    let (pool, mut rng) = (pool(24), fastrand::Rng::with_seed(7));
    // A token's KV depends on all tokens before it, as a model's does.
    let kv = |prompt: &[u32]| prompt.iter().fold(1u32, |sum, token| sum.wrapping_mul(31) ^ token).to_le_bytes();
    let (mut live, mut cached_tokens) = (HashMap::<u8, (Vec<u32>, Pages)>::new(), 0);
    for _ in 0..5000 {
        let slot = rng.u8(..8);
        if let Some((prompt, pages)) = live.remove(&slot) {
            for token in 0..prompt.len() {
                let mut bytes = [0; 4];
                pages.read(1, Part::K, token, &mut bytes).unwrap();
                assert_eq!(bytes, kv(&prompt[..=token]));
            }
            continue;
        }
        let prompt: Vec<u32> = (0..rng.usize(..24)).map(|_| u32::from(rng.u8(..8) == 0)).collect();
        let Ok(mut pages) = pool.try_reserve_with_prefix(&prompt, prompt.len() / 2) else { continue };
        if pages.grow(prompt.len()).is_ok() {
            cached_tokens += pages.cached();
            for token in pages.cached()..prompt.len() {
                pages.write(1, Part::K, token, &kv(&prompt[..=token])).unwrap();
            }
            pages.publish(&prompt);
            live.insert(slot, (prompt, pages));
        }
    }
    drop(live);
    assert_eq!(pool.usage().held, 0);
    assert!(cached_tokens > 1000, "the cache was hardly used: {cached_tokens}");
}

#[test]
fn the_changes_of_the_cache_keep_a_copy_of_it_exact() {
    let pool = Pool::new(Layout::new(1, 1, 8, DType::Bf16), 8).unwrap();
    let prompts: Vec<Vec<u32>> = (0..6).map(|n| (0..48).map(|at| if at < 16 { n % 2 } else { n }).collect()).collect();
    let mut copy = std::collections::HashSet::new();
    for (turn, prompt) in prompts.iter().cycle().take(40).enumerate() {
        if turn % 3 == 1 {
            for (key, held) in pool.cache_changes() {
                assert!(if held { copy.insert(key) } else { copy.remove(&key) });
            }
            assert_eq!(copy.len(), pool.usage().cached);
            let known = kvfabric_pool::block_keys(prompt, 16).into_iter().take_while(|key| copy.contains(key)).count();
            assert_eq!(pool.try_reserve_with_prefix(prompt, 48).unwrap().cached(), 16 * known);
        }
        pool.try_reserve_with_prefix(prompt, 48).unwrap().publish(prompt);
    }
}

#[test]
fn pools_over_one_shared_memory_never_give_the_same_bytes_to_two_writers() {
    let layout = Layout::new(2, 1, 8, DType::F32);
    let memory = std::sync::Arc::new(kvfabric_pool::HostMemory::new(layout.layers * layout.layer_bytes(2)).unwrap());
    let twins = [(); 2].map(|()| Pool::wrap(layout, 2, memory.clone()).unwrap());
    let pages = twins.each_ref().map(|pool| pool.try_reserve(1).unwrap());
    assert_ne!(pages[0].ids(), pages[1].ids());
    assert!(Pool::wrap(layout, 1, memory.clone()).unwrap_err().to_string().starts_with("another pool lies in this"));
    drop((pages, twins));
    assert_eq!(Pool::wrap(layout, 1, memory).unwrap().page_count(), 1);
}
