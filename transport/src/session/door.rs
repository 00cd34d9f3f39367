//! Lets in the dialers that prove the key, without letting the others keep them waiting.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use tokio::task::{AbortHandle, JoinSet};

use super::{Key, Role, Session, canonical, lost, tuning};
use crate::Error;

/// Past this many unproven dialers, a new one must first echo a token, so that a forged address costs no memory.
const CALM: usize = 64;
/// Past this many, the oldest from the most crowded address is dropped to make room.
const MOST: usize = 1024;

#[derive(Debug)]
pub(super) struct Door {
    listener: quinn::Endpoint,
    server: quinn::ServerConfig,
    key: Key,
    timeout: Duration,
    greetings: JoinSet<Result<Session, Error>>,
    /// Oldest first.
    unproven: Vec<(IpAddr, AbortHandle)>,
}

impl Door {
    pub(super) fn new(listener: quinn::Endpoint, server: quinn::ServerConfig, key: Key, timeout: Duration) -> Self {
        Self { listener, server, key, timeout, greetings: JoinSet::new(), unproven: Vec::new() }
    }

    pub(super) async fn next(&mut self) -> Option<Result<Session, Error>> {
        loop {
            tokio::select! {
                biased;
                Some(greeted) = self.greetings.join_next() => {
                    if let Ok(outcome) = greeted {
                        return Some(outcome);
                    }
                }
                incoming = self.listener.accept() => self.greet(incoming?),
            }
        }
    }

    fn greet(&mut self, incoming: quinn::Incoming) {
        self.unproven.retain(|(_, greeting)| !greeting.is_finished());
        if self.unproven.len() >= CALM && !incoming.remote_address_validated() {
            return drop(incoming.retry());
        }
        if self.unproven.len() >= MOST {
            self.make_room();
        }
        let from = canonical(incoming.remote_address());
        let Some(local_ip) = incoming.local_ip().or(self.listener.local_addr().ok().map(|ours| ours.ip())) else {
            return;
        };
        let (mut server, key, timeout) = (self.server.clone(), self.key.clone(), self.timeout);
        server.transport_config(tuning::transport(Role::Listener, from, timeout));
        let handshake = async move {
            let connection = incoming.accept_with(Arc::new(server)).map_err(lost)?.await.map_err(lost)?;
            Session::new(connection, Role::Listener, local_ip.to_canonical()).admit(&key).await
        };
        let in_time =
            async move { tokio::time::timeout(timeout, handshake).await.map_err(|_| Error::NoAnswer(from, timeout))? };
        self.unproven.push((from.ip(), self.greetings.spawn(in_time)));
    }

    fn make_room(&mut self) {
        let mut crowds = HashMap::<IpAddr, usize>::new();
        self.unproven.iter().for_each(|(ip, _)| *crowds.entry(*ip).or_default() += 1);
        if let Some(oldest) = (0..self.unproven.len()).rev().max_by_key(|&at| crowds[&self.unproven[at].0]) {
            self.unproven.remove(oldest).1.abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Endpoint, tls},
        *,
    };

    const PATIENCE: Duration = Duration::from_secs(120);

    fn listener() -> Endpoint {
        Endpoint::new(Some(([127, 0, 0, 1], 0).into()), Key::new([7; 32]).ok(), PATIENCE).unwrap()
    }

    /// It completes the TLS handshake, which needs no key.
    fn strangers(ip: [u8; 4]) -> quinn::Endpoint {
        let (mut endpoint, mut client) = (quinn::Endpoint::client((ip, 0).into()).unwrap(), tls::client().unwrap());
        client.transport_config(tuning::transport(Role::Dialer, (ip, 0).into(), PATIENCE));
        endpoint.set_default_client_config(client);
        endpoint
    }

    #[tokio::test]
    async fn silent_dialers_crowd_out_only_each_other() {
        let listener = listener();
        let (address, crowd) = (listener.local_address().unwrap(), strangers([127, 0, 0, 1]));
        let dial = async {
            let slow = strangers([127, 0, 0, 2]).connect(address, tls::SERVER_NAME).unwrap().await.unwrap();
            let mut silent = Vec::new();
            for _ in 0..MOST + 10 {
                silent.push(crowd.connect(address, tls::SERVER_NAME).unwrap().await.unwrap());
            }
            let member = listener.connect(address).await;
            silent[0].closed().await;
            assert!(slow.close_reason().is_none() && silent[MOST].close_reason().is_none());
            member
        };
        let (dialed, accepted) = tokio::join!(dial, listener.accept());
        assert!(dialed.is_ok() && accepted.unwrap().is_ok());
    }

    #[tokio::test]
    async fn a_dialer_without_the_key_hears_not_one_byte() {
        let listener = listener();
        let dial = async {
            let dialing = strangers([127, 0, 0, 1]).connect(listener.local_address().unwrap(), tls::SERVER_NAME);
            let connection = dialing.unwrap().await.unwrap();
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            send.write_all(&[0; 33]).await.unwrap();
            (receive.read(&mut [0; 64]).await.ok().flatten(), connection.accept_bi().await.is_ok())
        };
        let (heard, accepted) = tokio::join!(dial, listener.accept());
        assert!(heard == (None, false) && matches!(accepted, Some(Err(Error::WrongKey(_)))));
    }
}
