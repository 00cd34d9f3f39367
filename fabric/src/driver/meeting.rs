//! From an authenticated session to a peer: dialling, listening, and settling on one session and one lane.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
    time::timeout,
};

use super::{
    Connection, Core,
    choice::{Chooser, Chosen, Opened},
    control::{self, FAREWELL},
    greeting::{Details, Hello, NodeId, VERSION},
    peer_table::PeerTable,
    rail_table::RailTable,
    region_table::RegionSet,
    supervisor::RailSupervisor,
};
use crate::{
    Cache, Coding, DType, Error, Layout, Options,
    protocol::{PeerId, Shape, Terms},
    transport::{self, Channel, Endpoint, Greeting, Role, Session},
};

const PROTOCOL: &str = "hand-off";
/// The longest that two sides may take to settle, with every lane tried.
const SET_UP: Duration = Duration::from_secs(60);
/// How long a dialer waits for the session that beat its own, before it dials again.
const REDIAL: Duration = Duration::from_millis(200);
/// The most dialers that have proved the key and are not peers yet. More are turned away.
const MOST_SET_UPS: usize = 1024;
/// How many of them open their lanes at once. The others wait, so that a crowd does not run a lane's time-out down.
const OPENING_AT_ONCE: usize = 16;

/// Where a store's fabric passes on the dialers that speak another protocol.
pub(crate) type Guests = mpsc::Sender<Greeting>;

pub(crate) struct Host {
    pub(crate) core: Arc<Core>,
    pub(crate) endpoint: Endpoint,
    pub(crate) node: NodeId,
    pub(crate) options: Options,
    /// Only a store has them. It has no shape of its own, and takes on that of each peer.
    guests: Option<Guests>,
    opening: Semaphore,
    pub(crate) peers: PeerTable,
    sessions: Mutex<JoinSet<()>>,
    next_peer: AtomicU64,
}

/// What two sides have told each other. A peer of version 1.0 gives no details.
struct Introductions {
    ours: Hello,
    shape: Shape,
    theirs: Hello,
    details: Option<Details>,
}

enum Met {
    New(Arc<Connection>),
    /// The two fabrics have another session already.
    Duplicate(NodeId),
}

impl Host {
    /// It must be built inside the runtime.
    pub(super) fn new(cache: Cache, options: Options, guests: Option<Guests>) -> Result<Self, Error> {
        options.validate()?;
        let mut node = [0; 16];
        getrandom::fill(&mut node).map_err(|error| transport::Error::Io(error.to_string()))?;
        Ok(Self {
            endpoint: Endpoint::new(options.listen, options.key.clone(), options.peer_timeout)?,
            node: NodeId::from_le_bytes(node),
            options,
            guests,
            opening: Semaphore::new(OPENING_AT_ONCE),
            core: Arc::new(Core::new(cache)?),
            peers: PeerTable::default(),
            sessions: Mutex::default(),
            next_peer: AtomicU64::new(0),
        })
    }

    pub(crate) async fn connect(&self, addresses: &[SocketAddr]) -> Result<Arc<Connection>, Error> {
        // The peer may cling to a session that this side has lost, but only for the length of its time-out.
        let give_up = Instant::now() + self.options.peer_timeout + SET_UP;
        loop {
            let session = self.endpoint.connect_any(addresses).await?;
            let address = session.peer_address();
            let connection = match self.meet(session.clone(), session.greet(PROTOCOL, VERSION)).await? {
                Met::New(connection) => Ok(connection),
                Met::Duplicate(node) => timeout(REDIAL, self.peers.wait_for(node)).await,
            };
            if let Ok(connection) = connection {
                return Ok(connection);
            } else if Instant::now() >= give_up {
                return Err(Error::PeerLost { address, cause: "it keeps a session that this side has lost".into() });
            }
        }
    }

    pub(crate) async fn accept(&self) -> Arc<Connection> {
        self.peers.next_unseen().await
    }

