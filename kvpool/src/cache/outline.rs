//! All that a peer needs to know of a cache: its shapes, without its addresses.

use std::{collections::HashSet, ops::Range};

use serde::{Deserialize, Serialize};

use super::group::{Group, Plane, View};
use crate::{Error, Format, Stripe, error::within};

const MAX_LAYERS: usize = 4096;
const MAX_PLANES: usize = 8192;
const MAX_NAME_BYTES: usize = 128;
/// It keeps an outline within one message of a session.
const MAX_TEXT_BYTES: usize = 560 << 10;

/// A cache's groups, layers and planes, each numbered in the order in which they were given. It crosses the wire, so
/// its fields stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the types say it all")]
pub struct Outline {
    pub groups: Vec<GroupOutline>,
    pub layers: Vec<LayerOutline>,
    pub planes: Vec<PlaneOutline>,
}

/// See [`Group`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "`Group` documents them")]
pub struct GroupOutline {
    pub name: String,
    pub block_tokens: Option<usize>,
    pub stripe: Stripe,
}

/// A layer, with the numbers of its group and its planes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct LayerOutline {
    pub name: String,
    pub group: usize,
    pub planes: Range<usize>,
}

/// See [`Plane`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "`Plane` documents them")]
pub struct PlaneOutline {
    pub name: String,
    pub format: Format,
    /// By the model's numbers.
    pub heads: Range<usize>,
    pub head_bytes: usize,
    pub replicas: usize,
    pub unit: Unit,
    /// The rows of one unit.
    pub rows: usize,
    pub row_stride: usize,
    pub head_stride: usize,
    /// Each head's bytes lie right after those of the plane before, as where K and V are interleaved.
    pub joins_previous: bool,
}

/// The least of a plane that can be final.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    /// A row or an opaque page, which stands for this many tokens.
    Tokens(usize),
    /// All that a request has.
    Slot,
}

impl Outline {
    /// `views` has one for each plane.
    pub(super) fn new(groups: &[Group], views: &[View]) -> Result<Self, Error> {
        let mut outline = Self::default();
        for (index, group) in groups.iter().enumerate() {
            let Group { name, block_tokens, stripe, .. } = group;
            outline.groups.push(GroupOutline { name: name.clone(), block_tokens: *block_tokens, stripe: *stripe });
            for (name, planes) in &group.layers {
                let first = outline.planes.len();
                for plane in planes {
                    let number = outline.planes.len();
                    let mut shown = PlaneOutline::new(plane, group.block_tokens, views[number])
                        .map_err(|error| error.in_plane(name, &plane.name))?;
                    if number > first {
                        let previous = views[number - 1];
                        let address = previous.address.saturating_add(outline.planes[number - 1].head_bytes);
                        shown.joins_previous = views[number] == View { address, ..previous };
                    }
                    outline.planes.push(shown);
                }
                let planes = first..outline.planes.len();
                outline.layers.push(LayerOutline { name: name.clone(), group: index, planes });
            }
        }
        outline.validate()?;
        Ok(outline)
    }

    /// Checks the limits and every number that points elsewhere, so that a peer's outline is as safe as our own.
    pub fn validate(&self) -> Result<(), Error> {
        within("the group count", self.groups.len(), 1, MAX_LAYERS)?;
        within("the layer count", self.layers.len(), 1, MAX_LAYERS)?;
        within("the plane count", self.planes.len(), 1, MAX_PLANES)?;
        let mut text = check_names("group", self.groups.iter().map(|group| &group.name))?;
        text += check_names("layer", self.layers.iter().map(|layer| &layer.name))?;
        for group in &self.groups {
            within("the block size", group.block_tokens.unwrap_or(1), 1, 1 << 16)?;
            group.stripe.validate()?;
        }
        let mut next_plane = 0;
        for layer in &self.layers {
            let planes = self.planes.get(layer.planes.clone()).filter(|_| layer.planes.start == next_plane);
            let (Some(group), Some(planes @ [_, ..])) = (self.groups.get(layer.group), planes) else {
                return Err(Error::Description(format!("layer {:?} has no plane; give it one or more", layer.name)));
            };
            next_plane = layer.planes.end;
            text += check_names("plane of one layer", planes.iter().map(|plane| &plane.name))?;
            for plane in planes {
                plane.validate(group).map_err(|error| error.in_plane(&layer.name, &plane.name))?;
                text += plane.format.as_str().len();
            }
        }
        within("the length of all names together", text, 1, MAX_TEXT_BYTES)
    }

    /// The planes of a layer.
    pub fn planes_of(&self, layer: usize) -> &[PlaneOutline] {
        &self.planes[self.layers[layer].planes.clone()]
    }

    /// The layer that has a plane.
    pub fn layer_of(&self, plane: usize) -> &LayerOutline {
        &self.layers[self.layers.partition_point(|layer| layer.planes.end <= plane)]
    }

