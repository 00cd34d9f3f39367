//! The flags that say how to reach etcd.

use std::{net::SocketAddr, path::PathBuf};

use kvfabric_command::{
    failure::{Failure, Result},
    flags::name,
};
use kvfabric_discovery::{Etcd, EtcdOptions, Listing, etcd_url};

#[derive(clap::Args)]
pub(crate) struct EtcdFlags {
    /// etcd servers, in which workers and stores list themselves
    #[arg(long, value_name = "URL,URL", value_delimiter = ',', value_parser = etcd_url)]
    etcd: Vec<String>,
    /// The cluster's name in etcd
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = name)]
    cluster: String,
    /// Log in to etcd under this name, with the password in the variable KVFABRIC_ETCD_PASSWORD
    #[arg(long, value_name = "NAME")]
    etcd_user: Option<String>,
    /// The authorities of etcd's certificate, in PEM [default: the system's]
    #[arg(long, value_name = "F")]
    etcd_ca_file: Option<PathBuf>,
    /// A client certificate for etcd, in PEM
    #[arg(long, value_name = "F", requires = "etcd_key_file")]
    etcd_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "F", requires = "etcd_cert_file")]
    etcd_key_file: Option<PathBuf>,
}

impl EtcdFlags {
    pub(crate) fn client(&self) -> Result<Option<Etcd>> {
        let options = EtcdOptions {
            urls: self.etcd.clone(),
            user: self.etcd_user.clone(),
            ca_file: self.etcd_ca_file.clone(),
            cert_file: self.etcd_cert_file.clone(),
            key_file: self.etcd_key_file.clone(),
        };
        options.client(crate::log()).map_err(Failure::input)
    }

    /// None without etcd. `kind` is as for [`prefix`](Self::prefix).
    pub(crate) fn enlisting(
        &self,
        kind: &str,
        listen: SocketAddr,
        address: Option<String>,
    ) -> Result<Option<Enlisting>> {
        let Some(etcd) = self.client()? else { return Ok(None) };
        if address.is_none() && listen.ip().is_unspecified() {
            return Err(Failure::input(format!("nobody can dial {listen}; give this host's address with --advertise")));
        }
        Ok(Some(Enlisting { etcd, prefix: self.prefix(kind), address }))
    }

    /// Of the keys under which the cluster's `workers` or `stores` are listed.
    pub(crate) fn prefix(&self, kind: &str) -> String {
        format!("/kvfabric/{}/{kind}/", self.cluster)
    }
}

/// How a process lists itself in etcd.
pub struct Enlisting {
    pub(crate) etcd: Etcd,
    pub(crate) prefix: String,
    /// If not the one that it listens on.
    pub(crate) address: Option<String>,
}

impl Enlisting {
    pub(crate) fn start(self, listening_on: SocketAddr) -> Listing {
        self.etcd.enlist(self.prefix, self.address.unwrap_or(listening_on.to_string()))
    }
}
