//! TLS for sessions. Certificates are throwaway: it is the cluster key that says who a peer is.

use std::sync::Arc;

use quinn::{
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
    rustls::{
        self, DigitallySignedStruct, SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{
            CryptoProvider,
            ring::{cipher_suite, kx_group},
        },
        pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    },
};

use crate::Error;

pub(super) const SERVER_NAME: &str = "kvfabric";
const ALPN: &[u8] = b"kvfabric";

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    // AES-128 has ten rounds where rustls's first choice, AES-256, has fourteen.
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    // P-384 is slow enough that a crowd of dials times out on a busy host. The first release dials with it.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP384R1];
    Arc::new(CryptoProvider { cipher_suites, kx_groups, ..rustls::crypto::ring::default_provider() })
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Io(format!("TLS could not be set up: {error}"))
}

pub(super) fn server() -> Result<quinn::ServerConfig, Error> {
    // The default is P-384 too.
    let signer = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(failed)?;
    let names = rcgen::CertificateParams::new([SERVER_NAME.to_owned()]).map_err(failed)?;
    let certificate = names.self_signed(&signer).map_err(failed)?;
    let key = PrivatePkcs8KeyDer::from(signer.serialize_der());
    let mut config = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into()))
        .map_err(failed)?;
    config.alpn_protocols = vec![ALPN.to_vec()];
    Ok(quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(config).map_err(failed)?)))
}

pub(super) fn client() -> Result<quinn::ClientConfig, Error> {
    let mut config = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(failed)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate(provider())))
        .with_no_client_auth();
    config.alpn_protocols = vec![ALPN.to_vec()];
    Ok(quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(config).map_err(failed)?)))
}

/// Accepts any certificate whose key signed the handshake.
#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}

#[test]
fn a_dial_offers_the_quick_key_exchange_first() {
    assert_eq!(provider().kx_groups[0].name(), rustls::NamedGroup::X25519);
}