    /// Greets dialers for as long as the future runs.
    pub(super) async fn listen(self: Arc<Self>) {
        let mut greetings = JoinSet::new();
        while let Some(session) = self.endpoint.accept().await {
            while greetings.try_join_next().is_some() {}
            match session {
                Ok(session) if greetings.len() >= MOST_SET_UPS => {
                    session.close(&format!("it is meeting {MOST_SET_UPS} peers, which is the limit; dial again"));
                }
                session => drop(greetings.spawn(self.clone().greet(session))),
            }
        }
    }

    async fn greet(self: Arc<Self>, session: Result<Session, transport::Error>) {
        if let Err(error) = async { self.let_in(session?).await }.await {
            tracing::warn!("a peer was turned away: {error}");
        }
    }

    async fn let_in(&self, session: Session) -> Result<(), Error> {
        let Some(guests) = &self.guests else {
            return self.meet(session.clone(), session.greet(PROTOCOL, VERSION)).await.map(drop);
        };
        let late = transport::Error::NoAnswer(session.peer_address(), SET_UP);
        let greeting = timeout(SET_UP, session.hear_greeting()).await.map_err(|_| late)??;
        if greeting.names(PROTOCOL) {
            return self.meet(session, greeting.answer(PROTOCOL, VERSION)).await.map(drop);
        }
        // Nobody takes guests once the store has stopped.
        let _ = guests.send(greeting).await;
        Ok(())
    }

    /// Ends every session, and waits until each peer has had its last messages.
    pub(super) async fn leave(&self) {
        self.peers.connections().iter().for_each(|connection| self.core.end(connection, "the fabric shut down"));
        let sessions = std::mem::take(&mut *self.sessions.lock());
        sessions.join_all().await;
    }

    async fn meet(
        &self,
        session: Session,
        greeting: impl Future<Output = Result<(Channel, u32), transport::Error>>,
    ) -> Result<Met, Error> {
        let late = transport::Error::NoAnswer(session.peer_address(), SET_UP);
        let settled = async {
            let (channel, minor) = greeting.await?;
            self.settle(session, channel, minor).await
        };
        timeout(SET_UP, settled).await.map_err(|_| late)?
    }

    async fn introduce(&self, session: &Session, channel: &mut Channel, minor: u32) -> Result<Introductions, Error> {
        let seen_at = session.peer_address();
        let remote = !seen_at.ip().is_loopback() && seen_at.ip() != session.local_ip();
        let cache = &self.core.cache;
        let mut shape = Shape::of(cache);
        let address = self.address_for(session);
        let mut ours =
            Hello::new(self.node, address, &self.options, shape.layout.as_ref(), cache.memory().device(), remote);
        if self.guests.is_none() || minor == 0 {
            let theirs = channel.exchange(&ours).await?;
            let details =
                if minor > 0 { Some(channel.exchange(&Details::new(cache, &self.options)).await?) } else { None };
            return Ok(Introductions { ours, shape, theirs, details });
        }
        let theirs: Hello = channel.inbox.receive().await?;
        ours.model.clone_from(&theirs.model);
        channel.outbox.send(&ours).await?;
        let details: Details = channel.inbox.receive().await?;
        let mirrored = details.mirrored(&self.options)?;
        channel.outbox.send(&mirrored).await?;
        shape.outline = Arc::new(mirrored.outline);
        Ok(Introductions { ours, shape, theirs, details: Some(details) })
    }

