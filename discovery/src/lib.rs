//! Finds workers, servers and stores. It serves this project alone.
//!
//! Each [`Source`], such as a name in DNS, a file or a prefix in [`Etcd`], keeps one of some [`Lists`] up to date.

mod address;
mod etcd;
mod etcd_options;
mod lists;
mod source;
pub mod tls;

use std::sync::Arc;

pub use address::{DEFAULT_PORT, addresses, host};
pub use etcd::{Etcd, Listing};
pub use etcd_options::{EtcdOptions, etcd_url};
pub use lists::{Lists, Member};
pub use source::Source;

/// Takes a sentence for the user, such as that a list cannot be read.
pub type Log = Arc<dyn Fn(&str) + Send + Sync>;
