//! What a request of some model keeps, in a profile's terms.

use super::file::Window;
use crate::model::Model;

pub(super) struct Sizes {
    pub(super) token_bytes: usize,
    pub(super) state_bytes: usize,
    /// One for each length to which some layers' attention is limited, with its bytes and no costs.
    pub(super) windows: Vec<Window>,
}

impl Sizes {
    pub(super) fn of(model: &Model) -> Self {
        let token_bytes = model.token_bytes() as usize;
        let state_bytes = model.state_bytes as usize;
        if token_bytes > 0 {
            return Self { token_bytes, state_bytes, windows: windows(model) };
        }
        // A pool is counted in tokens, so the state of a model without KV is a window of one token.
        let token_bytes = state_bytes.max(1);
        Self { token_bytes, state_bytes: 0, windows: vec![Window { tokens: 1, token_bytes, ..Window::default() }] }
    }

    /// A pool in units of `token_bytes`, if it holds `tokens` in requests of this length.
    pub(super) fn pool_tokens(&self, tokens: usize, length: usize) -> usize {
        let forgotten = |window: &Window| window.token_bytes as f64 * length.saturating_sub(window.tokens) as f64;
        let whole = self.token_bytes as f64 * length as f64;
        let kept = whole + self.state_bytes as f64 - self.windows.iter().map(forgotten).sum::<f64>();
        (tokens as f64 * kept / whole).round() as usize
    }
}

fn windows(model: &Model) -> Vec<Window> {
    let mut lengths = Vec::from_iter(model.caches.iter().filter_map(|cache| cache.reach));
    lengths.sort_unstable();
    lengths.dedup();
    let window = |tokens: usize| {
        let caches = model.caches.iter().filter(|cache| cache.forgets && cache.reach == Some(tokens));
        let token_bytes: f64 = caches.map(|cache| cache.token_bytes(model.precision.kv)).sum();
        Window { tokens, token_bytes: token_bytes as usize, ..Window::default() }
    };
    lengths.into_iter().map(window).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::model;

    #[test]
    fn a_pool_that_is_told_in_the_longest_requests_is_smaller_if_they_forget() {
        let pool = |name: &str| Sizes::of(&model(name)).pool_tokens(62 * 131_072, 131_072);
        assert_eq!(pool("llama-3-70b"), 62 * 131_072);
        assert_eq!(pool("gemma-3-27b"), 10 * 131_072 + 52 * 1024);
        assert_eq!(pool("mamba-codestral-7b"), 62);
    }
}
