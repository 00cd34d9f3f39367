//! JSON messages between a router and a worker, over a session that has proved the cluster key.

use kvfabric::transport::{Channel, Error, Inbox, Outbox, Session};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::mpsc::UnboundedReceiver;

/// Within a major version, messages may only gain fields that have a default.
const VERSION: [u32; 2] = [1, 0];

pub(crate) struct Wire {
    session: Session,
    channel: Channel,
}

impl Wire {
    pub(crate) async fn open(session: Session) -> Result<Self, Error> {
        Ok(Self { channel: session.greet("cluster", VERSION).await?.0, session })
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        receive(&mut self.channel.inbox).await
    }

    pub(crate) fn close(self, reason: &str) {
        self.session.close(reason);
    }

    /// Sends what is queued and passes on what comes, until the session fails, or the queue has ended and is delivered.
    pub(crate) async fn run<Out: Serialize, In: DeserializeOwned>(
        self,
        mut queue: UnboundedReceiver<Out>,
        mut on_message: impl FnMut(In),
    ) -> Error {
        let Channel { mut outbox, mut inbox } = self.channel;
        let sending = async {
            while let Some(message) = queue.recv().await {
                if let Err(error) = send(&mut outbox, message).await {
                    return error;
                }
            }
            outbox.flush_and_end().await;
            Error::Closed("it has stopped".into())
        };
        let receiving = async {
            loop {
                match receive(&mut inbox).await {
                    Ok(message) => on_message(message),
                    Err(error) => return error,
                }
            }
        };
        let error = tokio::select! {
            error = sending => error,
            error = receiving => error,
        };
        self.session.close(&error.to_string());
        error
    }
}

async fn send(outbox: &mut Outbox, message: impl Serialize) -> Result<(), Error> {
    outbox.send(&serde_json::to_string(&message).map_err(|error| Error::Invalid(error.to_string()))?).await
}

async fn receive<T: DeserializeOwned>(inbox: &mut Inbox) -> Result<T, Error> {
    let text: String = inbox.receive().await?;
    serde_json::from_str(&text).map_err(|error| Error::Protocol(format!("a message is malformed ({error})")))
}
