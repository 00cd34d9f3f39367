//! A receive's life: asking, checking what arrives, and ending.

use std::{collections::HashSet, ops::Range, time::Instant};

use super::{
    Action, Holder, Key, Label, Machine, Message, PeerId, ReceiveSpec, Serial, Wants, broken, message::Account,
    terms::Plan, tidy,
};
use crate::{Error, HandoffId, Report, pool::Role, transport};

pub(super) struct Receive<R> {
    holder: Holder<R>,
    pub(super) id: HandoffId,
    pub(super) peer: PeerId,
    wants: Wants,
    deadline: Instant,
    /// By number, since a slice lands twice if its first answer was lost with its rail.
    slices: HashSet<u32>,
    /// For each track.
    landed: Vec<Landed>,
}

#[derive(Clone, Default, PartialEq)]
struct Landed {
    count: usize,
    /// From the lowest step to the highest.
    span: Range<usize>,
}

impl Landed {
    fn of(steps: Range<usize>) -> Self {
        Self { count: steps.len(), span: steps }
    }

    fn add(&mut self, steps: &Range<usize>) {
        let start = if self.count == 0 { steps.start } else { self.span.start.min(steps.start) };
        self.span = start..self.span.end.max(steps.end);
        self.count += steps.len();
    }
}

impl<R> Receive<R> {
    pub(super) fn waiting_for(&self) -> &'static str {
        if self.slices.is_empty() { "the sender's first slice" } else { "the sender to finish" }
    }

    fn asked_for(&self, plan: &Plan, track: usize, steps: &Range<usize>) -> bool {
        let asked = self.wants.ask(plan, track).map(|ask| plan.tracks[track].steps(&ask.tokens));
        asked.is_some_and(|asked| asked.start <= steps.start && steps.end <= asked.end)
    }

    /// The bytes that have landed, if they are exactly what a sender that held these positions had to send.
    fn bytes_if_whole(&self, plan: &Plan, held: &[Range<usize>]) -> Option<usize> {
        let possible = |tokens: &Range<usize>| u32::try_from(tokens.start).is_ok();
        if held.len() != plan.groups(Role::Sender) || !held.iter().all(possible) {
            return None;
        }
        let bytes = |(index, landed): (usize, &Landed)| {
            let track = &plan.tracks[index];
            let steps = track.steps(&self.wants.moving(plan, index, held).unwrap_or_default());
            (*landed == Landed::of(steps)).then(|| track.bytes(&landed.span))
        };
        self.landed.iter().enumerate().map(bytes).sum()
    }
}

impl<S, R> Machine<S, R> {
    pub(super) fn ask(
        &mut self,
        peer: PeerId,
        spec: &ReceiveSpec,
        wants: Wants,
        holder: Holder<R>,
        now: Instant,
    ) -> Key {
        let &ReceiveSpec { id, deadline, .. } = spec;
        let serial = self.new_key(deadline);
        let within_us = (deadline - now).as_micros().try_into().unwrap_or(u64::MAX);
        let replicas = spec.replicas as u32;
        let mut landed = Vec::new();
        if let Some(link) = self.links.get_mut(&peer) {
            link.receiving.insert(id);
            landed.resize(link.terms.incoming.tracks.len(), Landed::default());
            let message = match link.terms.minor {
                0 => {
                    let tokens = wants.groups[0].tokens.start as u32..wants.groups[0].tokens.end as u32;
                    Message::Expect { id: id.0, serial, tokens, within_us, replicas }
                }
                _ => Message::ExpectGroups { id: id.0, serial, wants: wants.clone(), within_us, replicas },
            };
            self.tell(peer, message);
        }
        self.receives.insert(serial, Receive { holder, id, peer, wants, deadline, slices: HashSet::new(), landed });
        serial
    }

    /// Asks the peer to start the lease of an offer again. A peer of version 1.0 cannot.
    pub(crate) fn renew(&mut self, peer: PeerId, id: HandoffId) {
        if self.links.get(&peer).is_some_and(|link| link.terms.minor > 0) {
            self.tell(peer, Message::Renew { id: id.0 });
        }
    }

