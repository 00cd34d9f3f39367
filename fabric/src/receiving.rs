//! The start of a receive, and what it ends with.

use std::{sync::Arc, time::Instant};

use crate::{
    Error, HandoffId, Pages, Peer, Pending, Report, State, Table,
    driver::{Inbound, Running},
    protocol::{Ask, Landing, ReceiveSpec},
    region::Found,
};

/// What a receive ends with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received<P = Pages> {
    /// Whole in every layer up to [`Pages::tokens`], which is less than was reserved if the sender had fewer. The
    /// pages beyond stay reserved, for [`Pages::grow`]. A [`State`] has all that its tables needed.
    pub pages: P,
    /// What moved, and how long it took.
    pub report: Report,
    /// What the sender passed to [`Sending::commit_with`](crate::Sending::commit_with).
    pub note: Vec<u8>,
}

/// The other side of a receive, and its terms.
pub(crate) struct Request<'a> {
    pub(crate) running: &'a Arc<Running>,
    pub(crate) peers: &'a [Peer],
    /// See [`ReceiveSpec::replicas`].
    pub(crate) replicas: usize,
    pub(crate) id: HandoffId,
    pub(crate) deadline: Instant,
}

impl Request<'_> {
    pub(crate) fn fill_pages(&self, mut pages: Pages) -> Pending<Received> {
        let start = || {
            let found = Found::pool(self.running, pages.pool())?;
            pages.check_unshared()?;
            let cached = pages.cached();
            let table = Table::new(pages.ids(), pages.tokens()).with_start(cached).with_needed(cached..cached);
            self.start(found, vec![table], move |Landing { report, note }| {
                pages.truncate(report.tokens.end);
                Received { pages, report, note }
            })
        };
        start().unwrap_or_else(|error| Pending::failed(self.running, error))
    }

    pub(crate) fn fill_state(&self, state: State) -> Pending<Received<State>> {
        let start = || {
            let found = Found::cache(self.running, state.cache())?;
            state.check_unshared()?;
            self.start(found, state.tables().into(), move |Landing { report, note }| Received {
                pages: state,
                report,
                note,
            })
        };
        start().unwrap_or_else(|error| Pending::failed(self.running, error))
    }

    pub(crate) fn start<T: Send + 'static>(
        &self,
        found: Found,
        tables: Vec<Table>,
        deliver: impl FnOnce(Landing) -> T + Send + 'static,
    ) -> Result<Pending<T>, Error> {
        let &Self { running, peers, replicas, id, deadline } = self;
        let ids = Peer::ids(peers, running)?;
        found.check_peers(peers)?;
        let ask = |table: &Table| {
            let tokens = table.start..table.tokens;
            Ask { needed: table.needed.clone().unwrap_or(tokens.clone()), tokens }
        };
        let spec = ReceiveSpec { id, asks: tables.iter().map(ask).collect(), deadline, replicas };
        let (loan, outcome) = Inbound::of_pages(found.cache.clone(), tables, found.claims(), deliver);
        let key = found.start(running, |machine, now| {
            let receives = &mut machine.receives;
            Peer::check_all(peers)
                .inspect_err(|lost| ids.iter().for_each(|&peer| receives.decline(peer, id, &lost.to_string())))?;
            receives.start(spec, &ids, loan, now)
        })?;
        Ok(Pending::new(running, key, outcome))
    }
}
