//! Lending a hand-off's memory to the lanes, for as long as they may touch it.
//!
//! A hand-off's outcome is delivered when its [`Hold`] is dropped, and a lane shares the hold while it copies. So by the
//! time that a user hears of an end, no copy is under way and none can start.

use std::{any::Any, sync::Arc};

use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;

use super::{Claim, Ranges};
use crate::{
    Cache, Error, Report, State, Table,
    pool::{Marks, Tail},
    protocol::Landing,
    transport::Gate,
};

/// Above this, a hand-off would only push everything else out of the receiver's caches.
const LARGE_BYTES: usize = 8 << 20;

pub(crate) type Outcome<T> = oneshot::Receiver<Result<T, Error>>;
type Settle<T> = Box<dyn FnOnce(Result<T, Error>) + Send>;

/// Where a hand-off's bytes lie on this side.
pub(super) enum Place {
    Pages { cache: Cache, tables: RwLock<Vec<Table>> },
    Ranges(Ranges),
}

impl Place {
    fn is_large(&self) -> bool {
        let bytes = match self {
            Self::Pages { cache, tables } => {
                let tables = tables.read();
                cache.outline().bytes(|group| tables[group].start..tables[group].tokens)
            }
            Self::Ranges(ranges) => ranges.bytes(),
        };
        bytes > LARGE_BYTES
    }
}

/// What a lane needs to reach them.
#[derive(Clone)]
pub(super) struct Access {
    pub(super) place: Arc<Place>,
    pub(super) gate: Gate,
    pub(super) large: bool,
}

#[derive(Default)]
pub(super) struct Hold(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(deliver) = self.0.get_mut().take() {
            deliver();
        }
    }
}

struct Loan {
    access: Access,
    hold: Arc<Hold>,
    /// None for the fabric's first cache.
    claims: Vec<Arc<Claim>>,
}

impl Loan {
    fn new(place: Place, claims: Vec<Arc<Claim>>) -> Self {
        let large = place.is_large();
        let hold = Arc::new(Hold::default());
        let access = Access { place: Arc::new(place), gate: Gate::new(hold.clone()), large };
        Self { access, hold, claims }
    }

    /// Closes the gate. When the last copy has ended, `settle` gets the outcome.
    fn recall<T: Send + 'static>(
        self,
        outcome: Result<T, Error>,
        settle: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) {
        let Self { access: Access { gate, place, .. }, hold, claims } = self;
        drop(place);
        let closed = gate.clone();
        *hold.0.lock() = Some(Box::new(move || {
            drop(claims);
            settle(closed.fault().map_or(outcome, |fault| Err(fault.clone().into())));
        }));
        gate.close();
    }
}

/// What a send reads, and the user who waits for its report.
pub(crate) struct Outbound {
    loan: Loan,
    /// None for a batch, and for pages that were lent.
    pinned: Option<(State, Arc<Marks>)>,
    settle: Settle<Report>,
}

impl Outbound {
    pub(crate) fn of_pages(pinned: State, marks: Arc<Marks>, claims: Vec<Arc<Claim>>) -> (Self, Outcome<Report>) {
        let (user, outcome) = oneshot::channel();
        let place = Place::Pages { cache: pinned.cache().clone(), tables: RwLock::new(pinned.tables().into()) };
        let settle = Box::new(move |outcome| drop(user.send(outcome)));
        (Self { loan: Loan::new(place, claims), pinned: Some((pinned, marks)), settle }, outcome)
    }

    pub(crate) fn of_lent(cache: Cache, tables: Vec<Table>, keeper: Box<dyn Any + Send>) -> (Self, Outcome<Report>) {
        let (user, outcome) = oneshot::channel();
        let settle = Box::new(move |outcome| {
            drop(keeper);
            drop(user.send(outcome));
        });
        let place = Place::Pages { cache, tables: RwLock::new(tables) };
        (Self { loan: Loan::new(place, Vec::new()), pinned: None, settle }, outcome)
    }

    pub(crate) fn of_ranges(
        ranges: Ranges,
        claims: Vec<Arc<Claim>>,
        settle: impl FnOnce(Result<Report, Error>) + Send + 'static,
    ) -> Self {
        Self { loan: Loan::new(Place::Ranges(ranges), claims), pinned: None, settle: Box::new(settle) }
    }

    pub(super) fn access(&self) -> Access {
        self.loan.access.clone()
    }

    pub(super) fn uses_added_memory(&self) -> bool {
        !self.loan.claims.is_empty()
    }

    /// The user hears of the end only after this has been dropped.
    pub(super) fn hold(&self) -> Arc<Hold> {
        self.loan.hold.clone()
    }

    pub(crate) fn pinned(&self) -> Option<&State> {
        self.pinned.as_ref().map(|(state, _)| state)
    }

    /// See [`State::extend_pin`].
    pub(crate) fn extend(&mut self, tails: Vec<Tail>, are_held: bool) -> Result<(), Error> {
        let (Some((pinned, marks)), Place::Pages { tables, .. }) = (&mut self.pinned, &*self.loan.access.place) else {
            return Ok(());
        };
        pinned.extend_pin(tails, are_held).map_err(|error| match error {
            crate::pool::Error::Description(fault) => Error::Invalid(fault),
            other => other.into(),
        })?;
        marks.hold(pinned.tables());
        for (lent, longer) in tables.write().iter_mut().zip(pinned.tables()) {
            lent.pages.extend(&longer.pages[lent.pages.len()..]);
            lent.start = longer.start;
            lent.tokens = longer.tokens;
        }
        self.loan.access.large = self.loan.access.place.is_large();
        Ok(())
    }

    pub(super) fn end(self, outcome: Result<Report, Error>) {
        let Self { loan, pinned, settle } = self;
        loan.recall(outcome, move |outcome| {
            drop(pinned);
            settle(outcome);
        });
    }
}

/// What a receive fills, and whoever waits for that.
pub(crate) struct Inbound {
    loan: Loan,
    /// It owns the pages.
    settle: Settle<Landing>,
}

impl Inbound {
    /// `deliver` owns the pages of `tables`, and makes the user's result of them. After an error it is only dropped.
    pub(crate) fn of_pages<T: Send + 'static>(
        cache: Cache,
        tables: Vec<Table>,
        claims: Vec<Arc<Claim>>,
        deliver: impl FnOnce(Landing) -> T + Send + 'static,
    ) -> (Self, Outcome<T>) {
        let (user, outcome) = oneshot::channel();
        // A user who has stopped waiting refuses the result, and so drops the pages in it.
        let settle = Box::new(move |landing: Result<Landing, Error>| drop(user.send(landing.map(deliver))));
        (Self { loan: Loan::new(Place::Pages { cache, tables: RwLock::new(tables) }, claims), settle }, outcome)
    }

    pub(super) fn of_ranges(
        ranges: Ranges,
        claims: Vec<Arc<Claim>>,
        settle: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) -> Self {
        let settle = Box::new(move |landing: Result<Landing, Error>| settle(landing.map(drop)));
        Self { loan: Loan::new(Place::Ranges(ranges), claims), settle }
    }

    pub(super) fn access(&self) -> Access {
        self.loan.access.clone()
    }

    pub(super) fn end(self, outcome: Result<Landing, Error>) {
        self.loan.recall(outcome, self.settle);
    }
}
