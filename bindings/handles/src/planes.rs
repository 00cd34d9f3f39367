//! Reads a cache's groups from the shape and the strides of each plane's tensor.

use std::collections::HashMap;

use kvfabric::{
    Group, Plane,
    pool::{Format, Stripe},
};

use crate::{Failure, Kind, Result, Tensor, element_bytes, tensors::Axis};

const AXES: &str = "B (pages) or S (slots), N (a page's rows), H (heads), and last any number of D (a head's elements)";

/// See [`Group`].
pub struct GroupTensors {
    /// Its name.
    pub name: String,
    /// None to take the rows of its first plane.
    pub block_tokens: Option<usize>,
    /// None if this rank holds every position.
    pub stripe: Option<Stripe>,
    /// Its layers are in the order in which they first come up here.
    pub planes: Vec<PlaneTensor>,
}

/// See [`Plane`].
#[allow(missing_docs, reason = "the bindings document them")]
pub struct PlaneTensor {
    pub layer: String,
    pub name: String,
    pub tensor: Tensor,
    pub axes: String,
    pub format: Format,
    pub element_bytes: usize,
    pub first_head: usize,
    pub replicas: usize,
    pub opaque: bool,
}

/// A plane's tensor, by what each axis means.
#[derive(Clone, Copy)]
struct Shape {
    is_slots: bool,
    pages: Axis,
    rows: Axis,
    heads: Axis,
    head_bytes: usize,
}

impl GroupTensors {
    pub(crate) fn read(&self) -> Result<Group> {
        let refuse = |cause: &str| Kind::Tensor.because(format!("group {:?} {cause}", self.name));
        let first = self.planes.first().ok_or_else(|| refuse("has no layer; give it one or more"))?;
        let leader = first.shape()?;
        let mut group = match self.block_tokens {
            None if leader.is_slots => Group::slots(&self.name, leader.pages.0),
            Some(_) if leader.is_slots => return Err(refuse("has slots, which hold no tokens; give no block size")),
            None if !first.axes.contains('N') => return Err(refuse("needs a block size, as its first plane has no N")),
            tokens => Group::paged(&self.name, leader.pages.0, tokens.unwrap_or(leader.rows.0)),
        };
        let mut layers: Vec<(&str, Vec<Plane>)> = Vec::new();
        let mut places = HashMap::new();
        for plane in &self.planes {
            let shape = plane.shape()?;
            if shape.is_slots != leader.is_slots || shape.pages.0 != leader.pages.0 {
                return Err(plane.refuse("differs from the first of its group in its pages; they share one page table"));
            }
            let place = *places.entry(&plane.layer).or_insert(layers.len());
            if place == layers.len() {
                layers.push((&plane.layer, Vec::new()));
            }
            layers[place].1.push(plane.read(shape));
        }
        for (name, planes) in layers {
            group = group.with_layer(name, planes);
        }
        Ok(self.stripe.into_iter().fold(group, Group::with_stripe))
    }
}

impl PlaneTensor {
    /// What a message calls it.
    pub fn title(layer: &str, name: &str) -> String {
        format!("plane {name:?} of layer {layer:?}")
    }

    fn refuse(&self, cause: &str) -> Failure {
        Kind::Tensor.because(format!("{} {cause}", Self::title(&self.layer, &self.name)))
    }

    fn read(&self, shape: Shape) -> Plane {
        let plane = Plane::new(&self.name, self.format, shape.heads.0, shape.head_bytes)
            .with_first_head(self.first_head)
            .with_replicas(self.replicas)
            .with_rows(shape.rows.0)
            .at(self.tensor.address, [shape.pages.1, shape.rows.1, shape.heads.1]);
        if self.opaque { plane.opaque() } else { plane }
    }

    fn shape(&self) -> Result<Shape> {
        let leading = self.axes.trim_end_matches('D');
        let count = |letters: &str| leading.chars().filter(|name| letters.contains(*name)).count();
        if count("BSNH") != leading.len() || count("BS") != 1 || count("N") > 1 || count("H") > 1 {
            return Err(self.refuse(&format!("has the axes {:?}; name them from {AXES}", self.axes)));
        }
        if self.element_bytes == 0 || element_bytes(&self.format).is_some_and(|bytes| bytes != self.element_bytes) {
            return Err(
                self.refuse(&format!("has elements of {} bytes, which are no {}", self.element_bytes, self.format))
            );
        }
        let axes = self.tensor.axes(&Self::title(&self.layer, &self.name), &self.axes, self.element_bytes)?;
        let mut head_bytes = self.element_bytes;
        for &(size, stride) in axes[leading.len()..].iter().rev() {
            if size > 1 && stride != head_bytes {
                return Err(self.refuse("has gaps along its axes D, but a head's elements must be contiguous"));
            }
            head_bytes = head_bytes.saturating_mul(size);
        }
        let axis = |letters: &[char]| leading.find(letters).map_or((1, 0), |at| axes[at]);
        let is_slots = leading.contains('S');
        Ok(Shape { is_slots, pages: axis(&['B', 'S']), rows: axis(&['N']), heads: axis(&['H']), head_bytes })
    }
}
