//! Whom this process trusts when it calls a server or etcd over TLS.

use std::sync::{Arc, LazyLock};

use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider, pki_types::CertificateDer};

/// The system's, or those that `SSL_CERT_FILE` names.
pub(crate) static AUTHORITIES: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

/// It trusts the system's authorities, or those that `SSL_CERT_FILE` names, and shows no certificate.
pub static CLIENT: LazyLock<ClientConfig> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(AUTHORITIES.iter().cloned());
    let builder = ClientConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions();
    builder.expect("ring has the default versions").with_root_certificates(roots).with_no_client_auth()
});

pub(crate) fn cryptography() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far lighter to build than aws-lc")]
    Arc::new(rustls::crypto::ring::default_provider())
}
