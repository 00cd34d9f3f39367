//! The names of blocks. They are stored, so the way that they are derived must never change.

use serde::{Deserialize, Serialize};

/// Names one block of one model, within one [`Scope`]. A [`Client`](crate::Client) makes it.
///
/// The model is in the key itself, so never give it to the client of another model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(#[serde(with = "postcard::fixint::le")] pub(crate) u128);

/// Who may share blocks. Equal names in different scopes have nothing to do with each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scope {
    adapter: Vec<u8>,
    salt: Vec<u8>,
}

impl Scope {
    /// Names the adapter, such as a LoRA, that the blocks are computed with.
    #[must_use]
    pub fn with_adapter(self, adapter: impl Into<Vec<u8>>) -> Self {
        Self { adapter: adapter.into(), ..self }
    }

    /// Sets a secret of one tenant's.
    #[must_use]
    pub fn with_salt(self, salt: impl Into<Vec<u8>>) -> Self {
        Self { salt: salt.into(), ..self }
    }

    /// What all of the scope's keys are derived from.
    pub(crate) fn root(&self, model: &str, block_tokens: usize) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new_derive_key("kvfabric store key 1");
        for field in [model.as_bytes(), &(block_tokens as u64).to_le_bytes(), &self.adapter, &self.salt] {
            hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
        }
        hasher.finalize().into()
    }
}

impl Key {
    pub(crate) fn of_name(root: &[u8; 32], name: &[u8]) -> Self {
        Self(shorten(blake3::keyed_hash(root, name)))
    }

    /// Each stands for its block and all before it.
    pub(crate) fn of_tokens(root: &[u8; 32], tokens: &[u32], block_tokens: usize) -> Vec<Self> {
        let mut parent = blake3::derive_key("kvfabric store tokens 1", root);
        let mut bytes = Vec::new();
        let next = |block: &[u32]| {
            bytes.clear();
            bytes.extend(block.iter().flat_map(|token| token.to_le_bytes()));
            let hash = blake3::keyed_hash(&parent, &bytes);
            parent = hash.into();
            Self(shorten(hash))
        };
        tokens.chunks_exact(block_tokens).map(next).collect()
    }

    /// Of one of the pages that a group has for this block.
    pub(crate) fn page(self, number: usize) -> Self {
        Self(self.0.wrapping_add(number as u128))
    }
}

pub(crate) fn shorten(hash: blake3::Hash) -> u128 {
    u128::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_scopes_share_a_key() {
        let scope = Scope::default;
        let roots = [
            scope().root("m", 16),
            scope().root("n", 16),
            scope().root("m", 32),
            scope().with_adapter("a").root("m", 16),
            scope().with_salt("a").root("m", 16),
            scope().with_adapter("a").with_salt("b").root("m", 16),
            scope().with_adapter("ab").root("m", 16),
        ];
        let keys = roots.iter().flat_map(|root| [Key::of_name(root, &[7, 0, 0, 0]), Key::of_tokens(root, &[7], 1)[0]]);
        assert_eq!(HashSet::<Key>::from_iter(keys).len(), 2 * roots.len());
    }
}