    /// Says that there will be no receive of this id from this peer.
    pub(crate) fn decline(&mut self, peer: PeerId, id: HandoffId, reason: &str, now: Instant) {
        let under_way = self.links.get(&peer).is_some_and(|link| link.receiving.contains(&id));
        match under_way.then(|| self.receives.iter().find(|(_, r)| (r.peer, r.id) == (peer, id))).flatten() {
            Some((&key, _)) => self.cancel(key, reason, now),
            None => self.tell(peer, Message::Decline { id: id.0, serial: None, reason: tidy(reason) }),
        }
    }

    /// The value of the receive that an arriving slice belongs to, if it is still under way.
    pub(crate) fn sink(&self, peer: PeerId, label: &Label, len: usize) -> Result<Option<&R>, transport::Error> {
        let (Some(link), Some(receive)) = (self.links.get(&peer), self.receive_from(peer, label.serial)) else {
            return Ok(None);
        };
        let plan = &link.terms.incoming;
        let patch = &label.patch;
        let asked = plan.places(patch).is_some_and(|mut all| all.all(|at| receive.asked_for(plan, at, &patch.steps)));
        if !asked || plan.bytes(patch) != Some(len) {
            return Err(broken(format!("it sent {len} bytes for {patch:?}, unasked")));
        }
        Ok(receive.holder.value(|whole| Some(&self.gathers.get(&whole)?.value)))
    }

    /// Returns whether the slice was kept.
    pub(crate) fn landed(&mut self, peer: PeerId, label: &Label) -> bool {
        let Some(receive) = self.receives.get_mut(&label.serial).filter(|receive| receive.peer == peer) else {
            return false;
        };
        let places = self.links.get(&peer).and_then(|link| link.terms.incoming.places(&label.patch));
        if receive.slices.insert(label.number) {
            receive.landed[places.unwrap_or_default()].iter_mut().for_each(|landed| landed.add(&label.patch.steps));
        }
        true
    }

    pub(super) fn on_commit(
        &mut self,
        peer: PeerId,
        serial: Serial,
        held: &[Range<usize>],
        account: Account,
        note: Vec<u8>,
    ) -> Result<(), transport::Error> {
        let (Some(link), Some(receive)) = (self.links.get(&peer), self.receive_from(peer, serial)) else {
            return Ok(());
        };
        let plan = &link.terms.incoming;
        let Some(bytes) = receive.bytes_if_whole(plan, held) else {
            return Err(broken(format!("it committed hand-off {} before all of it had landed", receive.id)));
        };
        // A sender of version 1.0 was not told what is needed.
        let outcome = match receive.wants.shortfall(plan, held, &link.terms.ours, Role::Receiver) {
            Some(cause) => Err(Error::Lacking { id: receive.id, cause }),
            None => {
                let groups = receive.wants.moving_by_group(plan, held, Role::Receiver);
                Ok((account.report(link.terms.lane.clone(), groups, bytes), note))
            }
        };
        self.end_receive(serial, outcome);
        Ok(())
    }

    pub(super) fn on_abort(&mut self, peer: PeerId, serial: Serial, reason: String) {
        if let Some(&Receive { id, .. }) = self.receive_from(peer, serial) {
            self.end_receive(serial, Err(Error::Aborted { id, reason }));
        }
    }

    /// Ends a receive, and tells the sender.
    pub(super) fn give_up(&mut self, key: Key, error: Error, reason: String) {
        if let Some(&Receive { peer, id, .. }) = self.receives.get(&key) {
            self.tell(peer, Message::Decline { id: id.0, serial: Some(key), reason });
            self.end_receive(key, Err(error));
        }
    }

    pub(super) fn end_receive(&mut self, key: Key, outcome: Result<(Report, Vec<u8>), Error>) {
        let Some(receive) = self.receives.remove(&key) else { return };
        self.deadlines.remove(&(receive.deadline, key));
        if let Some(link) = self.links.get_mut(&receive.peer) {
            link.receiving.remove(&receive.id);
        }
        match receive.holder {
            Holder::User(value) => self.actions.push(Action::ReceiveEnded(value, outcome)),
            Holder::ShareOf(whole) => self.settle_share(whole, key, outcome),
        }
    }

    fn receive_from(&self, peer: PeerId, serial: Serial) -> Option<&Receive<R>> {
        self.receives.get(&serial).filter(|receive| receive.peer == peer)
    }
}
