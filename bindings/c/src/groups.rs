//! A cache of several groups: describing it, and handing off a request's whole state.

use std::ffi::{c_char, c_void};

use kvfabric::{
    Table,
    pool::{PageId, Stripe},
};
use kvfabric_handles::{GroupTensors, Kind, Location, PlaneTensor, Result, To, element_bytes, format};

use crate::{
    boundary::{array, give, given, text},
    config::tensor,
    kvf_config, kvf_fabric, kvf_id, kvf_operation, kvf_peers, kvf_status,
    status::guard,
};

/// One tensor of a layer, such as its K, its scales or its recurrent state. Leave a field zero for its default.
#[repr(C)]
pub struct kvf_plane {
    /// Peers match layers by name. kvf_release counts them from 0, in the order in which they were first named.
    pub layer: *const c_char,
    /// Peers match a layer's planes by name.
    pub name: *const c_char,
    /// A letter for each axis: B pages or S slots, N a page's rows, H the axis on which ranks share it, and last any
    /// number of D, for contiguous elements.
    pub axes: *const c_char,
    /// The name of the element format, such as "bf16" or "float8_e4m3fn". Any name will do.
    pub format: *const c_char,
    /// The size of an element. It is needed only for a format of your own.
    pub element_bytes: usize,
    /// Its first element. It must stay valid until every fabric made from the configuration has been freed.
    pub data: *mut c_void,
    /// KVF_HOST, or a CUDA ordinal. Zero is the first GPU.
    pub device: i32,
    /// The size of each axis.
    pub shape: *const i64,
    /// In elements, or null for a contiguous tensor.
    pub strides: *const i64,
    /// The model's number for the first index of H that this rank holds.
    pub first_head: usize,
    /// How many ranks of this worker hold these same heads. The default is 1.
    pub replicas: usize,
    /// Moves pages only whole, because a token's bytes do not lie in its row alone.
    pub opaque: bool,
}

/// Where a request lies in one group. Leave a field zero for its default.
#[repr(C)]
pub struct kvf_table {
    /// The pages from position 0, or the one slot. They are copied.
    pub pages: *const u32,
    /// The length of the table.
    pub page_count: usize,
    /// The length of the sequence, also for a slot. A sender may give 0 until it extends the hand-off.
    pub tokens: usize,
    /// The positions before it do not move: a receiver has them or needs none, and a sender lacks them.
    pub start: usize,
    /// How many positions from `start` on a receiver can do without, as before a sliding window.
    pub spare_at_start: usize,
    /// How many of the last positions a receiver can do without.
    pub spare_at_end: usize,
}

/// The tables and their pages must be valid during the call. Each is read without its `skipped` leading pages.
unsafe fn location(tables: *const kvf_table, count: usize, skipped: &[usize]) -> Result<Location<'static>> {
    let read = |(group, table): (usize, &kvf_table)| {
        // SAFETY: the caller vouches for the pages.
        let pages = unsafe { array(table.pages, table.page_count, "pages")? };
        let needed = table.start.saturating_add(table.spare_at_start)..table.tokens.saturating_sub(table.spare_at_end);
        let pages = Vec::from_iter(pages.iter().skip(skipped.get(group).copied().unwrap_or(0)).copied().map(PageId));
        Ok(Table::new(pages, table.tokens).with_start(table.start).with_needed(needed))
    };
    // SAFETY: the caller vouches for `count` tables.
    unsafe { array(tables, count, "tables")? }.iter().enumerate().map(read).collect::<Result<_>>().map(Location::Tables)
}

fn last_group(config: Option<&mut kvf_config>) -> Result<&mut GroupTensors> {
    let missing = || Kind::Argument.because("there is no group yet; call kvf_config_add_group first");
    given(config, "config")?.0.groups.last_mut().ok_or_else(missing)
}

