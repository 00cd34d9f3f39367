//! What a fabric is made from.

use std::ffi::{c_char, c_void};

use kvfabric::Device;
use kvfabric_handles::{Allocation, Config, Result, Tensor};

use crate::{
    boundary::{array, bytes, free, give, given, text},
    kvf_status,
    status::guard,
};

/// The device of a tensor in main memory. Any other is a CUDA ordinal.
pub const KVF_HOST: i32 = -1;

/// Settings and tensors. One thread at a time may change it.
pub struct kvf_config(pub(crate) Config);

/// Host memory that a peer on this host can read at full speed.
pub struct kvf_memory(Allocation);

/// An empty configuration.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_config_new() -> Box<kvf_config> {
    Box::new(kvf_config(Config::default()))
}

/// Sets a value, as text. "model" is needed, and for plain tensors "axes" and "dtype". docs/integration.md lists them
/// all, and those that come from the environment if they are not set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_config_set(
    config: Option<&mut kvf_config>,
    name: *const c_char,
    value: *const c_char,
) -> kvf_status {
    // SAFETY: the caller vouches for both strings.
    guard(|| unsafe { given(config, "config")?.0.set(&text(name, "name")?, bytes(value, "value")?) })
}

/// Adds the next layer's tensor. `strides` counts elements, and is null for a contiguous tensor.
///
/// The memory must stay valid until every fabric made from this configuration has been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_config_add_tensor(
    config: Option<&mut kvf_config>,
    data: *mut c_void,
    device: i32,
    axes: usize,
    shape: *const i64,
    strides: *const i64,
) -> kvf_status {
    guard(|| {
        // SAFETY: the caller vouches for `axes` numbers in each.
        let tensor = unsafe { tensor(data, device, axes, shape, strides)? };
        given(config, "config")?.0.tensors.push(tensor);
        Ok(())
    })
}

/// `shape` must have `axes` numbers, and so must `strides` unless it is null.
pub(crate) unsafe fn tensor(
    data: *mut c_void,
    device: i32,
    axes: usize,
    shape: *const i64,
    strides: *const i64,
) -> Result<Tensor> {
    // SAFETY: the caller vouches for both.
    let [shape, strides] = unsafe { [array(shape, axes, "shape"), array(strides, axes, "strides")] };
    let device = device_of(device);
    Ok(Tensor { address: data as usize, device, shape: shape?.to_vec(), strides: strides.ok().map(Vec::from) })
}

pub(crate) fn device_of(number: i32) -> Device {
    u32::try_from(number).map_or(Device::Host, Device::Cuda)
}

/// Fabrics that were made from it go on.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_config_free(config: Option<Box<kvf_config>>) {
    free(config, |_| {});
}

/// Allocates zeroed memory. Put all of one fabric's tensors in one allocation.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_memory_new(bytes: usize, out: Option<&mut *mut kvf_memory>) -> kvf_status {
    give(out, || Allocation::new(bytes).map(kvf_memory))
}

/// Its first byte.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_memory_data(memory: Option<&kvf_memory>) -> *mut c_void {
    memory.map_or(0, |memory| memory.0.address()) as _
}

/// A fabric over it keeps it for as long as it needs it.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_memory_free(memory: Option<Box<kvf_memory>>) {
    free(memory, |_| {});
}
