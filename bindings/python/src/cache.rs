//! A cache's tensors and page tables, as the package passes them in.

use std::collections::HashMap;

use kvfabric::{
    Table,
    pool::{PageId, Stripe},
};
use kvfabric_handles::{Config, GroupTensors, Kind, Location, PlaneTensor, Result, Tensor, element_bytes, format};
use pyo3::{prelude::*, types::PyCapsule};

use crate::dlpack::{self, Element};

/// See `_tensors.Export`.
#[derive(FromPyObject)]
pub(crate) struct Export<'py> {
    pub(crate) capsule: Bound<'py, PyCapsule>,
    format: Option<String>,
}

/// See `_cache.ExportedPlane`.
#[derive(FromPyObject)]
struct Plane<'py> {
    layer: String,
    name: String,
    tensor: Export<'py>,
    axes: String,
    dtype: Option<String>,
    first_head: usize,
    replicas: usize,
    opaque: bool,
}

/// See `_cache.ExportedGroup`.
#[derive(FromPyObject)]
pub(crate) struct Group<'py> {
    name: String,
    block_tokens: Option<usize>,
    stripe: Option<(usize, usize, usize)>,
    planes: Vec<Plane<'py>>,
}

pub(crate) type Settings = HashMap<String, Vec<u8>>;

pub(crate) fn configured(settings: &Settings) -> Result<Config> {
    let mut config = Config::default();
    settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
    Ok(config)
}

/// A configuration, and the capsules that keep its tensors.
pub(crate) struct Registration {
    pub(crate) config: Config,
    pub(crate) capsules: Vec<Py<PyCapsule>>,
}

impl Registration {
    pub(crate) fn new(tensors: Vec<Export>, groups: Vec<Group>, settings: &Settings) -> Result<Self> {
        let mut registration = Self { config: configured(settings)?, capsules: Vec::new() };
        if groups.is_empty() {
            let dtype = settings.get("dtype").map(|name| String::from_utf8_lossy(name));
            registration.add_pool(tensors, dtype.as_deref())?;
        }
        groups.into_iter().try_for_each(|group| registration.add_group(group))?;
        Ok(registration)
    }

    /// `dtype` is what the caller says that the elements stand for.
    fn add_pool(&mut self, tensors: Vec<Export>, dtype: Option<&str>) -> Result<()> {
        let mut first = None;
        for (index, export) in tensors.into_iter().enumerate() {
            let (tensor, element) = self.keep(&format!("tensor {index}"), export)?;
            if *first.get_or_insert_with(|| element.clone()) != element {
                return Err(Kind::Tensor.because(format!("tensor {index} differs from the first in dtype")));
            }
            self.config.tensors.push(tensor);
        }
        let element = first.ok_or_else(|| Kind::Tensor.because("there is no tensor; give one for each layer"))?;
        let format = format(exact_name(dtype, &element))?;
        let fits = element_bytes(&format).is_some_and(|bytes| 8 * bytes == element.bits);
        if !fits || element.bits > 8 && format.dtype().is_none() {
            let cure =
                "use bf16, f16, f32 or an 8-bit type such as float8_e4m3fn, or name one of that size as the dtype";
            return Err(Kind::Tensor.because(format!("the {}-bit elements do not fit {format}; {cure}", element.bits)));
        }
        self.config.set("dtype", format.as_str().as_bytes())
    }

    fn add_group(&mut self, group: Group) -> Result<()> {
        let planes = group.planes.into_iter().map(|plane| self.plane(plane)).collect::<Result<_>>()?;
        let stripe = group.stripe.map(|(tokens, ranks, rank)| Stripe::new(tokens, ranks, rank));
        self.config.groups.push(GroupTensors { name: group.name, block_tokens: group.block_tokens, stripe, planes });
        Ok(())
    }

    fn plane(&mut self, plane: Plane) -> Result<PlaneTensor> {
        let Plane { layer, name, tensor, axes, dtype, first_head, replicas, opaque } = plane;
        let (tensor, element) = self.keep(&PlaneTensor::title(&layer, &name), tensor)?;
        let format = format(exact_name(dtype.as_deref(), &element))?;
        let element_bytes = if element.bits % 8 == 0 { element.bits / 8 } else { 0 };
        Ok(PlaneTensor { layer, name, tensor, axes, format, element_bytes, first_head, replicas, opaque })
    }

    fn keep(&mut self, title: &str, export: Export) -> Result<(Tensor, Element)> {
        let (tensor, element) = dlpack::read(title, &export.capsule)?;
        self.capsules.push(export.capsule.unbind());
        Ok((tensor, Element { name: export.format.unwrap_or(element.name), ..element }))
    }
}

/// `fp8` names no format, so a tensor that knows its own keeps it.
fn exact_name<'a>(dtype: Option<&'a str>, element: &'a Element) -> &'a str {
    dtype.filter(|&dtype| dtype != "fp8" || !element.name.starts_with("float8_")).unwrap_or(&element.name)
}

/// Pages, tokens, start, and the needed positions.
type Row = (Vec<u32>, usize, usize, Option<(usize, usize)>);

/// See `_cache.Location`.
#[derive(FromPyObject)]
pub(crate) enum Pages {
    Sequence(Vec<u32>, usize, usize),
    Tables(Vec<Row>),
}

impl Pages {
    pub(crate) fn location(&self) -> Location<'_> {
        let table = |(pages, tokens, start, needed): &Row| {
            let mut table = Table::new(Vec::from_iter(pages.iter().copied().map(PageId)), *tokens).with_start(*start);
            table.needed = needed.map(|(start, end)| start..end);
            table
        };
        match self {
            Self::Sequence(pages, tokens, cached) => Location::Sequence { pages, tokens: *tokens, cached: *cached },
            Self::Tables(rows) => Location::Tables(rows.iter().map(table).collect()),
        }
    }
}
