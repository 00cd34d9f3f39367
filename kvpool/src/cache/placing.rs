//! Where a cache's planes lie: packed into new memory, in the caller's tensors, or in a pool.

use super::group::{Group, Plane, View};
use crate::{
    Error, Parts, Pool, Segment,
    error::within,
    placement::{measure, merge},
};

const MAX_PAGES: usize = 1 << 26;
/// What kernels commonly ask of a tensor's address.
const ALIGNMENT: usize = 256;

pub(super) struct Packing {
    /// With offsets for addresses.
    pub(super) views: Vec<View>,
    pub(super) bytes: usize,
}

/// Each plane with the name of its layer.
fn planes_of(group: &Group) -> impl Iterator<Item = (&str, &Plane)> {
    group.layers.iter().flat_map(|(layer, planes)| planes.iter().map(move |plane| (layer.as_str(), plane)))
}

fn check_page_count(group: &Group) -> Result<(), Error> {
    within("the page count", group.pages, 1, MAX_PAGES).map_err(|error| error.in_group(&group.name))
}

/// Lays the planes out one after another. A size that overflows saturates, and is refused as too large.
pub(super) fn pack(groups: &[Group]) -> Result<Packing, Error> {
    let mut packing = Packing { views: Vec::new(), bytes: 0 };
    for group in groups {
        check_page_count(group)?;
        for (_, plane) in planes_of(group) {
            let row = plane.heads.saturating_mul(plane.head_bytes);
            let page = plane.rows_in(group.block_tokens).saturating_mul(row);
            packing.views.push(View { address: packing.bytes, page, row, head: plane.head_bytes });
            let end = packing.bytes.saturating_add(page.saturating_mul(group.pages));
            within("the cache's size in bytes", end, 0, 1 << 48)?;
            packing.bytes = end.next_multiple_of(ALIGNMENT);
        }
    }
    Ok(packing)
}

/// The views that the caller gave.
pub(super) fn views(groups: &[Group]) -> Result<Vec<View>, Error> {
    let view = |(layer, plane): (&str, &Plane)| {
        plane.view.ok_or_else(|| Error::Description("it has no address".into()).in_plane(layer, &plane.name))
    };
    groups.iter().flat_map(planes_of).map(view).collect()
}

/// The memory that the planes reach, in address order. Their outline must have been checked.
pub(super) fn segments(groups: &[Group], views: &[View]) -> Result<Vec<Segment>, Error> {
    let mut views = views.iter();
    let mut reached = Vec::new();
    for group in groups {
        check_page_count(group)?;
        let mut solid = Vec::new();
        for ((layer, plane), view) in planes_of(group).zip(&mut views) {
            let rows = plane.rows_in(group.block_tokens);
            let mut axes = [(view.page, group.pages), (view.row, rows), (view.head, plane.heads)];
            let reach = within("a tensor's address", view.address, 1, usize::MAX >> 1)
                .and_then(|()| measure(plane.head_bytes, &mut axes))
                .map_err(|error| error.in_plane(layer, &plane.name))?;
            reached.push(Segment { address: view.address, len: reach.extent });
            solid.push((Segment { address: view.address, len: reach.contiguous }, layer, plane));
        }
        // Strided planes may weave through each other, so only their first gapless bytes are compared.
        solid.sort_by_key(|(segment, ..)| segment.address);
        if let Some(pair) = solid.windows(2).find(|pair| pair[1].0.address - pair[0].0.address < pair[0].0.len) {
            let (_, layer, plane) = pair[1];
            let fault = Error::Memory("it shares memory with another plane of its group; give each its own".into());
            return Err(fault.in_plane(layer, &plane.name));
        }
    }
    Ok(merge(reached))
}

/// A pool, described as a group.
pub(super) fn group_of(pool: &Pool) -> Group {
    let layout = pool.layout();
    let strides = pool.strides();
    let names: &[&str] = if layout.parts == Parts::Latent { &["latent"] } else { &["k", "v"] };
    let mut group = Group::paged("kv", pool.page_count(), layout.block_tokens);
    for layer in 0..layout.layers {
        let plane = |(part, name): (usize, &&str)| {
            Plane::new(*name, layout.format.unwrap_or(layout.dtype.into()), layout.heads, layout.head_bytes())
                .with_first_head(layout.first_head)
                .at(pool.address(layer, part * strides.part), [strides.page, strides.token, strides.head])
        };
        group = group.with_layer((layout.first_layer + layer).to_string(), names.iter().enumerate().map(plane));
    }
    group
}