/// Starts the next group: layers that share a page table, or a slot. Use it in place of kvf_config_add_tensor.
///
/// `block_tokens` is the tokens of a page. Give 0 for slots, or to take the size of N in the group's first plane.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_config_add_group(
    config: Option<&mut kvf_config>,
    name: *const c_char,
    block_tokens: usize,
) -> kvf_status {
    guard(|| {
        // SAFETY: the caller vouches for the string.
        let name = unsafe { text(name, "name")? };
        let block_tokens = (block_tokens > 0).then_some(block_tokens);
        given(config, "config")?.0.groups.push(GroupTensors { name, block_tokens, stripe: None, planes: Vec::new() });
        Ok(())
    })
}

/// Says that in the last group, `ranks` ranks take turns to hold `tokens` positions each, and that this is `rank`.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_config_set_stripe(
    config: Option<&mut kvf_config>,
    tokens: usize,
    ranks: usize,
    rank: usize,
) -> kvf_status {
    guard(|| last_group(config).map(|group| group.stripe = Some(Stripe::new(tokens, ranks, rank))))
}

/// Adds a plane to the last group. All but its memory is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_config_add_plane(
    config: Option<&mut kvf_config>,
    plane: Option<&kvf_plane>,
) -> kvf_status {
    guard(|| {
        let plane = given(plane, "plane")?;
        // SAFETY: the caller vouches for the strings.
        let string = |first, name| unsafe { text(first, name) };
        let axes = string(plane.axes, "axes")?;
        let format = format(&string(plane.format, "format")?)?;
        let size = (plane.element_bytes > 0).then_some(plane.element_bytes).or(element_bytes(&format));
        let plane = PlaneTensor {
            layer: string(plane.layer, "layer")?,
            name: string(plane.name, "name")?,
            // SAFETY: the caller vouches for a size and a stride for each letter.
            tensor: unsafe { tensor(plane.data, plane.device, axes.chars().count(), plane.shape, plane.strides)? },
            axes,
            format,
            element_bytes: size
                .ok_or_else(|| Kind::Tensor.because(format!("the format {format} needs element_bytes")))?,
            first_head: plane.first_head,
            replicas: plane.replicas.max(1),
            opaque: plane.opaque,
        };
        last_group(config).map(|group| group.planes.push(plane))
    })
}

/// Like kvf_send, with a table for each of the `count` groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_send_state(
    fabric: Option<&kvf_fabric>,
    to: Option<&kvf_peers>,
    id: kvf_id,
    tables: *const kvf_table,
    count: usize,
    timeout_s: f64,
    out: Option<&mut *mut kvf_operation>,
) -> kvf_status {
    give(out, || {
        // SAFETY: the caller vouches for the tables.
        let location = unsafe { location(tables, count, &[])? };
        let to = to.map(|peers| To::Ranks(&peers.remotes));
        given(fabric, "fabric")?.0.send(to, id.whole(), location, timeout_s).map(kvf_operation)
    })
}

/// Like kvf_extend, with a table for each of the `count` groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_extend_state(
    send: Option<&kvf_operation>,
    tables: *const kvf_table,
    count: usize,
) -> kvf_status {
    guard(|| {
        let send = &given(send, "send")?.0;
        let skipped = send.pages_to_skip();
        // SAFETY: the caller vouches for the tables.
        send.extend(unsafe { location(tables, count, &skipped)? }, &skipped)
    })
}

/// Like kvf_receive, with a table for each of the `count` groups. It fails unless the sender has all that they need.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_receive_state(
    fabric: Option<&kvf_fabric>,
    from: Option<&kvf_peers>,
    id: kvf_id,
    tables: *const kvf_table,
    count: usize,
    timeout_s: f64,
    out: Option<&mut *mut kvf_operation>,
) -> kvf_status {
    give(out, || {
        // SAFETY: the caller vouches for the tables.
        let location = unsafe { location(tables, count, &[])? };
        let from = To::Ranks(&given(from, "from")?.remotes);
        given(fabric, "fabric")?.0.receive(from, id.whole(), location, timeout_s).map(kvf_operation)
    })
}
