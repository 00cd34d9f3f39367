//! What the router notes of one request while it passes through, and what it learns from it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use kvfabric_scheduler::Step;
use serde_json::Value;

use super::{
    Proxy, Stack,
    api::{self, Api, Usage},
    cache::Prefixes,
    document::Document,
    engine::Ticket,
    forward::Order,
    prefill::{Ended, Prefill},
    suspects::Suspects,
};
use crate::{
    messages::{Arrival, Prefilled},
    router::{
        fleet::Placement,
        front::Visit,
        record::{Clocks, Names, Record},
    },
};

/// How long the end of an answer waits for the prefill server's times. They usually come before the first token.
const TIMES_WITHIN: Duration = Duration::from_millis(100);

/// Dropping it closes the request's record.
pub(super) struct Account {
    pub(super) proxy: Arc<Proxy>,
    pub(super) visit: Arc<Visit>,
    pub(super) api: Api,
    pub(super) alias: Option<String>,
    pub(super) placement: Placement,
    pub(super) attempts: usize,
    pub(super) suspects: Suspects,
    pub(super) clocks: Clocks,
    names: Names,
    /// On the engine that answers.
    ticket: Option<Ticket>,
    prefill: Option<Prefill>,
    has_awaited_prefill: bool,
    prefilled: Option<Prefilled>,
    delivered: Option<Instant>,
    last_token: Option<Instant>,
    usage: Usage,
    usage_of_prefill: Value,
    estimated_tokens: usize,
    text_bytes: Option<usize>,
    prefixes: Prefixes,
    /// The answer's limit, if it may end before that.
    may_stop_before: Option<usize>,
}

impl Account {
    pub(super) fn open(proxy: Arc<Proxy>, order: &Order, placement: Placement, read: Instant) -> Self {
        let account = Self {
            proxy,
            visit: order.visit.clone(),
            api: order.api,
            alias: order.alias.clone(),
            placement,
            attempts: 1,
            suspects: Suspects::default(),
            clocks: Clocks { came: order.came, tokenized: read, placed: Instant::now(), first_token: None },
            names: Names::new(&order.visit.id, &order.visit.id),
            ticket: None,
            prefill: None,
            has_awaited_prefill: false,
            prefilled: None,
            delivered: None,
            last_token: None,
            usage: Usage::default(),
            usage_of_prefill: Value::Null,
            estimated_tokens: order.prompt.tokens,
            text_bytes: order.prompt.text_bytes,
            prefixes: order.prompt.prefixes(),
            may_stop_before: order.may_stop.then(|| order.api.max_tokens(&order.body).unwrap_or(usize::MAX)),
        };
        account.proxy.router.records.put(account.record());
        account
    }

    pub(super) fn retry(&mut self, placement: Placement) {
        self.placement = placement;
        self.attempts += 1;
        self.clocks.placed = Instant::now();
        self.prefilled = None;
        self.delivered = None;
        self.usage_of_prefill = Value::Null;
        self.names.handoff = None;
        self.proxy.router.metrics.retries.inc();
        self.proxy.router.records.put(self.record());
    }

    /// The request's id, and a random end, since a client may use an id twice.
    pub(super) fn name_handoff(&mut self) -> String {
        self.names.handoff.insert(format!("{}.{:016x}", self.visit.id, fastrand::u64(..))).clone()
    }

    pub(super) fn prefilled(&mut self, Ended { times, usage, delivered }: Ended) {
        self.delivered = delivered;
        self.prefilled = Some(times);
        self.usage.prompt = self.usage.prompt.or(Usage::of(&usage).prompt);
        self.usage_of_prefill = usage;
    }

    /// `prefill` is the call to the prefill server, if that has not ended.
    pub(super) fn answered(&mut self, ticket: Ticket, prefill: Option<Prefill>) {
        self.ticket = Some(ticket);
        self.prefill = prefill;
    }

    pub(super) fn ticket(&self) -> &Ticket {
        self.ticket.as_ref().expect("an answer has begun")
    }

