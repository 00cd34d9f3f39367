//! Made-up workloads. Lengths are spread evenly on a logarithmic scale, and fit a context of 8,192 tokens.

use fastrand::Rng;

use super::item::{Item, Passage};

/// A conversation's turns are about this many requests apart.
const CONVERSATIONS: usize = 16;
const TURNS: usize = 5;
const DOCUMENTS: f64 = 200.0;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Named {
    /// Prompts of 32 to 512 tokens, and answers of 32 to 256
    Chat,
    /// Prompts of 2,000 to 7,500, and answers of 32 to 128
    Long,
    /// Eight at once, with prompts of 512 to 2,048, and answers of 32 to 128
    Bursts,
    /// Conversations of five turns, each of which repeats those before
    MultiTurn,
    /// One system prompt, three documents of which some are popular, and a question
    Rag,
}

impl Named {
    pub(super) fn make(self, count: usize, random: &mut Rng) -> Vec<Item> {
        let mut talks = [(0, TURNS, 0); CONVERSATIONS];
        let one = |index: usize| {
            let mut between = |low: f64, high: f64| (low * (high / low).powf(random.f64())) as usize;
            let (shared, own, output) = match self {
                Self::Chat => (Vec::new(), between(32.0, 512.0), between(32.0, 256.0)),
                Self::Long => (Vec::new(), between(2000.0, 7500.0), between(32.0, 128.0)),
                Self::Bursts => (Vec::new(), between(512.0, 2048.0), between(32.0, 128.0)),
                Self::MultiTurn => {
                    let (name, turns, history) = &mut talks[index % CONVERSATIONS];
                    if *turns == TURNS {
                        (*name, *turns, *history) = (index as u64, 0, 0);
                    }
                    let (tokens, output) = (*history + between(32.0, 512.0), between(32.0, 256.0));
                    (*turns, *history) = (*turns + 1, tokens + output);
                    (vec![Passage { name: *name, tokens }], 0, output)
                }
                Self::Rag => {
                    let documents = (0..3).map(|_| Passage { name: between(1.0, DOCUMENTS) as u64, tokens: 768 });
                    let shared = [Passage { name: 0, tokens: 256 }].into_iter().chain(documents).collect();
                    (shared, between(16.0, 128.0), between(32.0, 256.0))
                }
            };
            Item { at: 0.0, prompt: own + shared.iter().map(|passage| passage.tokens).sum::<usize>(), output, shared }
        };
        (0..count).map(one).collect()
    }
}
