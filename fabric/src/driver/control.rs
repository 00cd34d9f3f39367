//! The task that carries one session's control messages, from its first hand-off to its end.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::mpsc, time::timeout};

use super::{Connection, Core, batches::Request, loan::Hold, region_table::RegionSet, supervisor::RailSupervisor};
use crate::{
    HandoffId,
    protocol::{Message, RailId},
    transport::{Channel, Error, Inbox, Lane, Outbox, Reach, Session},
};

/// How long the last messages, which may hold a commit, get to reach a peer that is slow to acknowledge them.
pub(super) const FAREWELL: Duration = Duration::from_secs(1);
/// How long a send's end waits for its commit to leave. It takes that long only if the path is blocked.
const DEPARTURE: Duration = Duration::from_millis(100);

pub(super) struct Outgoing {
    pub(super) message: Message,
    pub(super) departure: Option<Arc<Departure>>,
}

/// Holds a send's success back until its commit has left, since its user may end the process as soon as it hears.
pub(super) struct Departure(Mutex<Option<Arc<Hold>>>);

impl Departure {
    pub(super) fn new(hold: Option<Arc<Hold>>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(hold)))
    }

    pub(super) fn has_left(&self) {
        let hold = self.0.lock().take();
        drop(hold);
    }

    fn is_awaited(&self) -> bool {
        self.0.lock().is_some()
    }
}

/// What a session's set-up hands over.
pub(super) struct Opened {
    /// One for each of the supervisor's rails, if that has opened.
    pub(super) lanes: Vec<Option<Box<dyn Lane>>>,
    /// What they were opened with.
    pub(super) regions: Arc<RegionSet>,
    pub(super) control: Channel,
    /// Protocol 1.0 has none for a lone rail.
    pub(super) reopenings: Option<Channel>,
    pub(super) failures: mpsc::UnboundedReceiver<(RailId, Error)>,
}

/// Enters the peer in the core and starts its lanes. The session lasts while the returned future runs.
pub(super) fn start(supervisor: RailSupervisor, opened: Opened) -> impl Future<Output = ()> {
    let Opened { lanes, regions, control: Channel { outbox, inbox }, reopenings, mut failures } = opened;
    let core = supervisor.core.clone();
    let connection = supervisor.connection.clone();
    let session = supervisor.session.clone();
    let (control, queue) = mpsc::unbounded_channel();
    core.add(connection.clone(), control);
    let mut lanes = lanes.into_iter().enumerate().filter_map(|(place, lane)| Some((place, lane?)));
    if let Err(error) =
        lanes.try_for_each(|(place, lane)| supervisor.start(place, place as RailId, lane, &regions).map(drop))
    {
        core.end(&connection, &error.to_string());
    }
    async move {
        let writing = tokio::spawn(write(session.clone(), outbox, queue));
        let broken = tokio::select! {
            // A peer that commits and leaves closes its lanes too. Its commit must be heard first.
            biased;
            _ = connection.ended() => None,
            error = read(inbox, &core, &connection) => Some(error),
            error = hear_failures(&mut failures, &core, &connection) => Some(error),
            error = supervisor.run(reopenings) => Some(error),
        };
        // A peer that our lane has refused hangs up, and that may be heard before the refusal is.
        let broken = broken.map(|error| queued_refusal(&mut failures).unwrap_or(error));
        broken.iter().for_each(|error| core.end(&connection, &error.to_string()));
        let _ = timeout(FAREWELL, writing).await;

        // CUDA forbids freeing memory that a peer still maps, so the side that leaves waits until the other has let go.
        let is_mapped = supervisor.configs[0].transport.reach() == Reach::Device;
        drop(supervisor);
        let let_go = async {
            while failures.recv().await.is_some() {}
            if broken.is_none() {
                session.closed().await;
            }
        };
        if is_mapped {
            let _ = timeout(FAREWELL, let_go).await;
        }
        session.close("");
        // The runtime may end with this task, so the connection gets its turn to send the close first.
        tokio::task::yield_now().await;
    }
}

async fn hear_failures(
    failures: &mut mpsc::UnboundedReceiver<(RailId, Error)>,
    core: &Core,
    connection: &Connection,
) -> Error {
    loop {
        let (rail, error) = failures.recv().await.expect("the supervisor holds a sender");
        if let Err(error) = core.with(|machine, now| machine.sends.rail_failed(connection.id, rail, error, now)) {
            return error;
        }
    }
}

fn queued_refusal(failures: &mut mpsc::UnboundedReceiver<(RailId, Error)>) -> Option<Error> {
    let queued = std::iter::from_fn(|| failures.try_recv().ok());
    queued.map(|(_, error)| error).find(|error| matches!(error, Error::Protocol(_)))
}

async fn read(mut inbox: Inbox, core: &Arc<Core>, connection: &Connection) -> Error {
    loop {
        if let Err(error) = inbox.receive().await.and_then(|message| hear(message, core, connection)) {
            return error;
        }
    }
}

fn hear(message: Message, core: &Arc<Core>, connection: &Connection) -> Result<(), Error> {
    let peer = connection.id;
    match message {
        Message::Write { batch, fence, places, within_us } => {
            let within = Duration::from_micros(within_us);
            Request { peer, batch: HandoffId(batch), fence: HandoffId(fence), places, within }.answer(core);
        }
        Message::Reopen { place } => connection.rails.ask_to_reopen(place),
        message => core.with(|machine, now| machine.on_message(peer, message, now))?,
    }
    Ok(())
}

/// A failure to write means that the session is gone, which the reader reports.
async fn write(
    session: Session,
    mut outbox: Outbox,
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
) -> Result<(), Error> {
    let mut outgoing = Vec::new();
    while queue.recv_many(&mut outgoing, usize::MAX).await > 0 {
        let departures: Vec<_> = outgoing.iter_mut().filter_map(|outgoing| outgoing.departure.take()).collect();
        let messages: Vec<_> = std::mem::take(&mut outgoing).into_iter().map(|outgoing| outgoing.message).collect();
        let began = Instant::now();
        let is_awaited = || departures.iter().any(|departure| departure.is_awaited()) && began.elapsed() < DEPARTURE;
        session.see_off(&mut outbox, &messages, is_awaited).await?;
    }
    outbox.flush_and_end().await;
    Ok(())
}
