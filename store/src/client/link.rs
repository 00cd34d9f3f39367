//! The sessions with one store: requests on its own, and hand-offs on the fabric's.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use kvfabric::{
    HandoffId, Peer,
    transport::{self, Channel, Inbox, Outbox},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::members::Side;
use crate::{
    Error,
    protocol::{PROTOCOL, Reply, Request, RequestId, VERSION, Welcome},
};

type Queue = mpsc::UnboundedReceiver<(RequestId, Request)>;

pub(super) struct Link {
    pub(super) address: SocketAddr,
    pub(super) welcome: Welcome,
    /// None in a client that only looks up.
    pub(super) peer: Option<Peer>,
    /// A look-up has waited for it in vain, and it has said nothing since.
    pub(super) is_late: AtomicBool,
    /// What puts have landed, by which their pace may grow.
    pub(super) saved_bytes: AtomicUsize,
    requests: mpsc::UnboundedSender<(RequestId, Request)>,
    /// None once the session has ended.
    calls: Mutex<Option<HashMap<RequestId, mpsc::UnboundedSender<Reply>>>>,
}

/// A request that has left. Dropping it drops its answers.
pub(super) struct Call<'a> {
    link: &'a Link,
    id: RequestId,
    replies: mpsc::UnboundedReceiver<Reply>,
}

impl Link {
    /// The link works while the returned future runs, which ends with the reason why it no longer does.
    pub(super) async fn open(
        side: &Side,
        addresses: &[SocketAddr],
    ) -> Result<(Arc<Self>, impl Future<Output = String> + use<>), String> {
        let meet = async {
            let session = side.endpoint.connect_any(addresses).await?;
            let (mut channel, _) = session.greet(PROTOCOL, VERSION).await?;
            let welcome: Welcome = channel.inbox.receive().await?;
            let mut peer = None;
            let mut joined = Reply::Done;
            if let Some(fabric) = &side.fabric {
                peer = Some(fabric.connect(session.peer_address()).await?);
                channel.outbox.send(&(RequestId::MIN, Request::Join(fabric.node()))).await?;
                (_, joined) = channel.inbox.receive::<(RequestId, Reply)>().await?;
            }
            Ok::<_, kvfabric::Error>((session, channel, welcome, peer, joined))
        };
        let (session, Channel { outbox, inbox }, welcome, peer, joined) = meet.await.map_err(|it| it.to_string())?;
        if let Reply::Refused(why) = joined {
            return Err(format!("it refuses: {why:.300}"));
        }
        let (requests, queue) = mpsc::unbounded_channel();
        let link = Arc::new(Self {
            address: session.peer_address(),
            welcome,
            peer,
            is_late: AtomicBool::new(false),
            saved_bytes: AtomicUsize::new(0),
            requests,
            calls: Mutex::new(Some(HashMap::new())),
        });
        Ok((link.clone(), async move {
            let why = link.run(outbox, inbox, queue).await;
            *link.calls.lock() = None;
            session.close("");
            why
        }))
    }

    async fn run(&self, mut outbox: Outbox, mut inbox: Inbox, mut queue: Queue) -> String {
        let write = async {
            while let Some(request) = queue.recv().await {
                outbox.send(&request).await?;
            }
            Ok::<_, transport::Error>(())
        };
        let read = async {
            loop {
                let (id, reply): (RequestId, Reply) = match inbox.receive().await {
                    Ok(message) => message,
                    Err(error) => return error,
                };
                self.is_late.store(false, Relaxed);
                if let Some(call) = self.calls.lock().as_ref().and_then(|calls| calls.get(&id)) {
                    let _ = call.send(reply);
                }
            }
        };
        let peer_is_gone = async {
            match &self.peer {
                Some(peer) => peer.closed().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Err(error) = write => error.to_string(),
            error = read => error.to_string(),
            error = peer_is_gone => error.to_string(),
        }
    }

    pub(super) fn call(&self, request: Request) -> Result<Call<'_>, Error> {
        if self.is_late.load(Relaxed) {
            return Err(self.miss("it is late with an earlier answer"));
        }
        let id = fastrand::u128(1..);
        let (sender, replies) = mpsc::unbounded_channel();
        self.calls.lock().as_mut().ok_or_else(|| self.miss("it is gone"))?.insert(id, sender);
        let _ = self.requests.send((id, request));
        Ok(Call { link: self, id, replies })
    }

    pub(super) fn miss(&self, why: impl std::fmt::Display) -> Error {
        Error::Miss(format!("the store at {}: {why:.300}", self.address))
    }

    /// A hand-off's failure, without the id that the user has never seen.
    pub(super) fn miss_from(&self, error: kvfabric::Error) -> Error {
        match error {
            kvfabric::Error::Aborted { reason, .. } | kvfabric::Error::Declined { reason, .. } => self.miss(reason),
            kvfabric::Error::Deadline { .. } => self.miss("it took too long"),
            other => self.miss(other),
        }
    }
}

impl Call<'_> {
    pub(super) fn handoff(&self) -> HandoffId {
        HandoffId(self.id)
    }

    /// A refusal is an error. Dropping the future loses nothing.
    pub(super) async fn reply(&mut self) -> Result<Reply, Error> {
        match self.replies.recv().await {
            Some(Reply::Refused(why)) => Err(self.link.miss(why)),
            Some(reply) => Ok(reply),
            None => Err(self.link.miss("it is gone")),
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if let Some(calls) = &mut *self.link.calls.lock() {
            calls.remove(&self.id);
        }
    }
}