    /// None if only the whole answer has been seen, whose time says nothing of prefill's.
    pub(super) fn first_token(&mut self, known: Option<Instant>) {
        let at = known.unwrap_or_else(Instant::now).max(self.clocks.placed);
        self.clocks.first_token = Some(at);
        let mut step = None;
        if self.names.handoff.is_none() {
            let tokens = self.usage.prompt.unwrap_or(self.estimated_tokens);
            let cached = self.usage.cached.unwrap_or(self.placement.decision.chosen.cached).min(tokens);
            let prefill = (at - self.clocks.placed).as_secs_f64();
            self.prefilled = Some(Prefilled { prefill, cached, ..Prefilled::default() });
            step = known.map(|_| (Step::default().with_chunk(cached, tokens - cached), prefill));
        }
        let prefixes = std::mem::take(&mut self.prefixes);
        let Ticket { engine, id, .. } = self.ticket();
        engine.ledger.lock().prompt_ended(*id, step);
        engine.has_computed(prefixes);
    }

    /// An event is about one token.
    pub(super) fn count_events(&mut self, events: usize, now: Instant) {
        self.ticket().produced.fetch_add(events, Relaxed);
        if let Some(last) = self.last_token.replace(now) {
            self.proxy.router.metrics.inter_token.observe((now - last).as_secs_f64());
        }
    }

    /// Takes the id and the counts from an answer, or from one event of it.
    pub(super) fn read(&mut self, answer: &Document) {
        let inner = api::inner(answer);
        let answer = inner.as_ref().unwrap_or(answer);
        self.usage.read(&answer.get(self.api.usage_field()).unwrap_or_default());
        let id = answer.get::<String>("id").map(|id| format!("{id:.256}"));
        if let Some(id) = id.filter(|id| *id != self.names.response) {
            if self.api == Api::Responses {
                self.proxy.remember_owner(&id, self.ticket().engine.id);
            }
            self.names.response = id;
        }
    }

    /// When the KV landed, if the prefill server tells. SGLang sends the first token with it.
    pub(super) async fn delivered(&mut self) -> Option<Instant> {
        self.await_prefill().await;
        self.delivered
    }

    pub(super) async fn correct_usage(&mut self, answer: &mut Document) {
        // SGLang's decode server gives the prefill server's counts itself.
        if self.proxy.stack == Stack::Sglang {
            return;
        }
        self.await_prefill().await;
        api::edit_answer(answer, |answer| api::correct_usage(answer, &self.usage_of_prefill));
    }

    /// The field `kvfabric` of the answer.
    pub(super) async fn summary(&mut self) -> Value {
        self.await_prefill().await;
        let record = self.record();
        self.proxy.router.records.put(record.clone());
        let mut summary = record.summary();
        summary["stack"] = self.proxy.stack.name().into();
        summary
    }

    /// It waits only once. The call goes on, since a list's later prompts may still be computed.
    async fn await_prefill(&mut self) {
        let Some(prefill) = &mut self.prefill else { return };
        let ended = if std::mem::replace(&mut self.has_awaited_prefill, true) {
            (&mut prefill.ended).now_or_never()
        } else {
            tokio::time::timeout(TIMES_WITHIN, &mut prefill.ended).await.ok()
        };
        let Some(ended) = ended else { return };
        self.prefill = None;
        if let Ok(Ok(ended)) = ended {
            self.prefilled(ended);
        }
    }

    fn record(&self) -> Arc<Record> {
        let times = (self.prefilled.unwrap_or_default(), Arrival::default());
        Arc::new(Record::new(&self.names, &self.placement, self.attempts, &self.clocks, times))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let produced = self.ticket.as_ref().map_or(0, |ticket| ticket.produced.load(Relaxed));
        let answer_tokens = self.usage.answer.unwrap_or(produced);
        if let Some(ticket) =
            self.ticket.as_ref().filter(|_| self.may_stop_before.is_some_and(|limit| answer_tokens < limit))
        {
            ticket.engine.ledger.lock().answer_ended(answer_tokens);
        }
        if let Some((bytes, tokens)) = self.text_bytes.zip(self.usage.prompt) {
            self.proxy.ruler.lock().observe(bytes, tokens);
        }
        let record = self.record();
        self.proxy.router.metrics.count(&record, self.usage.prompt.unwrap_or(self.estimated_tokens), answer_tokens);
        self.proxy.router.records.put(record.clone());
        self.visit.account(record);
    }
}
