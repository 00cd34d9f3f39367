//! The element formats whose size is known from their name.

use kvfabric::{DType, pool::Format};

use crate::{Kind, Result};

/// The size of an element, or none for a name of the caller's own.
pub fn element_bytes(format: &Format) -> Option<usize> {
    match format.as_str() {
        "int8" | "uint8" | "bool" | "float4_e2m1fn_x2" => Some(1),
        name if name.starts_with("float8_") => Some(1),
        "int16" | "uint16" => Some(2),
        "int32" | "uint32" => Some(4),
        "int64" | "uint64" | "float64" => Some(8),
        _ => format.dtype().map(DType::bytes),
    }
}

/// Checks the name.
pub fn format(name: &str) -> Result<Format> {
    name.parse().map_err(|error| Kind::Tensor.because(error))
}

/// The type of a pool's elements, and their exact format if the type has several.
pub(crate) fn of_pool(name: &str) -> Result<(DType, Option<Format>)> {
    let format = format(name)?;
    match format.dtype() {
        Some(dtype) => Ok((dtype, None)),
        None if element_bytes(&format) == Some(1) => Ok((DType::Fp8, Some(format))),
        None => Err(Kind::Tensor.because(format!(
            "the dtype is {name:?}; use bf16, f16, f32, an 8-bit format such as float8_e4m3fn, or planes for any other"
        ))),
    }
}
