//! Listening for sessions, and dialling them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use quinn::EndpointConfig;
use quinn_proto::RandomConnectionIdGenerator;
use ring::hmac;
use rustix::net::sockopt;
use tokio::sync::Mutex;

use super::{Key, Role, Session, canonical, door::Door, timers::InStep, tls, tuning};
use crate::Error;

/// This process's end of its sessions. It must be built and used inside a tokio runtime.
#[derive(Debug)]
pub struct Endpoint {
    key: Option<Key>,
    peer_timeout: Duration,
    listener: Option<(SocketAddr, Mutex<Door>)>,
    /// The listener's socket, and one for each other address of this host that a session was dialled from. Each has a
    /// receive buffer of 13 MB, so sessions share them.
    sockets: parking_lot::Mutex<Vec<(IpAddr, quinn::Endpoint)>>,
}

impl Endpoint {
    /// An endpoint that dials, and listens too if given a UDP address. Without a key it keeps to loopback.
    ///
    /// A peer that stays silent for `peer_timeout` counts as gone.
    pub fn new(listen: Option<SocketAddr>, key: Option<Key>, peer_timeout: Duration) -> Result<Self, Error> {
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&peer_timeout) {
            return Err(Error::Invalid(format!("the peer time-out is {peer_timeout:?}, but must be 100 ms to 1 hour")));
        }
        let mut endpoint = Self { key, peer_timeout, listener: None, sockets: Default::default() };
        if let Some(address) = listen {
            let key = endpoint.key_for(address)?;
            let socket = tuning::socket(address).map_err(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Error::AddressInUse(address),
                _ => Error::Invalid(format!("cannot listen on {address} ({error}); choose an address of this host")),
            })?;
            let (config, mut server) = (restart_aware(&key, socket.local_addr()?), tls::server()?);
            server.migration(false).max_incoming(1024).incoming_buffer_size_total(8 << 20);
            let listener = quinn::Endpoint::new(config, Some(server.clone()), socket, Arc::new(InStep))?;
            endpoint.sockets.get_mut().push((address.ip(), listener.clone()));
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
        let Route { local_ip, mtu } = Route::to(address).map_err(|error| unreachable(error.to_string()))?;
        let least_mtu = if address.is_ipv4() { 1228 } else { 1248 };
        if mtu < least_mtu {
            let fault = format!("the path to {address} has an MTU of {mtu}, but QUIC needs {least_mtu}");
            return Err(Error::Invalid(format!("{fault}; raise the MTU, or use another network")));
        }
        let dialer = self.socket_at(local_ip)?;
        let mut client = tls::client()?;
        client.transport_config(tuning::transport(Role::Dialer, address, self.peer_timeout));
        let connecting = dialer.connect_with(client, address, tls::SERVER_NAME);
        let connecting = connecting.map_err(|error| unreachable(error.to_string()))?;
        let no_answer = || Error::NoAnswer(address, self.peer_timeout);
        let handshake = async {
            let connection = connecting.await.map_err(|error| match error {
                quinn::ConnectionError::TimedOut => no_answer(),
                other => Error::Closed(format!("{address} did not accept a kvfabric session: {other}")),
            })?;
            Session::new(connection, Role::Dialer, local_ip).admit(&key).await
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

    /// A socket that sends from this address.
    fn socket_at(&self, ip: IpAddr) -> Result<quinn::Endpoint, Error> {
        let mut sockets = self.sockets.lock();
        let serves = |bound: IpAddr| bound == ip || bound.is_unspecified() && bound.is_ipv4() == ip.is_ipv4();
        if let Some((_, socket)) = sockets.iter().find(|(bound, _)| serves(*bound)) {
            return Ok(socket.clone());
        }
        let config = tuning::endpoint(EndpointConfig::default());
        let socket = quinn::Endpoint::new(config, None, tuning::socket((ip, 0).into())?, Arc::new(InStep))?;
        sockets.push((ip, socket.clone()));
        Ok(socket)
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
    let mut config = EndpointConfig::new(Arc::new(reset_key));
    // quinn's default ids have only 24 random bits. In a crowd, a retry's id would meet a session's, and that dial hang.
    config.cid_generator(|| Box::new(RandomConnectionIdGenerator::new(8)));
    tuning::endpoint(config)
}

/// What this host's routes say of the way to a peer.
struct Route {
    local_ip: IpAddr,
    mtu: u32,
}

impl Route {
    /// No packet is sent.
    fn to(peer: SocketAddr) -> io::Result<Self> {
        let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(peer)?;
        let mtu = if peer.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) };
        // Some sandboxes do not tell.
        Ok(Self { local_ip: socket.local_addr()?.ip(), mtu: mtu.unwrap_or(u32::MAX) })
    }
}
