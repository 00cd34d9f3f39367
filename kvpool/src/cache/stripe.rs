//! The positions that one rank holds under context parallelism.

use serde::{Deserialize, Serialize};

use crate::{Error, error::within};

/// Ranks take turns to hold `tokens` positions each. A rank's pages hold its own positions back to back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stripe {
    /// The positions of one turn.
    pub tokens: usize,
    /// How many ranks take turns.
    pub ranks: usize,
    /// Which of them this is.
    pub rank: usize,
}

impl Stripe {
    /// One rank holds every position.
    pub(crate) const WHOLE: Self = Self { tokens: 1, ranks: 1, rank: 0 };

    /// The share of `rank` among `ranks`.
    pub const fn new(tokens: usize, ranks: usize, rank: usize) -> Self {
        if ranks == 1 && rank == 0 { Self::WHOLE } else { Self { tokens, ranks, rank } }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        within("the tokens of a stripe", self.tokens, 1, if self.ranks == 1 { 1 } else { 1 << 16 })?;
        within("the ranks of a stripe", self.ranks, 1, 1024)?;
        within("the rank of a stripe", self.rank, 0, self.ranks - 1)
    }

    /// How many of the positions before `end` this rank holds.
    #[inline]
    pub(crate) fn count(&self, end: usize) -> usize {
        if self.ranks == 1 {
            return end;
        }
        let round = self.tokens * self.ranks;
        let in_last_round = (end % round).saturating_sub(self.rank * self.tokens).min(self.tokens);
        end / round * self.tokens + in_last_round
    }

    /// The position in the sequence of this rank's token number `index`.
    #[inline]
    pub(crate) fn position(&self, index: usize) -> usize {
        if self.ranks == 1 {
            return index;
        }
        (index / self.tokens * self.ranks + self.rank) * self.tokens + index % self.tokens
    }

    /// Whether both may hold some position.
    #[doc(hidden)]
    pub fn meets(self, other: Self) -> bool {
        !matches!(self.shared(other), Ok(None))
    }

    /// The positions that both hold, or none if there are none.
    pub(crate) fn shared(self, other: Self) -> Result<Option<Self>, Error> {
        let [coarse, fine] = if self.ranks <= other.ranks { [self, other] } else { [other, self] };
        if coarse.ranks > 1 && (coarse.tokens != fine.tokens || !fine.ranks.is_multiple_of(coarse.ranks)) {
            let show = |stripe: Self| format!("{} ranks with {} tokens a turn", stripe.ranks, stripe.tokens);
            return Err(Error::Mismatch { field: "stripe", ours: show(self), theirs: show(other) });
        }
        Ok((fine.rank % coarse.ranks == coarse.rank).then_some(fine))
    }
}
