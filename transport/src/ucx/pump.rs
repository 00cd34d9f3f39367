//! The loop of the lane's thread.

use std::{
    convert::Infallible,
    mem::MaybeUninit,
    thread,
    time::{Duration, Instant},
};

use super::{
    callbacks::Traffic,
    incoming::{Arrival, Incoming},
    link::Link,
    mailbox::Mailbox,
    outgoing::Outgoing,
    reader::Reader,
};
use crate::{Error, Port};

/// How long the thread polls after the last event: with work in flight, and without.
const BUSY_SPIN: Duration = Duration::from_millis(2);
const IDLE_SPIN: Duration = Duration::from_micros(50);
/// The longest sleep with work in flight, since not every transport signals that it has room again.
const BUSY_SLEEP: Duration = Duration::from_millis(1);
/// The longest sleep without, so that UCX gets to check on the peer.
const IDLE_SLEEP: Duration = Duration::from_millis(500);

pub(super) struct Pump<'a> {
    // Fields drop in this order: UCX is cut off before any lease ends.
    link: Link,
    ends: Ends<'a>,
}

struct Ends<'a> {
    port: &'a dyn Port,
    outgoing: Outgoing,
    incoming: Incoming,
    reader: Option<Reader>,
    failure: Option<Error>,
}

impl<'a> Pump<'a> {
    /// With a reader, the two sides read each other's memory.
    pub(super) fn new(link: Link, reader: Option<Reader>, port: &'a dyn Port) -> Self {
        let outgoing = Outgoing::new(reader.is_some(), link.routes().shares_memory());
        Self { link, ends: Ends { port, outgoing, incoming: Incoming::default(), reader, failure: None } }
    }

    /// Moves slices until the lane ends, and says why it did. By then nothing touches their memory any more.
    pub(super) fn run(&mut self, mailbox: &Mailbox) -> Result<Infallible, Error> {
        let mut last_event = Instant::now();
        loop {
            mailbox.collect(&mut self.ends.outgoing.queued)?;
            if self.step()? {
                last_event = Instant::now();
                continue;
            }
            let (spin, sleep) = if self.is_busy() { (BUSY_SPIN, BUSY_SLEEP) } else { (IDLE_SPIN, IDLE_SLEEP) };
            if last_event.elapsed() < spin {
                thread::yield_now();
                continue;
            }
            match self.link.arm()? {
                Some(events) => mailbox.sleep(Some(events), sleep)?,
                // UCX will not be armed while a send waits for room, which a frozen peer never makes.
                None if self.link.is_sending() => mailbox.sleep(None, BUSY_SLEEP)?,
                None => thread::yield_now(),
            }
        }
    }

    fn is_busy(&self) -> bool {
        let Ends { outgoing, incoming, reader, .. } = &self.ends;
        self.link.is_sending()
            || outgoing.awaits_answers()
            || incoming.is_mid_record()
            || reader.as_ref().is_some_and(Reader::is_busy)
    }

    /// Returns whether anything happened.
    fn step(&mut self) -> Result<bool, Error> {
        let Self { link, ends } = self;
        let progress = link.progress(ends);
        let mut happened = ends.failure.take().map_or(progress, Err)?;
        if let Some(reader) = &mut ends.reader {
            happened |= reader.step(link, ends.port, &mut ends.outgoing.answers)?;
        }
        if !link.is_sending()
            && let len @ 1.. = ends.outgoing.gather(ends.port)
        {
            link.send(len, ends)?;
            happened = true;
        }
        Ok(happened)
    }
}

impl Ends<'_> {
    fn take(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while let Some(arrival) = self.incoming.next(&mut bytes, self.port)? {
            match (arrival, &mut self.reader) {
                (Arrival::Answer(answer), _) => self.outgoing.answered(answer, self.port)?,
                (Arrival::Landed(answer), _) => self.outgoing.answers.push(answer),
                (Arrival::Spans(header, spans), Some(reader)) => reader.queue(header, spans)?,
                (Arrival::Spans(..), None) => return Err(Error::Protocol("it sent addresses instead of bytes".into())),
            }
        }
        Ok(())
    }
}

impl Traffic for Ends<'_> {
    fn produce(&mut self, buffer: &mut [MaybeUninit<u8>]) {
        self.outgoing.produce(buffer);
    }

    fn consume(&mut self, bytes: &[u8]) {
        if self.failure.is_none() {
            self.failure = self.take(bytes).err();
        }
    }
}
