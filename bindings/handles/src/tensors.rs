//! Reads a cache's layout from the shape and the strides of its tensors.

use kvfabric::{
    DType, Device, Layout,
    pool::{Parts, Placement},
};

use crate::{Kind, Result};

/// One tensor, as DLPack describes it.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its first element.
    pub address: usize,
    /// Where that address is valid.
    pub device: Device,
    /// The size of each axis.
    pub shape: Vec<i64>,
    /// In elements. None for a contiguous tensor.
    pub strides: Option<Vec<i64>>,
}

/// A size, and a stride in bytes.
pub(crate) type Axis = (usize, usize);

pub(crate) struct Cache {
    pub(crate) layout: Layout,
    pub(crate) pages: usize,
    pub(crate) placement: Placement,
    pub(crate) device: Device,
}

const AXES: &str = "L (layers), B (pages), N (a page's tokens), H (heads), 2 (K and V), and last D (a head's elements) \
                    or C (its K and then its V)";

fn refuse<T>(cause: String) -> Result<T> {
    Err(Kind::Tensor.because(cause))
}

/// `names` has a letter for each axis. With `paired`, the tensors are K and V in turn.
pub(crate) fn read(tensors: &[Tensor], names: &str, paired: bool, dtype: DType) -> Result<Cache> {
    check_names(names, paired)?;
    let Some(first) = tensors.first() else { return refuse("there is no tensor; give one for each layer".into()) };
    let axes = first.axes("tensor 0", names, dtype.bytes())?;
    for (index, tensor) in tensors.iter().enumerate() {
        if tensor.device != first.device {
            return refuse(format!("tensor {index} is on {:?}, but the first is on {:?}", tensor.device, first.device));
        } else if tensor.axes(&format!("tensor {index}"), names, dtype.bytes())? != axes {
            return refuse(format!("tensor {index} differs from the first in shape or strides; all must be alike"));
        }
    }
    let [layer, page, token, head, part] =
        ['L', 'B', 'N', 'H', '2'].map(|name| names.find(name).map_or((1, 0), |at| axes[at]));
    let (halves, (elements, step)) = (names.ends_with('C'), axes[axes.len() - 1]);
    if elements > 1 && step != dtype.bytes() {
        return refuse(format!("the last axis has a stride of {step} bytes, but a head's elements must be contiguous"));
    } else if names.contains('2') && part.0 != 2 {
        return refuse(format!("the axis of K and V has size {}, but must have 2", part.0));
    } else if halves && elements % 2 == 1 {
        return refuse(format!("axis C has {elements} elements, which cannot be K and V of one size"));
    } else if paired && tensors.len() % 2 == 1 {
        return refuse(format!("there are {} tensors, which cannot be K and V in turn", tensors.len()));
    }

    let (head_dim, layers) = (elements >> usize::from(halves), tensors.chunks(1 + usize::from(paired)));
    let parts = if paired || halves || names.contains('2') { Parts::Apart } else { Parts::Latent };
    let layout = Layout::new(layers.len().saturating_mul(layer.0), head.0, head_dim, dtype);
    let layout = layout.with_block_tokens(token.0).with_parts(parts);
    layout.validate().map_err(|error| Kind::Tensor.because(error))?;
    let to_v = if halves { layout.head_bytes() } else { part.1 };
    let starts = layers.flat_map(|pair| {
        let [k, v] = [pair[0].address, pair[pair.len() - 1].address.saturating_add(to_v)];
        (0..layer.0).map(move |index| [k, v].map(|start| start.saturating_add(index.saturating_mul(layer.1))))
    });
    let placement = Placement::new(starts.collect(), [page.1, token.1, head.1]);
    Ok(Cache { layout, pages: page.0, placement, device: first.device })
}

fn check_names(names: &str, paired: bool) -> Result<()> {
    let count = |letters: &str| names.chars().filter(|name| letters.contains(*name)).count();
    let sound = count("LBNH2DC") == names.len()
        && ["L", "B", "N", "H", "DC"].iter().all(|letters| count(letters) <= 1)
        && names.contains('B')
        && names.ends_with(['D', 'C']);
    if !sound {
        return refuse(format!("the axes are {names:?}; name each once, B among them, from {AXES}"));
    } else if count("2C") + usize::from(paired) > 1 {
        return refuse(format!("the axes {names:?} tell K from V twice; use only one of 2, C and pairs of tensors"));
    }
    Ok(())
}

impl Tensor {
    /// `title` is what a message calls it.
    pub(crate) fn axes(&self, title: &str, names: &str, element_bytes: usize) -> Result<Vec<Axis>> {
        let shape = &self.shape;
        if shape.len() != names.len() || self.strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
            return refuse(format!("{title} has the shape {shape:?}, but the axes are {names:?}"));
        } else if self.address == 0 || shape.iter().any(|&size| size < 1) {
            return refuse(format!("{title} has no memory: it is empty, or has been freed"));
        }
        let packed = |axis: usize| shape[axis + 1..].iter().fold(1, |stride: i64, &size| stride.saturating_mul(size));
        let axis = |axis: usize| match self.strides.as_ref().map_or_else(|| packed(axis), |strides| strides[axis]) {
            // Libraries give an axis of one element any stride.
            _ if shape[axis] == 1 => Ok((1, 0)),
            stride @ 1.. => Ok((shape[axis] as usize, (stride as usize).saturating_mul(element_bytes))),
            stride => refuse(format!("axis {axis} of {title} has the stride {stride}, which must be positive")),
        };
        (0..shape.len()).map(axis).collect()
    }
}
