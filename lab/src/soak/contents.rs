//! State whose every byte follows from its request and its place, so that no other request's can pass for it.

use clap::ValueEnum;
use kvfabric::{Cache, DType, Device, Group, Layout, Plane, Pool, State, pool::Unit};
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};

/// 2 KiB a token.
const LAYOUT: Layout = Layout::new(4, 2, 64, DType::Bf16);
pub(super) const BLOCK_TOKENS: usize = LAYOUT.block_tokens;
const SLOTS: usize = 128;

#[derive(Clone, Copy, ValueEnum, Serialize, Deserialize)]
pub enum Model {
    /// K and V in every layer
    Attention,
    /// K and V of different sizes, opaque pages, and recurrent states
    Hybrid,
}

impl Model {
    pub(super) fn cache(self, pages: usize, device: Device) -> Result<Cache> {
        let Self::Hybrid = self else { return Ok(Pool::on_device(LAYOUT, pages, device)?.into()) };
        let plane = |name: &str, head_bytes| Plane::new(name, DType::Bf16, 2, head_bytes);
        let paged = Group::paged("paged", pages, BLOCK_TOKENS)
            .with_layer("0", [plane("k", 192), plane("v", 128)])
            .with_layer("2", [plane("k", 128), plane("v", 128), plane("packed", 32).opaque()]);
        let recurrent = [plane("conv", 256).with_rows(3), Plane::new("ssm", DType::F32, 4, 2048)];
        let slots = Group::slots("slots", SLOTS).with_layer("1", recurrent.clone()).with_layer("3", recurrent);
        Ok(Cache::on_device(vec![paged, slots], device)?)
    }
}

/// Calls `visit` with the plane, a token, and the right bytes, for each row, opaque page or slot of one layer.
fn each_unit(
    cache: &Cache,
    id: u64,
    layer: usize,
    tokens: usize,
    mut visit: impl FnMut(&str, usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(id.wrapping_mul(cache.layers().len() as u64) + layer as u64);
    for plane in cache.outline().planes_of(layer) {
        let mut bytes = vec![0; plane.rows * plane.heads.len() * plane.head_bytes];
        let step = if let Unit::Tokens(size) = plane.unit { size } else { usize::MAX };
        for token in (0..tokens).step_by(step) {
            // With few exponents, as real KV has, so that coding has work to do.
            bytes.as_chunks_mut().0.fill_with(|| (random.u64(..) & 0x83FF_83FF_83FF_83FF).to_le_bytes());
            visit(&plane.name, token, &bytes)?;
        }
    }
    Ok(())
}

pub(super) fn write(state: &mut State, id: u64, layer: usize) -> Result<()> {
    let cache = state.cache().clone();
    let tokens = state.tables()[0].tokens;
    each_unit(&cache, id, layer, tokens, |plane, token, bytes| Ok(state.write(layer, plane, token, bytes)?))
}

pub(super) fn check(state: &State, id: u64) -> Result<()> {
    let mut held = Vec::new();
    for layer in 0..state.cache().layers().len() {
        each_unit(state.cache(), id, layer, state.tables()[0].tokens, |plane, token, bytes| {
            held.resize(bytes.len(), 0);
            state.read(layer, plane, token, &mut held)?;
            if held != bytes {
                return Err(Failure::runtime(format!("hand-off {id} has wrong bytes in layer {layer}, token {token}")));
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_requests_layer_or_one_wrong_token_is_caught() {
        for model in [Model::Attention, Model::Hybrid] {
            let mut state = model.cache(2, Device::Host).unwrap().try_reserve(20).unwrap();
            (0..4).for_each(|layer| write(&mut state, 7, layer).unwrap());
            assert!(check(&state, 7).is_ok());
            write(&mut state, 8, 3).unwrap();
            assert!(check(&state, 7).unwrap_err().message.ends_with("layer 3, token 0"));
            state.write(1, "v", 19, &[0; 256]).unwrap();
            assert_eq!(check(&state, 7).unwrap_err().message, "hand-off 7 has wrong bytes in layer 1, token 19");
        }
    }
}