    /// The bytes that the cache keeps for the given positions of each group.
    pub fn bytes(&self, tokens_of: impl Fn(usize) -> Range<usize>) -> usize {
        let mut bytes: usize = 0;
        for layer in &self.layers {
            let tokens = tokens_of(layer.group);
            for plane in &self.planes[layer.planes.clone()] {
                let units = plane.unit.covering(self.groups[layer.group].stripe, &tokens);
                bytes = bytes.saturating_add(units.len().saturating_mul(plane.unit_bytes()));
            }
        }
        bytes
    }
}

/// Returns their total length.
fn check_names<'a>(what: &str, names: impl Iterator<Item = &'a String>) -> Result<usize, Error> {
    let mut seen = HashSet::new();
    for name in names {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(Error::Description(format!("the name of a {what} must have 1 to {MAX_NAME_BYTES} bytes")));
        } else if !seen.insert(name) {
            return Err(Error::Description(format!("{name:?} names more than one {what}; give each its own name")));
        }
    }
    Ok(seen.iter().map(|name| name.len()).sum())
}

/// A page by its place in the table, and a row of it.
pub(super) struct Place {
    pub(super) page: usize,
    pub(super) row: usize,
}

impl GroupOutline {
    pub(super) fn pages_for(&self, tokens: usize) -> usize {
        self.block_tokens.map_or(tokens.min(1), |size| self.stripe.count(tokens).div_ceil(size))
    }

    /// Where the unit starts that holds this rank's token number `index`.
    #[inline]
    pub(super) fn place(&self, unit: Unit, index: usize) -> Place {
        match (unit, self.block_tokens) {
            (Unit::Tokens(size), Some(block)) => Place { page: index / block, row: index % block / size },
            _ => Place { page: 0, row: 0 },
        }
    }
}

impl PlaneOutline {
    fn new(plane: &Plane, block_tokens: Option<usize>, view: View) -> Result<Self, Error> {
        let page_rows = plane.rows_in(block_tokens);
        within("the row count", page_rows, 1, 1 << 24)?;
        let unit = match block_tokens {
            None => Unit::Slot,
            Some(tokens) if plane.opaque => Unit::Tokens(tokens),
            Some(tokens) if tokens.is_multiple_of(page_rows) => Unit::Tokens(tokens / page_rows),
            Some(tokens) => {
                let cure = "give each row a whole number of tokens, or call the plane opaque";
                return Err(Error::Description(format!("a page has {page_rows} rows for {tokens} tokens; {cure}")));
            }
        };
        Ok(Self {
            name: plane.name.clone(),
            format: plane.format,
            heads: plane.first_head..plane.first_head.saturating_add(plane.heads),
            head_bytes: plane.head_bytes,
            replicas: plane.replicas,
            unit,
            rows: if plane.opaque || unit == Unit::Slot { page_rows } else { 1 },
            row_stride: view.row,
            head_stride: view.head,
            joins_previous: false,
        })
    }

    fn validate(&self, group: &GroupOutline) -> Result<(), Error> {
        within("the first head", self.heads.start, 0, 1 << 32)?;
        within("the head count", self.heads.len(), 1, 1 << 24)?;
        within("the replica count", self.replicas, 1, 1 << 16)?;
        within("the row count", self.rows, 1, 1 << 24)?;
        within("the size in bytes of a head", self.head_bytes, 1, (1 << 44) / (self.rows * self.heads.len()))?;
        let stripe = group.stripe;
        match (self.unit, group.block_tokens) {
            (Unit::Slot, None) if stripe.ranks == 1 => Ok(()),
            (Unit::Slot, None) => Err(Error::Description("a slot has no positions; give its group no stripe".into())),
            (Unit::Tokens(tokens), Some(block_tokens)) if block_tokens.is_multiple_of(tokens) => {
                self.check_stripe(stripe)
            }
            _ => Err(Error::Description("its rows do not fit its group's pages".into())),
        }
    }

    /// Fails if the stripe's turns would cut a row or an opaque page in two.
    pub(super) fn check_stripe(&self, stripe: Stripe) -> Result<(), Error> {
        match self.unit {
            Unit::Tokens(tokens) if stripe.ranks > 1 && !stripe.tokens.is_multiple_of(tokens) => {
                Err(Error::Description(format!(
                    "ranks take turns after {} tokens, but {tokens} tokens move together; use a multiple of that",
                    stripe.tokens
                )))
            }
            _ => Ok(()),
        }
    }

    /// The size of one unit, over all the heads held here.
    pub fn unit_bytes(&self) -> usize {
        self.rows * self.heads.len() * self.head_bytes
    }
}

impl Unit {
    /// The units in which a rank with this stripe keeps these positions.
    pub(super) fn covering(self, stripe: Stripe, tokens: &Range<usize>) -> Range<usize> {
        let held = stripe.count(tokens.start)..stripe.count(tokens.end);
        match self {
            _ if held.is_empty() => 0..0,
            Self::Tokens(size) => held.start / size..held.end.div_ceil(size),
            Self::Slot => 0..1,
        }
    }
}
