//! How to reach etcd: its servers, a password, and certificates.

use std::{
    env,
    error::Error,
    path::{Path, PathBuf},
};

use serde_json::json;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use crate::{Etcd, Log, tls};

const MAX_PEM_BYTES: usize = 1 << 20;

/// The password is always in the variable `KVFABRIC_ETCD_PASSWORD`.
pub struct EtcdOptions {
    /// As [`etcd_url`] gives them.
    pub urls: Vec<String>,
    /// The name to log in under.
    pub user: Option<String>,
    /// The authorities of etcd's certificate, if not the system's.
    pub ca_file: Option<PathBuf>,
    /// A client certificate.
    pub cert_file: Option<PathBuf>,
    /// Its private key.
    pub key_file: Option<PathBuf>,
}

impl EtcdOptions {
    /// From `KVFABRIC_ETCD`, and that name with `_USER`, `_CA_FILE`, `_CERT_FILE` and `_KEY_FILE`.
    pub fn from_environment() -> Result<Self, String> {
        let variable = |ending: &str| env::var(format!("KVFABRIC_ETCD{ending}")).ok().filter(|value| !value.is_empty());
        let urls: Result<_, _> = variable("").unwrap_or_default().split_terminator(',').map(etcd_url).collect();
        Ok(Self {
            urls: urls.map_err(|cure| format!("KVFABRIC_ETCD is no list of servers; {cure}"))?,
            user: variable("_USER"),
            ca_file: variable("_CA_FILE").map(Into::into),
            cert_file: variable("_CERT_FILE").map(Into::into),
            key_file: variable("_KEY_FILE").map(Into::into),
        })
    }

    /// None if there is no server.
    pub fn client(&self, log: Log) -> Result<Option<Etcd>, String> {
        if self.urls.is_empty() {
            return Ok(None);
        }
        let no_password = |_| "a user of etcd needs a password; set KVFABRIC_ETCD_PASSWORD";
        let credentials = match &self.user {
            Some(user) => {
                let password = env::var("KVFABRIC_ETCD_PASSWORD").map_err(no_password)?;
                Some(json!({ "name": user, "password": password.trim_end_matches(['\r', '\n']) }))
            }
            None => None,
        };
        Ok(Some(Etcd::new(self.urls.clone(), self.tls()?, credentials, log)))
    }

    fn tls(&self) -> Result<TlsConfig, String> {
        let roots = match &self.ca_file {
            Some(path) => certificates(path)?,
            None => tls::AUTHORITIES.iter().map(|der| Certificate::from_der(der)).collect(),
        };
        let own = match self.cert_file.as_ref().zip(self.key_file.as_ref()) {
            Some((chain, key)) => Some(client_certificate(chain, key)?),
            None => None,
        };
        let config = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&roots)).client_cert(own);
        Ok(config.unversioned_rustls_crypto_provider(tls::cryptography()).build())
    }
}

/// Checks the form of one of etcd's servers.
pub fn etcd_url(text: &str) -> Result<String, &'static str> {
    let (scheme, authority) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
    let authority = authority.trim_end_matches('/');
    let has_port = authority.parse::<ureq::http::uri::Authority>().is_ok_and(|parsed| parsed.port().is_some());
    if has_port && !authority.contains('@') && matches!(scheme, "http" | "https") {
        return Ok(format!("{scheme}://{authority}"));
    }
    Err("write it like http://10.0.0.5:2379 or https://etcd:2379, and give a user with --etcd-user")
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>, String> {
    let text = kvfabric_text::read(path, "certificate file", MAX_PEM_BYTES)?;
    let all = Vec::from_iter(parse_pem(text.as_bytes()).map_while(Result::ok).filter_map(|item| match item {
        PemItem::Certificate(certificate) => Some(certificate),
        _ => None,
    }));
    if all.is_empty() {
        return Err(format!("{} holds no certificate; save it as PEM", path.display()));
    }
    Ok(all)
}

fn client_certificate(chain_file: &Path, key_file: &Path) -> Result<ClientCert, String> {
    use rustls::pki_types::{PrivateKeyDer, pem::PemObject};

    let chain = certificates(chain_file)?;
    let pem = kvfabric_text::read(key_file, "key file", MAX_PEM_BYTES)?;
    let refuse = |why: &dyn Error| {
        format!("{} is not the plain PEM key of {} ({why})", key_file.display(), chain_file.display())
    };
    // ureq would find that out only at its first connection.
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|error| refuse(&error))?;
    let leaf = vec![chain[0].der().to_vec().into()];
    rustls::sign::CertifiedKey::from_der(leaf, key, &tls::cryptography()).map_err(|error| refuse(&error))?;
    Ok(ClientCert::new_with_certs(&chain, PrivateKey::from_pem(pem.as_bytes()).map_err(|error| refuse(&error))?))
}
