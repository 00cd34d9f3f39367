//! The exact name of an element format.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{DType, Error};

const MAX_BYTES: usize = 63;

/// The name of an element format, such as `bf16` or `float8_e4m3fn`. Bytes move only between equal formats.
///
/// Any name will do, so a packed format that this library has never heard of is as safe as a common one. The bindings
/// use PyTorch's names, except for `bf16`, `f16` and `f32`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Format([u8; MAX_BYTES + 1]);

impl Format {
    /// The name.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }

    /// The type that has this name, if there is one.
    pub fn dtype(&self) -> Option<DType> {
        [DType::Bf16, DType::F16, DType::F32, DType::Fp8].into_iter().find(|dtype| dtype.name() == self.as_str())
    }

    fn of(name: &str) -> Self {
        let mut bytes = [0; MAX_BYTES + 1];
        bytes[..name.len()].copy_from_slice(name.as_bytes());
        Self(bytes)
    }
}

impl FromStr for Format {
    type Err = Error;

    /// A name has 1 to 63 printable ASCII characters.
    fn from_str(name: &str) -> Result<Self, Error> {
        let printable = name.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        if !printable || !(1..=MAX_BYTES).contains(&name.len()) {
            let cure = format!("name it with 1 to {MAX_BYTES} printable ASCII characters");
            return Err(Error::Description(format!("{name:.80?} is no element format; {cure}")));
        }
        Ok(match name {
            "bfloat16" => DType::Bf16.into(),
            "float16" => DType::F16.into(),
            "float32" => DType::F32.into(),
            _ => Self::of(name),
        })
    }
}

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        Self::of(dtype.name())
    }
}

impl TryFrom<String> for Format {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
    }
}

impl From<Format> for String {
    fn from(format: Format) -> Self {
        format.as_str().into()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
