//! QUIC and UDP settings for moving bulk data inside a data centre.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use quinn::{AckFrequencyConfig, EndpointConfig, MtuDiscoveryConfig, TransportConfig, congestion::CubicConfig};
use socket2::{Domain, SockRef, Socket, Type};

use super::{Role, congestion::TolerantCubic};
use crate::{Error, fork};

/// quinn hands the kernel up to ten datagrams in one segmented send. With their headers they must stay under 64 KiB, or
/// the kernel splits them in software.
const MAX_DATAGRAM: u16 = 6528;
/// Above anything that a lane's owner keeps in flight, so flow control only stops a peer that misbehaves.
const WINDOW: u32 = 16 << 20;
/// The kernel grants at most `net.core.rmem_max` of this.
const SOCKET_BUFFER: usize = 4 << 20;

pub(super) fn endpoint(mut config: EndpointConfig) -> EndpointConfig {
    config.max_udp_payload_size(MAX_DATAGRAM).expect("the size is within QUIC's limits");
    config
}

pub(super) fn transport(role: Role, peer: SocketAddr, peer_timeout: Duration) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    // A burst of congestion losses can look like a black hole, and the default would then keep small packets a minute.
    discovery.upper_bound(MAX_DATAGRAM).black_hole_cooldown(Duration::from_secs(1));
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold(10u32.into()).max_ack_delay(Some(Duration::from_millis(1)));
    let mut congestion = CubicConfig::default();
    congestion.initial_window(if peer.ip().is_loopback() { 1 << 20 } else { 128 << 10 });

    // The dialer's keep-alives spare the listener its own. One that is lost is sent again within a few round trips.
    let keep_alive = (peer_timeout / 4).min(Duration::from_secs(2)) * if role == Role::Dialer { 1 } else { 2 };

    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(peer_timeout.try_into().ok())
        .keep_alive_interval(Some(keep_alive))
        .initial_rtt(Duration::from_millis(10))
        .mtu_discovery_config(Some(discovery))
        .ack_frequency_config(Some(acks))
        .congestion_controller_factory(Arc::new(TolerantCubic(congestion)))
        .max_concurrent_bidi_streams(64u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(WINDOW.into())
        .receive_window(STRANGER_WINDOW.into())
        .send_window(u64::from(WINDOW) * 2);
    Arc::new(config)
}

/// All that a peer can make us buffer before it has proved the key.
const STRANGER_WINDOW: u32 = 4096;

/// Opens the window for a peer that has proved the key.
pub(super) fn trust(connection: &quinn::Connection) {
    connection.set_receive_window((2 * WINDOW).into());
}

pub(super) fn socket(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_recv_buffer_size(SOCKET_BUFFER)?;
    socket.set_send_buffer_size(SOCKET_BUFFER)?;
    fork::keep_from_children(&socket);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// What this host's UDP stack offers QUIC.
pub(crate) fn probe_udp() -> Result<String, Error> {
    let socket = socket((Ipv4Addr::LOCALHOST, 0).into())?;
    let offload = quinn::udp::UdpSocketState::new((&socket).into())?.max_gso_segments() > 1;
    let offload = if offload { "with" } else { "without" };
    // Linux reports twice what it granted.
    let granted = SockRef::from(&socket).recv_buffer_size()? / 2;
    let mut text = format!("encrypted, {offload} segmentation offload, {} KiB socket buffers", granted >> 10);
    if granted < SOCKET_BUFFER {
        text += &format!("; for full speed, set the sysctls net.core.rmem_max and wmem_max to {SOCKET_BUFFER}");
    }
    Ok(text)
}
