use std::{fmt, str::FromStr};

use crate::{
    DType, Error,
    pool::Track,
    transport::{Codec, Float},
};

/// Whether KV is sent in fewer bytes than it takes. Only `tcp` and `quic` code, and only bf16, f16 and f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coding {
    /// Without loss, while the measured link is much slower than the codec and is measured to gain from it.
    #[default]
    Auto,
    /// Never.
    Off,
    /// Without loss, always.
    Lossless,
    /// Rounded to 8 bits, always, **which changes the model's answers**. Both sides must choose it. It rounds only
    /// planes named `k`, `v` or `latent`, and sends all others without loss.
    Fp8,
}

impl Coding {
    const NAMES: [(Self, &str); 4] =
        [(Self::Auto, "auto"), (Self::Off, "off"), (Self::Lossless, "lossless"), (Self::Fp8, "fp8")];

    pub(crate) fn codec(self, track: &Track) -> Option<Codec> {
        let float = match track.dtype? {
            DType::Bf16 => Float::Bf16,
            DType::F16 => Float::F16,
            DType::F32 => Float::F32,
            _ => return None,
        };
        match self {
            Self::Off => None,
            Self::Fp8 if track.is_kv => Some(Codec::Fp8(float)),
            Self::Auto | Self::Lossless | Self::Fp8 => Some(Codec::Lossless(float)),
        }
    }
}

impl fmt::Display for Coding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES.iter().find(|(coding, _)| coding == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Coding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let unknown = || Error::Invalid(format!("there is no coding named {text:?}; use auto, off, lossless or fp8"));
        Self::NAMES.iter().find(|(_, name)| *name == text).map(|(coding, _)| *coding).ok_or_else(unknown)
    }
}
