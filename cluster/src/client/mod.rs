//! Calls to a server with the OpenAI API, over pooled connections. Dropping a call or its answer aborts the request.

mod events;
mod url;

use std::{error::Error, fmt::Display, net::SocketAddr, time::Duration};

use axum::{
    body::Bytes,
    http::{HeaderValue, Request, Response, StatusCode, header},
};
pub use events::Events;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{
        self,
        connect::{HttpConnector, HttpInfo},
    },
    rt::{TokioExecutor, TokioTimer},
};
use serde_json::Value;
pub use url::Url;

const CONNECT_WITHIN: Duration = Duration::from_secs(5);
/// A host that has lost power or its network closes no connection.
const HOST_GONE_AFTER: Duration = Duration::from_secs(30);
/// vLLM closes a connection that has idled for 5 s, and a request that is sent just then is lost.
const KEEP_IDLE_FOR: Duration = Duration::from_secs(3);
/// The longest answer that is read whole, and the longest event of a stream.
pub(crate) const MAX_BYTES: usize = 16 << 20;

/// Why a call failed.
#[derive(Debug)]
pub struct Fault {
    /// The cause, with the server's own words if it gave any.
    pub message: String,
}

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Fault>;

impl Fault {
    /// A fault with this message.
    pub fn new(cause: impl Display) -> Self {
        Self { message: cause.to_string() }
    }

    /// Only the innermost of hyper's errors says what happened.
    pub(crate) fn of(error: &(dyn Error + 'static)) -> Self {
        error.source().map_or_else(|| Self::new(error), Self::of)
    }
}

/// The way to one server. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    /// The server.
    pub url: Url,
    pub(crate) authorization: Option<HeaderValue>,
    pool: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
}

impl Client {
    /// `key` goes with every call as a bearer token.
    pub fn new(url: Url, key: Option<&str>) -> Result<Self> {
        let authorization = key.map(|key| HeaderValue::try_from(format!("Bearer {}", key.trim()))).transpose();
        let authorization = authorization.map_err(|_| Fault::new("the API key has a control character"))?;

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(CONNECT_WITHIN));
        tcp.set_keepalive_interval(Some(CONNECT_WITHIN));
        tcp.set_tcp_user_timeout(Some(HOST_GONE_AFTER));
        tcp.set_connect_timeout(Some(CONNECT_WITHIN));
        let name = FixedServerNameResolver::new(url.server_name()?);
        let tls = HttpsConnectorBuilder::new().with_tls_config(kvfabric_discovery::tls::CLIENT.clone()).https_or_http();
        let connector = tls.with_server_name_resolver(name).enable_http1().wrap_connector(tcp);

        let mut pool = legacy::Client::builder(TokioExecutor::new());
        pool.pool_timer(TokioTimer::new()).pool_idle_timeout(KEEP_IDLE_FOR);
        Ok(Self { url, authorization, pool: pool.build(connector) })
    }

    /// The way to another server, with the same key.
    pub fn at(&self, url: Url) -> Result<Self> {
        Ok(Self { authorization: self.authorization.clone(), ..Self::new(url, None)? })
    }

    /// Sends a request that has only a path, and gives the answer whatever its status.
    pub(crate) async fn send(&self, request: Request<Bytes>) -> Result<Response<Incoming>> {
        let mut request = request.map(Full::new);
        *request.uri_mut() = self.url.join(request.uri())?;
        request.headers_mut().insert(header::HOST, self.url.host_header());
        if let Some(authorization) = &self.authorization {
            request.headers_mut().insert(header::AUTHORIZATION, authorization.clone());
        }
        self.pool.request(request).await.map_err(|error| Fault::of(&error))
    }

    /// A GET, or a POST if there is a body. Any status but 200 is a fault.
    pub async fn call(&self, path: &str, body: Option<&Value>) -> Result<Response<Incoming>> {
        succeeded(self.send(request(path, body)?).await?).await
    }

    /// Gets a JSON document.
    pub async fn get(&self, path: &str) -> Result<Value> {
        json(self.call(path, None).await?).await
    }

    /// Its address, and its cards of at least one model.
    pub async fn models(&self) -> Result<(SocketAddr, Vec<Value>)> {
        let answer = self.call("/v1/models", None).await?;
        let address = answer.extensions().get().map(HttpInfo::remote_addr);
        match (address, json(answer).await?["data"].as_array()) {
            (Some(address), Some(cards)) if cards.first().is_some_and(|card| card["id"].is_string()) => {
                Ok((address, cards.clone()))
            }
            _ => Err(Fault::new("it lists no model")),
        }
    }
}

pub(crate) fn request(path: &str, body: Option<&Value>) -> Result<Request<Bytes>> {
    let request = if body.is_some() { Request::post(path) } else { Request::get(path) };
    let body = body.map(Value::to_string).unwrap_or_default();
    request.header(header::CONTENT_TYPE, "application/json").body(body.into()).map_err(Fault::new)
}

pub(crate) async fn succeeded(answer: Response<Incoming>) -> Result<Response<Incoming>> {
    let status = answer.status();
    if status == StatusCode::OK {
        return Ok(answer);
    }
    let said = complaint(&json(answer).await.unwrap_or_default());
    Err(Fault::new(format!("status {status}{}", said.map_or(String::new(), |said| format!(": {said}")))))
}

pub(crate) async fn bytes(body: Incoming) -> Result<Bytes> {
    Ok(Limited::new(body, MAX_BYTES).collect().await.map_err(|error| Fault::of(&*error))?.to_bytes())
}

pub(crate) async fn json(answer: Response<Incoming>) -> Result<Value> {
    parse(&bytes(answer.into_body()).await?)
}

fn parse(bytes: &[u8]) -> Result<Value> {
    serde_json::from_slice(bytes).map_err(|error| Fault::new(format!("its answer is not JSON ({error})")))
}

fn complaint(answer: &Value) -> Option<String> {
    // SGLang's answer is the error itself.
    let error = if answer["object"] == "error" { answer } else { &answer["error"] };
    Some(format!("{:.1000}", error["message"].as_str().or(error.as_str())?))
}
