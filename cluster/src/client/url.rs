//! Where a server is.

use std::{fmt, net::SocketAddr, net::ToSocketAddrs};

use axum::http::{
    HeaderValue, Uri,
    uri::{Authority, PathAndQuery, Scheme},
};
use rustls::pki_types::ServerName;

use super::{Fault, Result};
use crate::discovery::Member;

/// A server's scheme, host and port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Url {
    scheme: Scheme,
    /// What the server and its certificate are called.
    name: Authority,
    /// The same, or one of that name's addresses.
    dialled: Authority,
}

impl Url {
    /// Reads a URL with no path, or with `/v1`.
    pub fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        Self::read(text.trim()).ok_or("write it like http://10.0.0.1:8000 or https://example.com")
    }

    fn read(text: &str) -> Option<Self> {
        let uri = text.parse::<Uri>().ok().filter(|uri| ["", "/v1"].contains(&uri.path().trim_end_matches('/')))?;
        let usual_port = match uri.scheme_str()? {
            "http" => 80,
            "https" => 443,
            _ => return None,
        };
        // Only a port may follow the host, and no password may stand before it.
        let port = match uri.authority()?.as_str().strip_prefix(uri.host()?)? {
            "" => usual_port,
            _ => uri.port_u16()?,
        };
        let name: Authority = format!("{}:{port}", uri.host()?).parse().ok()?;
        let url = Self { scheme: uri.scheme()?.clone(), dialled: name.clone(), name };
        url.server_name().is_ok().then_some(url)
    }

    pub(crate) fn plain(address: SocketAddr) -> Result<Self> {
        Self::parse(&format!("http://{address}")).map_err(Fault::new)
    }

    pub(super) fn server_name(&self) -> Result<ServerName<'static>> {
        ServerName::try_from(self.name.host().trim_matches(['[', ']']).to_owned()).map_err(Fault::new)
    }

    pub(super) fn host_header(&self) -> HeaderValue {
        HeaderValue::from_str(self.name.as_str()).expect("an authority is plain ASCII")
    }

    pub(super) fn join(&self, path: &Uri) -> Result<Uri> {
        let path = path.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = Uri::builder().scheme(self.scheme.clone()).authority(self.dialled.clone());
        uri.path_and_query(path).build().map_err(Fault::new)
    }

    /// The host and port as the server itself would write them.
    pub(crate) fn name(&self) -> &str {
        self.name.as_str()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dialled.fmt(f)
    }
}

impl Member for Url {
    fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        Self::parse(text)
    }

    fn at_each_address(&self) -> std::result::Result<Vec<Self>, String> {
        let found = self.name.as_str().to_socket_addrs().map_err(|error| error.to_string())?;
        let dialled = found.filter_map(|address| address.to_string().parse().ok());
        Ok(dialled.map(|dialled| Self { dialled, ..self.clone() }).collect())
    }
}
