//! From names to addresses. Looking one up blocks.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::{Kind, Result};

/// All the addresses of `host:port`. There is at least one.
pub(crate) fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    look_up(text, text)
}

pub(crate) fn to_listen_on(text: &str) -> Result<SocketAddr> {
    Ok(resolve(text)?[0])
}

/// `text` may lack a port. Of a name's addresses, one of the listener's family comes first.
pub(crate) fn to_advertise(text: &str, listen: Option<SocketAddr>) -> Result<SocketAddr> {
    let mut found = resolve(text).or_else(|_| look_up(text, (text.trim_matches(['[', ']']), 0)))?;
    found.sort_by_key(|address| Some(address.is_ipv4()) != listen.map(|listen| listen.is_ipv4()));
    Ok(found[0])
}

fn look_up(text: &str, name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let refuse = |why: String| Kind::Argument.because(format!("{text:?} is no address ({why}); give host:port"));
    let found: Vec<_> = name.to_socket_addrs().map_err(|error| refuse(error.to_string()))?.collect();
    if found.is_empty() { Err(refuse("its name has none".into())) } else { Ok(found) }
}
