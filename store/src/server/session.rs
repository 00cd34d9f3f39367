//! One client's session: its requests come in order, and each is answered as soon as it can be.

use std::{sync::Arc, time::Duration};

use kvfabric::{
    HandoffId,
    transport::{Channel, Error, Greeting, Inbox, Outbox},
};
use tokio::{sync::mpsc, task::JoinSet};

use super::{Shared, moves, queries, ranks};
use crate::protocol::{PROTOCOL, Reply, Request, RequestId, VERSION};

const MAX_SESSIONS: usize = 16_384;
/// Of one session.
const MAX_UNDER_WAY: usize = 1024;
const QUEUED_REPLIES: usize = 64;

/// Answers one request.
#[derive(Clone)]
pub(super) struct Replier {
    id: RequestId,
    replies: mpsc::Sender<(RequestId, Reply)>,
}

impl Replier {
    pub(super) async fn send(&self, reply: Reply) {
        // Nobody listens once the session has ended.
        let _ = self.replies.send((self.id, reply)).await;
    }

    async fn end(self, outcome: Result<Reply, String>) {
        self.send(outcome.unwrap_or_else(Reply::Refused)).await;
    }
}

pub(super) async fn listen(shared: Arc<Shared>, mut guests: mpsc::Receiver<Greeting>) {
    let mut sessions = JoinSet::new();
    while let Some(greeting) = guests.recv().await {
        while sessions.try_join_next().is_some() {}
        if sessions.len() < MAX_SESSIONS {
            sessions.spawn(attend(shared.clone(), greeting));
        } else {
            greeting.session.close(&format!("it has {MAX_SESSIONS} clients, which is the limit"));
        }
    }
}

async fn attend(shared: Arc<Shared>, greeting: Greeting) {
    let session = greeting.session.clone();
    let Channel { outbox, inbox } = match greeting.answer(PROTOCOL, VERSION).await {
        Ok((channel, _)) => channel,
        Err(error) => return tracing::warn!("a client was turned away: {error}"),
    };
    let (replies, queue) = mpsc::channel(QUEUED_REPLIES);
    let ended = tokio::select! {
        ended = write(&shared, outbox, queue) => ended,
        ended = read(&shared, inbox, replies) => ended,
    };
    session.close(&ended.err().map(|error| error.to_string()).unwrap_or_default());
}

async fn write(
    shared: &Shared,
    mut outbox: Outbox,
    mut queue: mpsc::Receiver<(RequestId, Reply)>,
) -> Result<(), Error> {
    outbox.send(&shared.welcome).await?;
    while let Some(reply) = queue.recv().await {
        outbox.send(&reply).await?;
    }
    Ok(())
}

async fn read(shared: &Arc<Shared>, mut inbox: Inbox, replies: mpsc::Sender<(RequestId, Reply)>) -> Result<(), Error> {
    let mut under_way = JoinSet::new();
    loop {
        let (id, request) = inbox.receive().await?;
        let replier = Replier { id, replies: replies.clone() };
        while under_way.try_join_next().is_some() {}
        match request {
            Request::LookUp(query) => replier.end(queries::look_up(shared, &query).map(Reply::Found)).await,
            Request::Pin(query, seconds) => {
                replier.end(queries::pin(shared, &query, Duration::from_secs(seconds.into())).map(Reply::Found)).await;
            }
            _ if under_way.len() >= MAX_UNDER_WAY => {
                replier.end(Err(format!("{MAX_UNDER_WAY} of this client's requests are under way already"))).await;
            }
            request => drop(under_way.spawn(serve(shared.clone(), request, replier))),
        }
    }
}

/// For the requests that take time.
async fn serve(shared: Arc<Shared>, request: Request, replier: Replier) {
    let id = HandoffId(replier.id);
    let outcome = match request {
        Request::Join(node) => ranks::join(&shared, node).await.map(|()| Reply::Done),
        Request::Prefetch(query) => match queries::prefetch(&shared, &query) {
            Ok((holdings, reading)) => {
                replier.send(Reply::Found(holdings)).await;
                return reading.await;
            }
            Err(why) => Err(why),
        },
        Request::Get(request) => match moves::check(&shared, request) {
            Ok(get) => return moves::get(&shared, id, get).await,
            Err(why) => Err(why),
        },
        Request::Put(request) => match moves::check(&shared, request) {
            Ok(put) => moves::put(&shared, id, put, &replier).await,
            Err(why) => Err(why),
        },
        Request::LookUp(_) | Request::Pin(..) => return,
    };
    replier.end(outcome).await;
}
