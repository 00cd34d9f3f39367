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
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

use super::{
    Contact, Core,
    board::Board,
    choice::{Chooser, Chosen, Opened},
    control::{self, FAREWELL},
    greeting::{Details, Hello, NodeId, VERSION},
    keeper::Keeper,
    port::regions,
    roster::Roster,
};
use crate::{
    Cache, Coding, DType, Error, Layout, Options,
    protocol::{PeerId, Shape, Terms},
    transport::{self, Channel, Endpoint, Region, Role, Session},
};

/// The longest that two sides may take to settle, with every lane tried.
const SET_UP: Duration = Duration::from_secs(60);
/// How long a dialer waits for the session that beat its own, before it dials again.
const REDIAL: Duration = Duration::from_millis(200);

pub(crate) struct Host {
    pub(crate) core: Arc<Core>,
    pub(crate) endpoint: Endpoint,
    node: NodeId,
    pub(crate) options: Options,
    regions: Vec<Region>,
    roster: Roster,
    sessions: Mutex<JoinSet<()>>,
    next_peer: AtomicU64,
}

enum Met {
    New(Arc<Contact>),
    /// The two fabrics have another session already.
    Duplicate(NodeId),
}

impl Host {
    /// It must be built inside the runtime.
    pub(super) fn new(cache: Cache, options: Options) -> Result<Self, Error> {
        options.validate()?;
        let mut node = [0; 16];
        getrandom::fill(&mut node).map_err(|error| transport::Error::Io(error.to_string()))?;
        Ok(Self {
            endpoint: Endpoint::new(options.listen, options.key.clone(), options.peer_timeout)?,
            node: NodeId::from_le_bytes(node),
            options,
            regions: regions(&cache)?,
            core: Arc::new(Core::new(cache)),
            roster: Roster::default(),
            sessions: Mutex::default(),
            next_peer: AtomicU64::new(0),
        })
    }

    pub(crate) async fn connect(&self, addresses: &[SocketAddr]) -> Result<Arc<Contact>, Error> {
        // The peer may cling to a session that this side has lost, but only for the length of its time-out.
        let give_up = Instant::now() + self.options.peer_timeout + SET_UP;
        loop {
            let session = self.endpoint.connect_any(addresses).await?;
            let address = session.peer_address();
            let contact = match self.meet(session).await? {
                Met::New(contact) => Ok(contact),
                Met::Duplicate(node) => timeout(REDIAL, self.roster.wait_for(node)).await,
            };
            if let Ok(contact) = contact {
                return Ok(contact);
            } else if Instant::now() >= give_up {
                return Err(Error::PeerLost { address, cause: "it keeps a session that this side has lost".into() });
            }
        }
    }

    pub(crate) async fn accept(&self) -> Arc<Contact> {
        self.roster.next_unseen().await
    }

    /// Greets dialers for as long as the future runs.
    pub(super) async fn listen(self: Arc<Self>) {
        let mut greetings = JoinSet::new();
        while let Some(session) = self.endpoint.accept().await {
            while greetings.try_join_next().is_some() {}
            greetings.spawn(self.clone().greet(session));
        }
    }

    async fn greet(self: Arc<Self>, session: Result<Session, transport::Error>) {
        if let Err(error) = async { self.meet(session?).await }.await {
            tracing::warn!("a peer was turned away: {error}");
        }
    }

    /// Ends every session, and waits until each peer has had its last messages.
    pub(super) async fn leave(&self) {
        self.roster.contacts().iter().for_each(|contact| self.core.end(contact, "the fabric shut down"));
        let sessions = std::mem::take(&mut *self.sessions.lock());
        sessions.join_all().await;
    }

    async fn meet(&self, session: Session) -> Result<Met, Error> {
        let late = transport::Error::NoAnswer(session.peer_address(), SET_UP);
        timeout(SET_UP, self.settle(session)).await.map_err(|_| late)?
    }

