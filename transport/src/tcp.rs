//! The `tcp` lane: vectored I/O straight from and into the spans, over several connections.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    ops::RangeInclusive,
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::{
    BoxFuture, Capacity, Error, Lane, Role, Setup, Transport, fork,
    per_process::PerProcess,
    stream::{Bodies, Invitation, StreamLane, agree_on_streams},
};

/// The streams that the process's first few lanes get by default, if it has the cores. One peer needs them to fill a
/// fast link.
const WIDE: usize = 8;
const WIDE_LANES: usize = 4;
/// The sockets that each further lane gets by default. Many peers fill a link between them.
const NARROW: usize = 3;

/// Each lane of the process holds it, so its holders count them.
static LANES: PerProcess<(), ()> = PerProcess::new();

/// Plain bytes over TCP.
///
/// The session's listener opens a TCP port while the lane is set up, and closes it once the dialer has connected.
#[derive(Clone, Debug, Default)]
pub struct Tcp {
    streams: Option<usize>,
    ports: Option<RangeInclusive<u16>>,
    advertised_port: Option<u16>,
    rails: Vec<IpAddr>,
}

impl Tcp {
    /// Sets the connections that carry slices side by side, from 1 to 64. The default is one per core: up to 8 for the
    /// process's first four lanes, and up to 3 for the others. The lower of the two sides' numbers holds.
    #[must_use]
    pub fn with_streams(self, streams: usize) -> Self {
        Self { streams: Some(streams), ..self }
    }

    /// Keeps the listener to these ports, for a firewall's sake. One is enough. The default is any free port.
    #[must_use]
    pub fn with_ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// Tells dialers this port in place of the listener's own, which a port map publishes under it.
    #[must_use]
    pub fn with_advertised_port(self, port: u16) -> Self {
        Self { advertised_port: Some(port), ..self }
    }

    /// Opens a rail from each of these addresses of this host, to the peer's address at the same place in its own list.
    /// The default is one rail, between the session's addresses.
    #[must_use]
    pub fn with_rails(self, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { rails: addresses.into_iter().collect(), ..self }
    }

    async fn listen(&self, ip: IpAddr) -> Result<TcpListener, Error> {
        let ports = self.ports.clone().unwrap_or(0..=0);
        // Another peer's set-up may hold the port, but only for a moment.
        for _ in 0..100 {
            for port in ports.clone() {
                match TcpListener::bind((ip, port)).await {
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                    other => return other.map_err(|error| foreign(ip, error)),
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Err(Error::AddressInUse((ip, *ports.start()).into()))
    }

    async fn connect(
        &self,
        setup: &mut Setup,
        [ours, ip]: [IpAddr; 2],
        sockets: usize,
    ) -> Result<Vec<TcpStream>, Error> {
        if setup.role == Role::Listener {
            let listener = self.listen(ours).await?;
            fork::keep_from_children(&listener);
            let invitation = Invitation::new(self.advertised_port.unwrap_or(listener.local_addr()?.port()), sockets)?;
            setup.channel.outbox.send(&invitation).await?;
            return invitation.host(|| async { Ok(listener.accept().await?.0) }).await;
        }
        let invitation: Invitation<u16> = setup.channel.inbox.receive().await?;
        let port = invitation.address;
        let refused = |error| Error::Unavailable(format!("TCP port {port} of {ip} cannot be reached ({error})"));
        let dial = || async {
            let socket = if ours.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.bind((ours, 0).into()).map_err(|error| foreign(ours, error))?;
            socket.connect((ip, port).into()).await.map_err(refused)
        };
        invitation.attend(sockets, dial).await
    }
}

impl Transport for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn rails(&self) -> usize {
        self.rails.len().max(1)
    }

    fn shares_staging(&self) -> bool {
        true
    }

    fn probe(&self) -> Result<String, Error> {
        std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        Ok("plain bytes, vectored I/O on several streams".into())
    }

    fn open<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Lane>, Error>> {
        Box::pin(async move {
            let counted = LANES.get_or_make((), || Ok(()))?;
            let most = if Arc::strong_count(&counted) <= WIDE_LANES { WIDE } else { NARROW };
            let streams = agree_on_streams(setup, self.streams, most).await?;
            let chosen = self.rails.get(setup.rail).copied();
            let (ours, theirs) =
                (chosen.unwrap_or(setup.local_ip), setup.channel.exchange(&chosen).await?.unwrap_or(setup.peer_ip));
            let sockets = self.connect(setup, [ours, theirs], socket_count(streams, setup.is_duplex)).await?;
            let same_host = theirs == ours || theirs.is_loopback();
            let sockets = sockets.into_iter().map(|socket| tune(socket, same_host)).collect::<io::Result<_>>()?;
            let capacity = Capacity { codes: true, ..Capacity::new(streams, 1 << 20, 3e9) };
            let from = chosen.map_or(String::new(), |address| format!(" from {address}"));
            let description = format!("plain bytes, {streams} streams each way{from}");
            let lane = StreamLane::new(setup, sockets, Bodies::default(), capacity, description)?;
            Ok(Box::new(lane.holding(counted)) as Box<dyn Lane>)
        })
    }
}

/// One more than the streams lets an urgent slice pass what they have in their buffers, where a narrow lane can spare it.
fn socket_count(streams: usize, is_duplex: bool) -> usize {
    match streams {
        _ if !is_duplex => 2 * streams,
        NARROW => NARROW,
        _ => streams + 1,
    }
}

fn foreign(address: IpAddr, error: io::Error) -> Error {
    Error::Unavailable(format!("{address} cannot be used ({error}); choose an address of this host"))
}

fn tune(socket: TcpStream, same_host: bool) -> io::Result<OwnedFd> {
    socket.set_nodelay(true)?;
    if same_host {
        // Nothing is congested inside a host, so a pacing algorithm such as BBR only costs timers. Reno is always allowed.
        let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
    }
    Ok(socket.into_std()?.into())
}
