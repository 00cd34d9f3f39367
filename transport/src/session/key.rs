//! The cluster key, and the proof that a peer holds it.

use std::fmt;

use ring::{
    hmac,
    rand::{SecureRandom, SystemRandom},
};

use super::{Role, Session, read_exact, unwritable};
use crate::Error;

const MIN_KEY_BYTES: usize = 16;
/// The QUIC close code with which a listener turns a dialer away.
const WRONG_KEY: u32 = 1;

/// The secret that all members of a cluster share.
#[derive(Clone)]
pub struct Key {
    own: hmac::Key,
    /// Accepted from dialers too.
    other: Option<hmac::Key>,
}

impl Key {
    /// A key from at least 16 secret bytes. They should be random: whoever is dialled can test guesses offline.
    pub fn new(secret: impl AsRef<[u8]>) -> Result<Self, Error> {
        let len = secret.as_ref().len();
        if len < MIN_KEY_BYTES {
            let cure = "make one with `openssl rand -hex 32`";
            return Err(Error::Invalid(format!("the cluster key has {len} bytes, but needs {MIN_KEY_BYTES}; {cure}")));
        }
        Ok(Self { own: hmac::Key::new(hmac::HMAC_SHA256, secret.as_ref()), other: None })
    }

    /// Lets dialers with `other` in too. This side still dials with its own key.
    ///
    /// To change a key without a stop, go through the cluster three times: accept the new key too, then swap the two,
    /// and then drop the old one.
    #[must_use]
    pub fn also_accepting(self, other: Self) -> Self {
        Self { other: Some(other.own), ..self }
    }

    /// The key of a process that was given none. It is no secret, so such a process keeps to loopback.
    pub(super) fn none() -> Self {
        Self { own: hmac::Key::new(hmac::HMAC_SHA256, b""), other: None }
    }

    /// A key for another purpose, which reveals nothing of this one.
    pub(super) fn derive(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&self.own, format!("derive {purpose}").as_bytes())
    }

    /// Proves the key to the peer and checks the peer's proof. The dialer goes first, so a listener tells a stranger
    /// nothing. Each proof signs the TLS session's exported secret, so it is worthless in any other session, and a
    /// relay between two TLS sessions cannot pass it on.
    pub(super) async fn authenticate(&self, session: &Session) -> Result<(), Error> {
        let transcript = |role: Role| {
            let mut secret = [0; 32];
            let exported = session.connection.export_keying_material(&mut secret, b"EXPORTER-kvfabric", &[role as u8]);
            exported.map(|()| secret).map_err(|_| Error::Protocol("its TLS session exports no secret".into()))
        };
        let other = if session.role == Role::Dialer { Role::Listener } else { Role::Dialer };
        let ours = transcript(session.role)?;
        let expected = transcript(other)?;
        let wrong_key = Error::WrongKey(session.peer_address());

        let (mut send, mut receive) = session.stream().await?;
        if session.role == Role::Dialer {
            send.write_all(hmac::sign(&self.own, &ours).as_ref()).await.map_err(unwritable)?;
        }
        let mut theirs = [0; 32];
        if let Err(error) = read_exact(&mut receive, &mut theirs).await {
            let turned_away = matches!(session.connection.close_reason(),
                Some(quinn::ConnectionError::ApplicationClosed(close)) if close.error_code == WRONG_KEY.into());
            return Err(if turned_away { wrong_key } else { error });
        }
        // A listener answers with the key that the dialer has proved.
        let mut accepted =
            [&self.own].into_iter().chain(self.other.as_ref().filter(|_| session.role == Role::Listener));
        let Some(proved) = accepted.find(|key| hmac::verify(key, &expected, &theirs).is_ok()) else {
            session.connection.close(WRONG_KEY.into(), b"");
            return Err(wrong_key);
        };
        if session.role == Role::Listener {
            send.write_all(hmac::sign(proved, &ours).as_ref()).await.map_err(unwritable)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| Error::Io("the system gives no random numbers".into()))?;
    Ok(bytes)
}