    async fn settle(&self, session: Session) -> Result<Met, Error> {
        let seen_at = session.peer_address();
        let remote = !seen_at.ip().is_loopback() && seen_at.ip() != session.local_ip();
        let cache = &self.core.cache;
        let shape = Shape::of(cache);
        let address = self.address_for(&session);
        let ours =
            Hello::new(self.node, address, &self.options, shape.layout.as_ref(), cache.memory().device(), remote);
        let (mut channel, minor) = session.greet("hand-off", VERSION).await?;
        let theirs = channel.exchange(&ours).await?;
        let details = if minor > 0 { Some(channel.exchange(&Details::new(cache, &self.options)).await?) } else { None };
        let advertises = details.as_ref().is_some_and(|details| details.advertises);
        let agreed =
            ours.agree(&theirs, details).and_then(|peer| Ok((Terms::new(seen_at, minor, &shape, &peer)?, peer)));
        let (mut terms, peer) = match agreed {
            Ok(agreed) => agreed,
            Err(error) => return part(channel, Err(error)).await,
        };
        let layout = peer.layout.unwrap_or(Layout::new(peer.outline.layers.len(), 0, 0, DType::Fp8));

        // When both dial at once, one of them must decide which session stays. The lower id does.
        let claim = (self.node < theirs.node).then(|| self.roster.claim(theirs.node)).flatten();
        if !(channel.exchange(&claim.is_some()).await? || claim.is_some()) {
            return part(channel, Ok(Met::Duplicate(theirs.node))).await;
        }
        let dialled_us = session.role() == Role::Listener;
        let (options, regions) = (&self.options, &self.regions[..]);
        let chooser =
            Chooser { session: &session, control: &mut channel, options, regions, ours: &ours, theirs: &theirs };
        let chosen = match chooser.choose(if dialled_us { &theirs } else { &ours }).await? {
            Ok(chosen) => chosen,
            Err(error) => return part(channel, Err(error)).await,
        };
        let reopenings = if chosen.rails.len() > 1 { Some(session.channel().await?) } else { None };

        // Behind address translation, two fabrics can believe that they have the same address.
        let listens_at = theirs.address.filter(|address| advertises || address.ip() == seen_at.ip());
        terms.address = listens_at.filter(|_| dialled_us).unwrap_or(seen_at);
        terms.lane = chosen.name.as_str().into();
        let contact = self.run(session, terms, layout, chosen, channel, reopenings);
        for stale in self.roster.enter(theirs.node, listens_at, contact.clone(), dialled_us) {
            self.core.end(&stale, "it restarted or reconnected");
        }
        Ok(Met::New(contact))
    }

    /// Starts the session's lanes and its task.
    fn run(
        &self,
        session: Session,
        terms: Terms,
        layout: Layout,
        chosen: Chosen,
        control: Channel,
        reopenings: Option<Channel>,
    ) -> Arc<Contact> {
        let pace = self.options.link_gbps.map_or(String::new(), |gbps| format!("; paced to {gbps} Gb/s"));
        let coding = self.options.coding;
        let has_floats = terms.outgoing.tracks.iter().any(|track| coding.codec(track).is_some());
        let coded = match has_floats && chosen.codes() {
            _ if matches!(coding, Coding::Auto | Coding::Off) => String::new(),
            true => format!("; coded as {coding}"),
            false => format!("; not coded as {coding}, which needs tcp or quic, and bf16, f16 or f32"),
        };
        let (choice, board) = (chosen.describe() + &pace + &coded, Board::new(chosen.rails.iter().map(Opened::shown)));
        tracing::info!("the peer at {} is reached by {choice}", terms.address);
        let contact =
            Arc::new(Contact::new(PeerId(self.next_peer.fetch_add(1, Relaxed)), terms, layout, choice, board));
        let (recipes, lanes) = chosen.rails.into_iter().map(|rail| (rail.recipe, rail.lane.ok())).unzip();
        let (core, options, regions) = (self.core.clone(), self.options.clone(), self.regions.clone());
        let (failures, failed) = mpsc::unbounded_channel();
        let keeper = Keeper { core, contact: contact.clone(), session, options, regions, recipes, failures };
        let running = control::start(keeper, lanes, control, reopenings, failed);
        let mut sessions = self.sessions.lock();
        while sessions.try_join_next().is_some() {}
        sessions.spawn(running);
        contact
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