    async fn settle(&self, session: Session, mut channel: Channel, minor: u32) -> Result<Met, Error> {
        let seen_at = session.peer_address();
        let Introductions { ours, shape, theirs, details } = self.introduce(&session, &mut channel, minor).await?;
        let advertises = details.as_ref().is_some_and(|details| details.advertises);
        let agreed =
            ours.agree(&theirs, details).and_then(|peer| Ok((Terms::new(seen_at, minor, &shape, &peer)?, peer)));
        let (mut terms, peer) = match agreed {
            Ok(agreed) => agreed,
            Err(error) => return part(channel, Err(error)).await,
        };
        let layout = peer.layout.unwrap_or(Layout::new(peer.outline.layers.len(), 0, 0, DType::Fp8));

        // Only the listener waits its turn. If dialers did too, two fabrics could each hold what the other waits for.
        let dialled_us = session.role() == Role::Listener;
        let _turn = if dialled_us { self.opening.acquire().await.ok() } else { None };

        // When both dial at once, one of them must decide which session stays. The lower id does.
        let claim = (self.node < theirs.node).then(|| self.peers.claim(theirs.node)).flatten();
        if !(channel.exchange(&claim.is_some()).await? || claim.is_some()) {
            return part(channel, Ok(Met::Duplicate(theirs.node))).await;
        }
        let regions = self.core.regions.for_version(minor);
        let chooser = Chooser {
            session: &session,
            control: &mut channel,
            options: &self.options,
            regions: &regions.regions(),
            ours: &ours,
            theirs: &theirs,
        };
        let chosen = match chooser.choose(if dialled_us { &theirs } else { &ours }).await? {
            Ok(chosen) => chosen,
            Err(error) => return part(channel, Err(error)).await,
        };
        let reopenings = if minor > 0 || chosen.rails.len() > 1 { Some(session.channel().await?) } else { None };

        // Behind address translation, two fabrics can believe that they have the same address.
        let listens_at = theirs.address.filter(|address| advertises || address.ip() == seen_at.ip());
        terms.address = listens_at.filter(|_| dialled_us).unwrap_or(seen_at);
        terms.lane = chosen.name.as_str().into();
        let connection = self.connection(terms, layout, &chosen);
        self.run(connection.clone(), session, chosen, regions, channel, reopenings);
        for stale in self.peers.enter(theirs.node, listens_at, connection.clone(), dialled_us) {
            self.core.end(&stale, "it restarted or reconnected");
        }
        Ok(Met::New(connection))
    }

    fn connection(&self, terms: Terms, layout: Layout, chosen: &Chosen) -> Arc<Connection> {
        let pace = self.options.link_gbps.map_or(String::new(), |gbps| format!("; paced to {gbps} Gb/s"));
        let coding = self.options.coding;
        let has_floats = terms.outgoing.tracks.iter().any(|track| coding.codec(track).is_some());
        let coded = match has_floats && chosen.codes() {
            _ if matches!(coding, Coding::Auto | Coding::Off) => String::new(),
            true => format!("; coded as {coding}"),
            false => format!("; not coded as {coding}, which needs tcp or quic, and bf16, f16 or f32"),
        };
        let choice = chosen.describe() + &pace + &coded;
        tracing::info!("the peer at {} is reached by {choice}", terms.address);
        let id = PeerId(self.next_peer.fetch_add(1, Relaxed));
        Arc::new(Connection::new(id, terms, layout, choice, RailTable::new(chosen.rails.iter().map(Opened::shown))))
    }

    /// Starts the session's lanes and its task.
    fn run(
        &self,
        connection: Arc<Connection>,
        session: Session,
        chosen: Chosen,
        regions: Arc<RegionSet>,
        control: Channel,
        reopenings: Option<Channel>,
    ) {
        let (configs, lanes) = chosen.rails.into_iter().map(|rail| (rail.config, rail.lane.ok())).unzip();
        let (failures, heard) = mpsc::unbounded_channel();
        let core = self.core.clone();
        let supervisor = RailSupervisor { core, connection, session, options: self.options.clone(), configs, failures };
        let running =
            control::start(supervisor, control::Opened { lanes, regions, control, reopenings, failures: heard });
        let mut sessions = self.sessions.lock();
        while sessions.try_join_next().is_some() {}
        sessions.spawn(running);
    }

    /// Where peers dial us, as far as this side knows.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        let local = self.endpoint.local_address()?;
        let mut address = self.options.advertised.unwrap_or(local);
        if address.port() == 0 {
            address.set_port(local.port());
        }
        Some(address)
    }

    /// Where the peer of this session would dial us.
    fn address_for(&self, session: &Session) -> Option<SocketAddr> {
        let address = self.address()?;
        Some(if address.ip().is_unspecified() { (session.local_ip(), address.port()).into() } else { address })
    }
}

/// Leaves only once the peer has all that we said, so that it comes to the same conclusion in its own words.
async fn part(channel: Channel, conclusion: Result<Met, Error>) -> Result<Met, Error> {
    let _ = timeout(FAREWELL, channel.outbox.flush_and_end()).await;
    conclusion
}
