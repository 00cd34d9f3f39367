//! Sessions with the routers that place jobs here.

use std::{collections::HashMap, time::Duration};

use kvfabric::transport::{Endpoint, Error, Session};
use kvfabric_command::output;
use tokio::{
    sync::{
        mpsc::{UnboundedSender, unbounded_channel},
        oneshot,
    },
    task::JoinSet,
};

use super::{
    input::{Input, Inputs},
    job::Job,
};
use crate::{
    Wire,
    messages::{Event, Update},
};

/// Routers past this many are turned away.
const MAX_SESSIONS: usize = 1024;
const GOODBYE: Duration = Duration::from_secs(2);

pub(super) type RouterId = u64;

pub(super) struct Router {
    events: UnboundedSender<Event>,
    /// Ready once the session has ended.
    ended: oneshot::Receiver<()>,
    assignments: u64,
}

#[derive(Default)]
pub(super) struct Routers(HashMap<RouterId, Router>);

impl Routers {
    pub(super) fn add(&mut self, id: RouterId, router: Router) {
        self.0.insert(id, router);
    }

    pub(super) fn remove(&mut self, id: RouterId) {
        self.0.remove(&id);
    }

    pub(super) fn count_assignment(&mut self, id: RouterId) {
        self.0.entry(id).and_modify(|router| router.assignments += 1);
    }

    pub(super) fn tell(&self, id: RouterId, event: Event) {
        self.0.get(&id).map(|router| router.events.send(event));
    }

    pub(super) fn update(&self, job: &Job, update: Update) {
        self.tell(job.router, Event::Job(job.id, update));
    }

    /// `event` gets the number of assignments that have come from each.
    pub(super) fn tell_all(&self, event: impl Fn(u64) -> Event) {
        self.0.values().for_each(|router| drop(router.events.send(event(router.assignments))));
    }

    /// Waits until each has all that it was told.
    pub(super) async fn close(&mut self) {
        let ends = Vec::from_iter(self.0.drain().map(|(_, router)| router.ended));
        let all = async {
            for ended in ends {
                let _ = ended.await;
            }
        };
        let _ = tokio::time::timeout(GOODBYE, all).await;
    }
}

pub(super) async fn listen(endpoint: Endpoint, inputs: Inputs) {
    let mut sessions = JoinSet::new();
    for id in 0.. {
        let Some(session) = endpoint.accept().await else { return };
        while sessions.try_join_next().is_some() {}
        if sessions.len() < MAX_SESSIONS {
            sessions.spawn(attend(id, session, inputs.clone()));
        }
    }
}

async fn attend(id: RouterId, session: Result<Session, Error>, inputs: Inputs) {
    let wire = match async { Wire::open(session?).await }.await {
        Ok(wire) => wire,
        // A router that dialled during the cold start has given up and dialled again.
        Err(Error::NoAnswer(..) | Error::Closed(_)) => return,
        Err(error) => return output::progress(&format!("A router was turned away: {error}")),
    };
    let ((events, queue), (_running, ended)) = (unbounded_channel(), oneshot::channel());
    inputs.send(Input::RouterJoined(id, Router { events, ended, assignments: 0 }));
    wire.run(queue, |order| inputs.send(Input::Order(id, order))).await;
    inputs.send(Input::RouterLeft(id));
}
