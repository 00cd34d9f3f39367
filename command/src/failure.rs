//! Why a command failed, and whose fault that is.

use std::io;

use kvfabric::{cuda, pool, transport};
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    /// One sentence, or nothing if there is nobody to tell.
    pub message: String,
    /// The user must change the command (exit code 2), as opposed to a failure at run time (1).
    pub bad_input: bool,
}

impl Failure {
    pub fn input(message: impl ToString) -> Self {
        Self { message: message.to_string(), bad_input: true }
    }

    pub fn runtime(message: impl ToString) -> Self {
        Self { message: message.to_string(), bad_input: false }
    }

    /// clap's paragraphs as one sentence.
    pub fn usage(error: &clap::Error) -> Self {
        let text = error.to_string();
        let paragraphs = text.trim_start_matches("error: ").split("\n\n");
        let said = paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
        let said: Vec<_> = said.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        Self::input(format!("{}; see --help", said.join("; ").replace("tip: ", "")))
    }
}

impl From<kvfabric_engine::Error> for Failure {
    fn from(error: kvfabric_engine::Error) -> Self {
        Self { bad_input: error.is_bad_input(), message: error.to_string() }
    }
}

impl From<kvfabric::Error> for Failure {
    fn from(error: kvfabric::Error) -> Self {
        use kvfabric::Error::{Invalid, ModelMismatch, Pool, Transport};
        match error {
            Pool(error) => error.into(),
            Transport(error) => error.into(),
            Invalid(_) | ModelMismatch { .. } => Self::input(error),
            _ => Self::runtime(error),
        }
    }
}

impl From<pool::Error> for Failure {
    fn from(error: pool::Error) -> Self {
        match error {
            pool::Error::Cuda(error) => error.into(),
            pool::Error::Exhausted { .. } => Self::runtime(error),
            _ => Self::input(error),
        }
    }
}

impl From<cuda::Error> for Failure {
    fn from(error: cuda::Error) -> Self {
        Self { bad_input: !matches!(error, cuda::Error::Driver(_)), message: error.to_string() }
    }
}

impl From<transport::Error> for Failure {
    fn from(error: transport::Error) -> Self {
        use transport::Error::{AddressInUse, Incompatible, Invalid, KeyNeeded, WrongKey};
        let bad_input =
            matches!(error, Invalid(_) | AddressInUse(_) | KeyNeeded(_) | WrongKey(_) | Incompatible { .. });
        Self { bad_input, message: error.to_string() }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        // A reader that has left, such as `head`, wants no complaint.
        if error.kind() == io::ErrorKind::BrokenPipe { Self::runtime("") } else { Self::runtime(error) }
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        io::Error::from(error).into()
    }
}

impl From<kvfabric_store::Error> for Failure {
    fn from(error: kvfabric_store::Error) -> Self {
        match error {
            kvfabric_store::Error::Fabric(error) => error.into(),
            kvfabric_store::Error::Invalid(_) => Self::input(error),
            _ => Self::runtime(error),
        }
    }
}
