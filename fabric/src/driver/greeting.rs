//! What two fabrics tell each other first.

use std::{net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Cache, Coding, DType, Device, Error, Layout, Options,
    pool::{Format, Order, Outline, Parts},
    protocol::{Shape, tidy},
    transport::{Reach, Transport},
};

/// Major and minor. Two sides speak the lower minor version, so a new kind of message needs a new one.
pub(super) const VERSION: [u32; 2] = [1, 1];
const MAX_RAILS: usize = 16;

/// A value's place in its list is its code on the wire, so the lists only ever grow at the end.
const DTYPES: [DType; 4] = [DType::Bf16, DType::F16, DType::F32, DType::Fp8];
const PARTS: [Parts; 4] = [Parts::Apart, Parts::Together, Parts::Latent, Parts::Interleaved];
const ORDERS: [Order; 2] = [Order::TokenMajor, Order::HeadMajor];
/// In place of a layout, for a cache that is no pool. Version 1.0 refuses it as a kind that it lacks.
const NO_LAYOUT: [usize; 8] = [usize::MAX; 8];

/// One life of one fabric, chosen at random.
pub(super) type NodeId = u128;

/// Fields may only ever be appended.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(super) node: NodeId,
    /// Where it listens, as far as it knows.
    pub(super) address: Option<SocketAddr>,
    pub(super) model: String,
    /// Layers, heads, first head, head size, tokens per page, and the codes of dtype, parts and order.
    layout: [usize; 8],
    /// The lanes that it may use, best first, each with its rails or the reason why it is ruled out for this session.
    lanes: Vec<(String, Result<usize, String>)>,
    first_layer: usize,
    /// Whether it rounds KV to fp8 on the wire, and takes such KV.
    fp8: bool,
}

/// What follows the [`Hello`] since version 1.1. Fields may only ever be appended.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Details {
    /// Of the layout.
    format: Option<Format>,
    pub(super) outline: Outline,
    /// Whether its user gave the address in its hello, which is then right wherever its packets come from.
    pub(super) advertises: bool,
}

impl Details {
    pub(crate) fn new(cache: &Cache, options: &Options) -> Self {
        Self {
            format: cache.pool().and_then(|pool| pool.layout().format),
            outline: Outline::clone(cache.outline()),
            advertises: options.advertised.is_some(),
        }
    }

    /// A store's answer to these: the same planes, packed.
    pub(super) fn mirrored(&self, options: &Options) -> Result<Self, Error> {
        self.outline.validate()?;
        let outline = Outline::clone(&self.outline.packed().outline);
        Ok(Self { format: None, outline, advertises: options.advertised.is_some() })
    }
}

fn code<T: PartialEq>(list: &[T], value: T) -> usize {
    list.iter().position(|known| *known == value).unwrap_or(usize::MAX)
}

fn encode(layout: &Layout) -> [usize; 8] {
    let Layout { layers, heads, first_head, head_dim, block_tokens, dtype, parts, order, .. } = *layout;
    [layers, heads, first_head, head_dim, block_tokens, code(&DTYPES, dtype), code(&PARTS, parts), code(&ORDERS, order)]
}

impl Hello {
    pub(crate) fn new(
        node: NodeId,
        address: Option<SocketAddr>,
        options: &Options,
        layout: Option<&Layout>,
        device: Device,
        remote: bool,
    ) -> Self {
        // A pool on the host does not even list the lanes for devices, unless one was asked for by name.
        let suits = |transport: &dyn Transport| device != Device::Host || transport.reach() != Reach::Device;
        let allowed = options
            .transports()
            .filter(|&known| options.lane.as_ref().map_or(suits(known), |name| name == known.name()));
        let lanes = allowed.map(|transport| {
            let plain = remote && options.require_encryption && !transport.is_confidential();
            let rails = if plain {
                Err("it carries plain bytes, and encryption is required".into())
            } else {
                Ok(transport.rails())
            };
            (transport.name().to_owned(), rails)
        });
        Self {
            node,
            address,
            model: options.model.clone(),
            layout: layout.map_or(NO_LAYOUT, encode),
            lanes: lanes.collect(),
            first_layer: layout.map_or(0, |layout| layout.first_layer),
            fp8: options.coding == Coding::Fp8,
        }
    }

