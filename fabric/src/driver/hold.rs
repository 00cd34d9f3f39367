//! Holding a hand-off's pages for as long as a lane may touch them.
//!
//! A hand-off's outcome is delivered when its [`Hold`] is dropped, and a lane shares the hold while it copies. So by the
//! time that a user hears of an end, no copy is under way and none can start.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Cache, Error, Report, State, Table, transport::Gate};

/// Above this, a hand-off would only push everything else out of the receiver's caches.
const LARGE_BYTES: usize = 8 << 20;

pub(crate) type Outcome<T> = oneshot::Receiver<Result<T, Error>>;

/// What a lane needs to reach a hand-off's pages.
#[derive(Clone)]
pub(super) struct Access {
    pub(super) tables: Arc<[Table]>,
    pub(super) gate: Gate,
    pub(super) large: bool,
}

#[derive(Default)]
struct Hold(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(deliver) = self.0.get_mut().take() {
            deliver();
        }
    }
}

/// Pages that are lent to a lane.
struct Loan {
    access: Access,
    hold: Arc<Hold>,
}

impl Loan {
    fn new(cache: &Cache, tables: Arc<[Table]>) -> Self {
        let hold = Arc::new(Hold::default());
        let large = is_large(cache, &tables);
        Self { access: Access { tables, gate: Gate::new(hold.clone()), large }, hold }
    }

    /// Closes the gate. When the last copy has ended, `settle` gets the outcome.
    fn recall<T: Send + 'static>(
        self,
        outcome: Result<T, Error>,
        settle: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) {
        let gate = self.access.gate.clone();
        let settle = move || settle(gate.fault().map_or(outcome, |fault| Err(fault.clone().into())));
        *self.hold.0.lock() = Some(Box::new(settle));
        self.access.gate.close();
    }
}

fn is_large(cache: &Cache, tables: &[Table]) -> bool {
    cache.outline().bytes(|group| tables[group].start..tables[group].tokens) > LARGE_BYTES
}

/// A send's pages, and the user who waits for its report.
pub(crate) struct Outbound {
    loan: Loan,
    pinned: State,
    user: oneshot::Sender<Result<Report, Error>>,
}

impl Outbound {
    pub(crate) fn new(pinned: State) -> (Self, Outcome<Report>) {
        let (user, outcome) = oneshot::channel();
        (Self { loan: Loan::new(pinned.cache(), pinned.tables().into()), pinned, user }, outcome)
    }

    pub(super) fn access(&self) -> Access {
        self.loan.access.clone()
    }

    /// Holds `pinned` instead, whose tables must start with those held so far, since a lane may be reading them.
    pub(crate) fn extend(&mut self, pinned: State) -> Result<(), Error> {
        let mut tables = pinned.tables().iter().zip(self.pinned.tables());
        if !tables.all(|(new, old)| new.pages.starts_with(&old.pages)) {
            return Err(Error::Invalid("the pages do not start with the hand-off's own; only add to them".into()));
        }
        self.loan.access.large = is_large(pinned.cache(), pinned.tables());
        self.loan.access.tables = pinned.tables().into();
        self.pinned = pinned;
        Ok(())
    }

    pub(super) fn end(self, outcome: Result<Report, Error>) {
        let Self { loan, pinned, user } = self;
        loan.recall(outcome, move |outcome| {
            drop(pinned);
            let _ = user.send(outcome);
        });
    }
}

/// A report, and the sender's note.
type Landing = (Report, Vec<u8>);

/// A receive's pages, and the user who waits for them.
pub(crate) struct Inbound {
    loan: Loan,
    /// It owns the pages.
    settle: Box<dyn FnOnce(Result<Landing, Error>) + Send>,
}

impl Inbound {
    /// `deliver` owns the pages of `tables`, and makes the user's result of them. After an error it is only dropped.
    pub(crate) fn new<T: Send + 'static>(
        cache: &Cache,
        tables: Arc<[Table]>,
        deliver: impl FnOnce(Report, Vec<u8>) -> T + Send + 'static,
    ) -> (Self, Outcome<T>) {
        let (user, outcome) = oneshot::channel();
        let settle = move |landing: Result<Landing, Error>| {
            let result = landing.map(|(report, note)| deliver(report, note));
            // A user who has stopped waiting refuses the result, and so drops the pages in it.
            let _ = user.send(result);
        };
        (Self { loan: Loan::new(cache, tables), settle: Box::new(settle) }, outcome)
    }

    pub(super) fn access(&self) -> Access {
        self.loan.access.clone()
    }

    pub(super) fn end(self, outcome: Result<Landing, Error>) {
        self.loan.recall(outcome, self.settle);
    }
}
