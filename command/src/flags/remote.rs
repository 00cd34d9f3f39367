//! Meeting a process on another host.

use std::{
    env,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use kvfabric::Key;
use kvfabric_discovery::DEFAULT_PORT;

use crate::{
    failure::{Failure, Result},
    text_file,
};

#[derive(clap::Args)]
pub struct RemoteFlags {
    /// Be the receiver, and wait on this UDP address. The port is 7700 unless given
    #[arg(long, value_name = "HOST[:PORT]", value_parser = address)]
    pub listen: Option<SocketAddr>,
    /// Be the sender, and dial this receiver
    #[arg(long, value_name = "HOST[:PORT]", value_parser = addresses, conflicts_with = "listen")]
    pub connect: Option<Addresses>,
    #[command(flatten)]
    key: KeyFlag,
}

impl RemoteFlags {
    pub fn key(&self) -> Result<Option<Key>> {
        self.key.read()
    }
}

#[derive(clap::Args)]
pub struct KeyFlag {
    /// A file with the cluster key, which any address but loopback needs [default: the variable KVFABRIC_KEY]
    #[arg(long, value_name = "F")]
    key_file: Option<PathBuf>,
    /// A file with a key that is accepted too, while keys change [default: the variable KVFABRIC_OTHER_KEY]
    #[arg(long, value_name = "F")]
    other_key_file: Option<PathBuf>,
}

impl KeyFlag {
    pub fn read(&self) -> Result<Option<Key>> {
        let other = secret(self.other_key_file.as_deref(), "KVFABRIC_OTHER_KEY")?.filter(|other| !other.is_empty());
        match (secret(self.key_file.as_deref(), "KVFABRIC_KEY")?, other) {
            (Some(own), Some(other)) => Ok(Some(Key::new(own)?.also_accepting(Key::new(other)?))),
            (Some(own), None) => Ok(Some(Key::new(own)?)),
            (None, Some(_)) => {
                Err(Failure::input("there is an other key, but no key; give --key-file or KVFABRIC_KEY"))
            }
            (None, None) => Ok(None),
        }
    }
}

fn secret(file: Option<&Path>, variable: &str) -> Result<Option<Vec<u8>>> {
    let secret = match file {
        Some(path) => Some(text_file::read(path, "key file", 4096)?.into_bytes()),
        None => env::var_os(variable).map(|secret| secret.into_encoded_bytes()),
    };
    Ok(secret.map(|secret| secret.trim_ascii().to_vec()))
}

/// All the addresses of one name, IPv4 first. There is at least one.
#[derive(Clone)]
pub struct Addresses(pub Vec<SocketAddr>);

/// One of a name's addresses, to listen on.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    Ok(addresses(text)?.0[0])
}

pub fn addresses(text: &str) -> Result<Addresses, String> {
    kvfabric_discovery::addresses(text, DEFAULT_PORT).map(Addresses)
}
