//! One request of a workload.

use fastrand::Rng;
use kvfabric_scheduler::Seconds;

pub(super) const MAX_TOKENS: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub at: Seconds,
    pub(crate) prompt: usize,
    pub(crate) output: usize,
    /// How the prompt starts. The rest of it is its own.
    pub(crate) shared: Vec<Passage>,
}

/// The first `tokens` tokens of an endless text that `name` stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Passage {
    pub(crate) name: u64,
    pub(crate) tokens: usize,
}

impl Item {
    /// Passages end where their scaled ends fall, so prompts that shared a prefix still do.
    pub(super) fn scale(&mut self, by: f64) {
        let scaled = |tokens: usize| ((tokens as f64 * by).round() as usize).min(MAX_TOKENS);
        self.prompt = scaled(self.prompt).max(1);
        self.output = scaled(self.output).max(1);
        let mut end = 0;
        for passage in &mut self.shared {
            end += passage.tokens;
            passage.tokens = scaled(end) - scaled(end - passage.tokens);
        }
    }

    /// The prompt, as numbers of any size. `salt` changes all of it, and `own` the part that is not shared.
    pub(crate) fn contents(&self, salt: u64, own: u64) -> impl Iterator<Item = u32> {
        let passages = self.shared.iter().copied().chain([Passage { name: own, tokens: self.prompt }]);
        let text = move |Passage { name, tokens }| {
            let mut random = Rng::with_seed(Rng::with_seed(name).u64(..) ^ salt);
            std::iter::repeat_with(move || random.u32(..)).take(tokens)
        };
        passages.flat_map(text).take(self.prompt)
    }

    /// A number for each whole page of the shared part. Prompts have the same as far as they have the same text.
    pub(crate) fn shared_pages(&self, page_tokens: usize) -> Vec<u32> {
        let mut pages = Vec::new();
        let mut end = 0;
        let mut prefix_hash = 0u64;
        for passage in &self.shared {
            prefix_hash = Rng::with_seed(prefix_hash ^ passage.name ^ (end as u64).rotate_left(40)).u64(..);
            end += passage.tokens;
            pages.resize(end.min(self.prompt) / page_tokens, prefix_hash as u32);
        }
        pages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_keep_their_shared_prefix_at_any_scale() {
        let item = |names: [u64; 2]| {
            let mut item = Item {
                at: 0.0,
                prompt: 1100,
                output: 9,
                shared: names.map(|name| Passage { name, tokens: 512 }).into(),
            };
            item.scale(0.1);
            item
        };
        let (a, b) = (item([1, 2]), item([1, 3]));
        let alike =
            |salt, other: &Item| a.contents(0, 7).zip(other.contents(salt, 8)).take_while(|(a, b)| a == b).count();
        assert_eq!(
            (a.contents(0, 7).count(), a.output, alike(0, &a), alike(0, &b), alike(1, &a)),
            (110, 1, 102, 51, 0)
        );
        let (a, b) = (a.shared_pages(16), b.shared_pages(16));
        assert_eq!((a.len(), a.iter().zip(&b).take_while(|(a, b)| a == b).count()), (6, 3));
    }
}
