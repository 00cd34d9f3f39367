//! Lists in etcd. Each of our workers and stores has a key there, under a lease that it keeps alive.
//!
//! This uses etcd's JSON gateway, since the gRPC clients need `protoc` to build. etcd only tells routers whom to dial.
//! Sessions do not depend on it, so a cluster serves on while it is down.

use std::{
    collections::HashSet,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Value, json};
use ureq::tls::TlsConfig;

use crate::{Log, Member};

const LEASE_SECONDS: u64 = 5;
const RENEW_EVERY: Duration = Duration::from_secs(1);
const LIST_EVERY: Duration = Duration::from_millis(500);
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
/// etcd hashes a password slowly, on purpose.
const LOG_IN_WITHIN: Duration = Duration::from_secs(3);

/// A client of etcd's servers.
#[derive(Clone)]
pub struct Etcd {
    /// The one that answered last comes first.
    urls: Vec<String>,
    agent: ureq::Agent,
    credentials: Option<Value>,
    token: Option<String>,
    failing: bool,
    log: Log,
}

/// Dropping it takes the process off the list.
pub struct Listing {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

/// Why a call to one of etcd's servers failed.
enum Fault {
    Silent(ureq::Error),
    /// With its words.
    Refused(String),
}

impl Etcd {
    pub(crate) fn new(urls: Vec<String>, tls: TlsConfig, credentials: Option<Value>, log: Log) -> Self {
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.tls_config(tls).build().into();
        Self { urls, agent, credentials, token: None, failing: false, log }
    }

    /// Keeps `address` listed under `prefix`, and lists it again whenever etcd has lost it.
    pub fn enlist(mut self, prefix: String, address: String) -> Listing {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut lease = None;
            loop {
                if let Some(kept) = self.keep(&prefix, &address, lease.as_ref()) {
                    lease = Some(kept);
                }
                if stopped.recv_timeout(RENEW_EVERY) != Err(RecvTimeoutError::Timeout) {
                    return drop(lease.map(|lease| self.call("lease/revoke", &json!({ "ID": lease }))));
                }
            }
        });
        Listing { stop, thread: Some(thread) }
    }

    /// Passes on the members under a prefix twice a second, while etcd answers, until `publish` says false.
    pub(crate) fn watch<M: Member>(mut self, prefix: String, publish: impl Fn(Vec<M>) -> bool + Send + 'static) {
        let mut refused = HashSet::new();
        let log = self.log.clone();
        let mut members = move |values: Vec<String>| {
            refused.retain(|value| values.contains(value));
            let mut members = Vec::new();
            for value in values {
                // A worker lists itself as a document, and an operator writes the address alone.
                let document: Value = serde_json::from_str(&value).unwrap_or_default();
                match M::parse(document["address"].as_str().unwrap_or(&value)) {
                    Ok(member) => members.push(member),
                    Err(cure) if refused.insert(value.clone()) => {
                        log(&format!("The value {value:.100} in etcd is left out; {cure}"));
                    }
                    Err(_) => {}
                }
            }
            members
        };
        thread::spawn(move || {
            while self.values(&prefix).map(&mut members).is_none_or(&publish) {
                thread::sleep(LIST_EVERY);
            }
        });
    }

    fn keep(&mut self, prefix: &str, address: &str, lease: Option<&Value>) -> Option<Value> {
        // The answer for a lease that has ended has no time to live.
        if let Some(lease) = lease
            && !self.call("lease/keepalive", &json!({ "ID": lease }))?["result"]["TTL"].is_null()
        {
            return Some(lease.clone());
        }
        let lease = self.call("lease/grant", &json!({ "TTL": LEASE_SECONDS }))?.get("ID")?.clone();
        let key = format!("{prefix}{address}");
        let value = json!({ "version": 1, "address": address });
        let entry = json!({ "key": BASE64.encode(key), "value": BASE64.encode(value.to_string()), "lease": lease });
        self.call("kv/put", &entry).map(|_| lease)
    }

    fn values(&mut self, prefix: &str) -> Option<Vec<String>> {
        // The first key past all with the prefix. No byte of UTF-8 is 255.
        let mut end = prefix.as_bytes().to_vec();
        *end.last_mut()? += 1;
        let range = json!({ "key": BASE64.encode(prefix), "range_end": BASE64.encode(end) });
        let value = |entry: &Value| String::from_utf8(BASE64.decode(entry["value"].as_str()?).ok()?).ok();
        Some(self.call("kv/range", &range)?["kvs"].as_array().into_iter().flatten().filter_map(value).collect())
    }

    /// Tries each server. It says when etcd stops answering, and when it answers again.
    fn call(&mut self, method: &str, request: &Value) -> Option<Value> {
        let mut fault = String::new();
        for _ in 0..self.urls.len() {
            match self.post_as_user(method, request) {
                Ok(answer) => {
                    if std::mem::take(&mut self.failing) {
                        (self.log)(&format!("etcd at {} answers again", self.urls[0]));
                    }
                    return Some(answer);
                }
                Err(Fault::Silent(error)) => fault = format!("etcd at {} does not answer ({error})", self.urls[0]),
                Err(Fault::Refused(said)) => fault = format!("etcd at {} refuses ({said})", self.urls[0]),
            }
            self.urls.rotate_left(1);
        }
        if !std::mem::replace(&mut self.failing, true) {
            (self.log)(&format!("{fault}; until that ends, nobody can join through it"));
        }
        None
    }

    /// It logs in only once etcd has refused a call, since a token expires, and an etcd without passwords gives none.
    fn post_as_user(&mut self, method: &str, request: &Value) -> Result<Value, Fault> {
        let answer = self.post(method, request, ANSWER_WITHIN);
        let (Err(Fault::Refused(_)), Some(credentials)) = (&answer, &self.credentials) else { return answer };
        self.token = None;
        self.token = self.post("auth/authenticate", credentials, LOG_IN_WITHIN)?["token"].as_str().map(Into::into);
        self.post(method, request, ANSWER_WITHIN)
    }

    fn post(&self, method: &str, request: &Value, patience: Duration) -> Result<Value, Fault> {
        let mut post = self.agent.post(format!("{}/v3/{method}", self.urls[0]));
        if let Some(token) = &self.token {
            post = post.header("authorization", token);
        }
        let post = post.config().timeout_global(Some(patience)).build();
        let mut response = post.send(request.to_string()).map_err(Fault::Silent)?;
        let text = response.body_mut().read_to_string().map_err(Fault::Silent)?;
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        if answer.get("header").or(answer["result"].get("header")).is_some() {
            return Ok(answer);
        }
        let said = answer["message"].as_str().unwrap_or(text.trim());
        Err(Fault::Refused(format!("status {}: {said:.200}", response.status())))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        self.thread.take().map(JoinHandle::join);
    }
}
