//! One request's tokens, through as many attempts as it takes to get the first.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use kvfabric_scheduler::WorkerId;
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    messages::{Arrival, Blame, Finish, Layers, Prefilled, Spec, Update},
    router::{
        MAX_ATTEMPTS, REGROUP, Router,
        fleet::Placed,
        front::{
            Visit,
            error::{ApiError, Result},
        },
        record::{Clocks, Names, Record},
    },
};

/// How long a finished answer waits for the prefill worker's times, which take another way than its tokens.
const TIMES_WITHIN: Duration = Duration::from_millis(500);

pub(super) enum Output {
    Token(u32),
    Done(Finish),
}

/// Dropping it frees the request's pages on its workers.
pub(super) struct Generation {
    router: Arc<Router>,
    visit: Arc<Visit>,
    names: Names,
    spec: Spec,
    clocks: Clocks,
    placed: Placed,
    attempts: usize,
    prefilled: Option<Prefilled>,
    arrival: Arrival,
    layers: Option<Layers>,
    last_token: Option<Instant>,
    tokens: usize,
    recorded: bool,
    _admitted: OwnedSemaphorePermit,
}

impl Generation {
    pub(super) fn start(
        router: Arc<Router>,
        visit: Arc<Visit>,
        name: &str,
        spec: Spec,
        came: Instant,
        admitted: OwnedSemaphorePermit,
    ) -> Result<Self> {
        let tokenized = Instant::now();
        let placed = router.fleet.place(&spec, came, None)?;
        let generation = Self {
            router,
            names: Names::new(&visit.id, name),
            visit,
            spec,
            clocks: Clocks { came, tokenized, placed: Instant::now(), first_token: None },
            placed,
            attempts: 1,
            prefilled: None,
            arrival: Arrival::default(),
            layers: None,
            last_token: None,
            tokens: 0,
            recorded: false,
            _admitted: admitted,
        };
        generation.router.records.put(generation.record());
        Ok(generation)
    }

    pub(super) async fn next(&mut self) -> Result<Output> {
        let deadline = self.last_token.unwrap_or(self.clocks.came) + self.router.flags.timeout;
        loop {
            let update = tokio::time::timeout_at(deadline.into(), self.placed.updates.recv()).await;
            let (from, update) = update.ok().flatten().ok_or_else(ApiError::timed_out)?;
            let (prefill, decode) = self.placed.placement.decision.chosen.route.workers();
            match update {
                Update::Prefilled(times) => self.prefilled = Some(times),
                Update::Layers(layers) => self.layers = Some(layers),
                Update::Received(times) => self.arrival = times,
                Update::Token(token) => {
                    self.count_token();
                    return Ok(Output::Token(token));
                }
                Update::Done(finish) => return Ok(Output::Done(finish)),
                Update::Failed { message, blame: Blame::Request } => {
                    return Err(ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", message));
                }
                // Once its hand-off has landed, the request no longer needs the prefill worker.
                Update::Failed { .. } if from != decode && self.tokens > 0 => {
                    self.prefilled.get_or_insert_default();
                }
                Update::Failed { message, .. } if self.tokens > 0 || self.attempts == MAX_ATTEMPTS => {
                    return Err(ApiError::worker_failed(message));
                }
                Update::Failed { message, blame } => {
                    let other = if from == prefill { decode } else { prefill };
                    self.place_again(if blame == Blame::Peer { other } else { from }, message).await?;
                }
                Update::Started => {}
            }
        }
    }

    /// Stops the workers if they are still at it, and gives the request's account.
    pub(super) async fn finish(mut self) -> Arc<Record> {
        let deadline = Instant::now() + TIMES_WITHIN;
        while self.prefilled.is_none()
            && let Ok(Some((_, update))) = tokio::time::timeout_at(deadline.into(), self.placed.updates.recv()).await
        {
            match update {
                Update::Prefilled(times) => self.prefilled = Some(times),
                Update::Layers(layers) => self.layers = Some(layers),
                _ => {}
            }
        }
        self.close()
    }

    async fn place_again(&mut self, avoid: WorkerId, why: String) -> Result<()> {
        self.router.fleet.end(self.placed.id);
        let deadline = Instant::now() + REGROUP;
        self.placed = loop {
            match self.router.fleet.place(&self.spec, self.clocks.came, Some(avoid)) {
                Ok(placed) => break placed,
                Err(_) if Instant::now() < deadline => tokio::time::sleep(REGROUP / 20).await,
                Err(unplaced) => return Err(ApiError::worker_failed(format!("{why}, and {unplaced}"))),
            }
        };
        (self.attempts, self.prefilled, self.clocks.placed) = (self.attempts + 1, None, Instant::now());
        self.layers = None;
        self.router.metrics.retries.inc();
        self.router.records.put(self.record());
        Ok(())
    }

    fn count_token(&mut self) {
        let now = Instant::now();
        match self.last_token.replace(now) {
            Some(last) => self.router.metrics.inter_token.observe((now - last).as_secs_f64()),
            None => self.clocks.first_token = Some(now),
        }
        self.tokens += 1;
    }

    fn record(&self) -> Arc<Record> {
        let times = (self.prefilled.unwrap_or_default(), self.arrival);
        let mut record = Record::new(&self.names, &self.placed.placement, self.attempts, &self.clocks, times);
        record.layers = self.layers.clone();
        Arc::new(record)
    }

    fn close(&mut self) -> Arc<Record> {
        let record = self.record();
        self.recorded = true;
        self.router.fleet.end(self.placed.id);
        self.router.metrics.count(&record, self.spec.prompt.len(), self.tokens);
        self.router.records.put(record.clone());
        self.visit.account(record.clone());
        record
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.recorded {
            self.close();
        }
    }
}