    /// The peer's cache, or what keeps the two sides apart. A peer of version 1.0 gives no details.
    pub(crate) fn agree(&self, theirs: &Self, details: Option<Details>) -> Result<Shape, Error> {
        if self.node == theirs.node {
            return Err(Error::Invalid("that address is this fabric's own; connect to another fabric".into()));
        }
        if self.model != theirs.model {
            return Err(Error::ModelMismatch { ours: self.model.clone(), theirs: tidy(&theirs.model) });
        }
        if self.fp8 != theirs.fp8 {
            let who = if self.fp8 { "this side" } else { "the peer" };
            return Err(Error::Invalid(format!(
                "only {who} has the coding fp8, which is lossy; give it to both or neither"
            )));
        }
        match details {
            Some(Details { format, outline, .. }) => {
                outline.validate()?;
                let mut layout = (theirs.layout != NO_LAYOUT).then(|| theirs.decode()).transpose()?;
                layout.iter_mut().for_each(|layout| layout.format = format);
                Ok(Shape { outline: Arc::new(outline), layout })
            }
            None if self.layout != NO_LAYOUT => Ok(Shape { outline: Arc::default(), layout: Some(theirs.decode()?) }),
            None => Err(Error::Invalid(
                "the peer speaks protocol 1.0, which moves only K and V of one shape; upgrade the peer".into(),
            )),
        }
    }

    fn decode(&self) -> Result<Layout, Error> {
        let [layers, heads, first_head, head_dim, block_tokens, dtype, parts, order] = self.layout;
        let (Some(&dtype), Some(&parts), Some(&order)) = (DTYPES.get(dtype), PARTS.get(parts), ORDERS.get(order))
        else {
            return Err(Error::Invalid(
                "the peer's layout is of a kind that this version lacks; upgrade this side".into(),
            ));
        };
        let theirs =
            Layout::new(layers, heads, head_dim, dtype).with_first_head(first_head).with_first_layer(self.first_layer);
        let theirs = theirs.with_block_tokens(block_tokens).with_parts(parts).with_order(order);
        theirs.validate()?;
        Ok(theirs)
    }

    pub(super) fn lane_names(&self) -> impl Iterator<Item = &str> {
        self.lanes.iter().map(|(name, _)| name.as_str())
    }

    /// The rails that this side, here called `who`, has for the lane `name`, or why it will not use that lane.
    pub(crate) fn rails(&self, name: &str, who: &str) -> Result<usize, String> {
        match self.lanes.iter().find(|(known, _)| known == name) {
            Some((_, Ok(rails))) => Ok((*rails).clamp(1, MAX_RAILS)),
            Some((_, Err(objection))) => Err(tidy(objection)),
            None => Err(format!("{who} allows only {}", tidy(&self.lane_names().collect::<Vec<_>>().join(", ")))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_hello_keeps_its_bytes_and_later_fields_are_ignored() {
        let layout = Layout::new(2, 3, 5, DType::F32).with_first_head(4).with_order(Order::HeadMajor);
        let options = Options::new("m").with_lane("tcp");
        let hello = Hello::new(9, Some(([10, 0, 0, 1], 80).into()), &options, Some(&layout), Device::Host, true);
        let bytes = [9, 1, 0, 10, 0, 0, 1, 80, 1, b'm', 2, 3, 4, 5, 16, 2, 0, 1, 1, 3, b't', b'c', b'p', 0, 1, 0, 0];
        assert_eq!(postcard::to_stdvec(&hello).unwrap(), bytes);
        assert_eq!(postcard::from_bytes::<Hello>(&[&bytes[..], &[1, 2, 3]].concat()).unwrap(), hello);
    }

    #[test]
    fn version_1_1_details_keep_their_bytes() {
        let plane = crate::pool::Plane::new("p", DType::F32, 2, 4).with_first_head(6).with_replicas(3);
        let cache = Cache::new(vec![crate::pool::Group::paged("g", 1, 5).with_layer("l", [plane])]).unwrap();
        let format = [0];
        let groups = [1, 1, b'g', 1, 5, 1, 1, 0];
        let layers = [1, 1, b'l', 0, 0, 1];
        let planes = [1, 1, b'p', 3, b'f', b'3', b'2', 6, 8, 4, 3, 0, 1, 1, 8, 4, 0];
        let bytes = [&format[..], &groups, &layers, &planes, &[0]].concat();
        assert_eq!(postcard::to_stdvec(&Details::new(&cache, &Options::new("m"))).unwrap(), bytes);
    }

    #[test]
    fn required_encryption_rules_out_plain_lanes_to_other_hosts_only() {
        let (options, layout) = (Options::new("m").with_required_encryption(true), Layout::new(1, 1, 1, DType::F32));
        let usable = |remote| {
            let hello = Hello::new(0, None, &options, Some(&layout), Device::Host, remote);
            ["shm", "tcp", "quic"].map(|name| hello.rails(name, "").is_ok())
        };
        assert_eq!((usable(true), usable(false)), ([true, false, true], [true; 3]));
    }
}
