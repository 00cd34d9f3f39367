//! Reads a DLPack capsule, as `dlpack.h` 1.x lays it out.
//!
//! The capsule is kept and never marked as used, so its own destructor frees the tensor, and does so under the GIL.

use std::slice;

use kvfabric::Device;
use kvfabric_handles::{Kind, Result, Tensor};
use pyo3::{prelude::*, types::PyCapsule};

#[repr(C)]
struct DlTensor {
    data: usize,
    device_type: i32,
    device_id: u32,
    ndim: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager_and_deleter: [usize; 2],
    flags: u64,
    tensor: DlTensor,
}

const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

/// A tensor's elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Element {
    pub(crate) bits: usize,
    /// The name of its format.
    pub(crate) name: String,
}

/// By their type codes, from 7 on.
const FLOAT8: [&str; 8] = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"];

fn name_of(tensor: &DlTensor) -> String {
    let bits = tensor.type_bits;
    match (tensor.type_code, bits, tensor.type_lanes) {
        (0, _, 1) => format!("int{bits}"),
        (1, _, 1) => format!("uint{bits}"),
        (2, 16 | 32, 1) => format!("f{bits}"),
        (2, 64, 1) => "float64".into(),
        (4, 16, 1) => "bf16".into(),
        (6, 8, 1) => "bool".into(),
        (code @ 7..=14, 8, 1) => format!("float8_{}", FLOAT8[usize::from(code) - 7]),
        (17, 4, 2) => "float4_e2m1fn_x2".into(),
        (code, _, lanes) => format!("DLPack type {code} of {lanes} x {bits} bits"),
    }
}

/// `title` is what a message calls the tensor.
pub(crate) fn read(title: &str, capsule: &Bound<PyCapsule>) -> Result<(Tensor, Element)> {
    let refuse = |what: &str| Err(Kind::Tensor.because(format!("{title} {what}")));
    let tensor = if let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor_versioned")) {
        // SAFETY: a capsule of this name holds this struct, whose version and flags stay in place in every version.
        let managed = unsafe { pointer.cast::<Versioned>().as_ref() };
        match managed.flags {
            _ if managed.major != 1 => return refuse("comes in a DLPack version other than 1"),
            flags if flags & READ_ONLY != 0 => return refuse("is read-only; give a writable one"),
            flags if flags & COPIED != 0 => return refuse("can only be exported as a copy"),
            _ => &managed.tensor,
        }
    } else if let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor")) {
        // SAFETY: a capsule of this name holds a struct that starts with the tensor.
        unsafe { pointer.cast::<DlTensor>().as_ref() }
    } else {
        return refuse("is a capsule that has been used already, or holds no tensor");
    };
    let device = match tensor.device_type {
        // The CPU, and its pinned memory.
        1 | 3 => Device::Host,
        2 => Device::Cuda(tensor.device_id),
        other => return refuse(&format!("is on a device of DLPack type {other}; use the host or a CUDA device")),
    };
    let bits = usize::from(tensor.type_bits) * usize::from(tensor.type_lanes);
    let numbers = |first: *const i64| {
        // SAFETY: each array that is there has `ndim` numbers.
        (!first.is_null() && tensor.ndim > 0)
            .then(|| unsafe { slice::from_raw_parts(first, tensor.ndim as usize) }.to_vec())
    };
    let address = if tensor.data == 0 { 0 } else { tensor.data + tensor.byte_offset as usize };
    let (shape, strides) = (numbers(tensor.shape).unwrap_or_default(), numbers(tensor.strides));
    Ok((Tensor { address, device, shape, strides }, Element { bits, name: name_of(tensor) }))
}
