//! `HOST[:PORT]`, as people write it.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};

/// Of a worker, and of a command that waits for another host.
pub const DEFAULT_PORT: u16 = 7700;

/// All the addresses of a name, IPv4 first. There is at least one. It blocks.
pub fn addresses(text: &str, default_port: u16) -> Result<Vec<SocketAddr>, String> {
    const CURE: &str = "write it like 10.0.0.2:7700";
    // The resolver would take a bare number for an IPv4 address.
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("it names no host; {CURE}"));
    }
    let found = text.to_socket_addrs().or_else(|_| (text.trim_matches(['[', ']']), default_port).to_socket_addrs());
    let mut found: Vec<_> = found.map_err(|error| format!("{error}; {CURE}"))?.collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    if found.is_empty() { Err(CURE.into()) } else { Ok(found) }
}

/// Checks the form of an address whose name is resolved later, since its host may not be up yet.
pub fn host(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let (name, port) = text.rsplit_once(':').unwrap_or((text, "1"));
    let named = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !name.bytes().all(|byte| byte.is_ascii_digit())
        && port.parse::<std::num::NonZeroU16>().is_ok();
    let ipv6 = text.parse::<SocketAddrV6>().is_ok() || text.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok();
    (named || ipv6).then(|| text.into()).ok_or("write it like 10.0.0.2:7700")
}
