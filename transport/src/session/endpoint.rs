//! Listening for sessions, and dialling them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use quinn::{EndpointConfig, TokioRuntime};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use tokio::sync::Mutex;

use super::{Key, Role, Session, canonical, door::Door, tls, tuning};
use crate::Error;

/// This process's end of its sessions. It must be built and used inside a tokio runtime.
#[derive(Debug)]
pub struct Endpoint {
    key: Option<Key>,
    peer_timeout: Duration,
    listener: Option<(SocketAddr, Mutex<Door>)>,
}

impl Endpoint {
    /// An endpoint that dials, and listens too if given a UDP address. Without a key it keeps to loopback.
    ///
    /// A peer that stays silent for `peer_timeout` counts as gone.
    pub fn new(listen: Option<SocketAddr>, key: Option<Key>, peer_timeout: Duration) -> Result<Self, Error> {
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&peer_timeout) {
            return Err(Error::Invalid(format!("the peer time-out is {peer_timeout:?}, but must be 100 ms to 1 hour")));
        }
        let mut endpoint = Self { key, peer_timeout, listener: None };
        if let Some(address) = listen {
            let key = endpoint.key_for(address)?;
            let socket = tuning::socket(address).map_err(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Error::AddressInUse(address),
                _ => Error::Invalid(format!("cannot listen on {address} ({error}); choose an address of this host")),
            })?;
            let (config, mut server) = (restart_aware(&key, socket.local_addr()?), tls::server()?);
            server.migration(false).max_incoming(1024).incoming_buffer_size_total(8 << 20);
            let listener = quinn::Endpoint::new(config, Some(server.clone()), socket, Arc::new(TokioRuntime))?;
            endpoint.listener =
                Some((listener.local_addr()?, Mutex::new(Door::new(listener, server, key, peer_timeout))));
        }
        Ok(endpoint)
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> Option<SocketAddr> {
        Some(self.listener.as_ref()?.0)
    }

    /// Dials a listener, and exchanges proofs of the key. Dropping the future abandons the attempt.
    pub async fn connect(&self, address: SocketAddr) -> Result<Session, Error> {
        let address = canonical(address);
        let key = self.key_for(address)?;
        let unreachable = |why: String| Error::Invalid(format!("cannot reach {address} ({why}); check the address"));
        // A socket of its own gives each session its own kernel buffer and driver task.
        let local_ip = source_ip(address).map_err(|error| unreachable(error.to_string()))?;
        let socket = tuning::socket((local_ip, 0).into())?;
        let config = tuning::endpoint(EndpointConfig::default());
        let dialer = quinn::Endpoint::new(config, None, socket, Arc::new(TokioRuntime))?;
        let mut client = tls::client()?;
        client.transport_config(tuning::transport(address, self.peer_timeout));
        let connecting = dialer.connect_with(client, address, tls::SERVER_NAME);
        let connecting = connecting.map_err(|error| unreachable(error.to_string()))?;
        let no_answer = || Error::NoAnswer(address, self.peer_timeout);
        let handshake = async {
            let connection = connecting.await.map_err(|error| match error {
                quinn::ConnectionError::TimedOut => no_answer(),
                other => Error::Closed(format!("{address} did not accept a kvfabric session: {other}")),
            })?;
            Session { connection, role: Role::Dialer, local_ip }.admit(&key).await
        };
        tokio::time::timeout(self.peer_timeout, handshake).await.map_err(|_| no_answer())?
    }

    /// Dials all of one listener's addresses at once, and keeps the first session. If all fail, the error is that of one
    /// that answered, if any did.
    pub async fn connect_any(&self, addresses: &[SocketAddr]) -> Result<Session, Error> {
        let mut attempts: FuturesUnordered<_> = addresses.iter().map(|&address| self.connect(address)).collect();
        let mut failure = Error::Invalid("there is no address to dial".into());
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(session) => return Ok(session),
                // An address that this host cannot use says less than one that is silent.
                Err(error) if matches!(failure, Error::Invalid(_)) => failure = error,
                Err(Error::Invalid(_) | Error::NoAnswer(..)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Waits until a dialer has proved the key, or has been turned away. It gives none if the endpoint does not listen.
    /// Dropping the future loses nothing.
    pub async fn accept(&self) -> Option<Result<Session, Error>> {
        self.listener.as_ref()?.1.lock().await.next().await
    }

    fn key_for(&self, address: SocketAddr) -> Result<Key, Error> {
        let keyless = || address.ip().to_canonical().is_loopback().then(Key::none);
        self.key.clone().or_else(keyless).ok_or(Error::KeyNeeded(address))
    }
}

/// With keys that outlive the process, a listener that restarts can reset the sessions of its earlier life, so their
/// dialers hear of it at their next packet and need not wait for the time-out.
fn restart_aware(key: &Key, address: SocketAddr) -> EndpointConfig {
    let reset_key = hmac::Key::new(hmac::HMAC_SHA256, key.derive(&format!("reset {address}")).as_ref());
    let id_key = key.derive("connection ids").as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes);
    let mut config = EndpointConfig::new(Arc::new(reset_key));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
    tuning::endpoint(config)
}

/// The address that this host's routes would send from. No packet is sent.
fn source_ip(peer: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}
