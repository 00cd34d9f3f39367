//! Ties a lane's sockets to the session: each must open with a one-time ticket that was sent over it.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    task::JoinSet,
};

use crate::{Error, Setup, session::random, workers::cores};

const MAX_STREAMS: usize = 64;
/// Past this many connections that have shown no ticket yet, the oldest is dropped to make room.
const MAX_STRANGERS: usize = 2 * MAX_STREAMS + 64;

type Ticket = [u8; 32];

/// The streams to use each way: the smaller of the two sides' wishes. By default a side wants one per core, up to `most`.
pub(crate) async fn agree_on_streams(setup: &mut Setup, wish: Option<usize>, most: usize) -> Result<usize, Error> {
    let ours = wish.unwrap_or_else(|| cores().min(most));
    if !(1..=MAX_STREAMS).contains(&ours) {
        return Err(Error::Invalid(format!("the stream count is {ours}, but must be between 1 and {MAX_STREAMS}")));
    }
    Ok(setup.channel.exchange(&ours).await?.clamp(1, ours))
}

/// Where the listener waits, and a ticket for each socket.
#[derive(Serialize, Deserialize)]
pub(crate) struct Invitation<A> {
    pub(crate) address: A,
    tickets: Vec<Ticket>,
}

impl<A> Invitation<A> {
    pub(crate) fn new(address: A, sockets: usize) -> Result<Self, Error> {
        Ok(Self { address, tickets: (0..sockets).map(|_| random()).collect::<Result<_, _>>()? })
    }

    /// Accepts connections until each ticket has been shown, and returns them in the tickets' order.
    pub(crate) async fn host<S, F>(&self, accept: impl Fn() -> F) -> Result<Vec<S>, Error>
    where
        S: AsyncRead + Unpin + Send + 'static,
        F: Future<Output = io::Result<S>>,
    {
        let mut admitted: Vec<Option<S>> = self.tickets.iter().map(|_| None).collect();
        let (mut greeting, mut by_age) = (JoinSet::new(), std::collections::VecDeque::new());
        while admitted.iter().any(Option::is_none) {
            tokio::select! {
                socket = accept() => {
                    let (mut socket, mut ticket) = (socket?, Ticket::default());
                    by_age.push_back(greeting.spawn(async move { socket.read_exact(&mut ticket).await.map(|_| (socket, ticket)) }));
                    if by_age.len() > MAX_STRANGERS && let Some(oldest) = by_age.pop_front() {
                        oldest.abort();
                    }
                }
                Some(greeted) = greeting.join_next() => {
                    if let Ok(Ok((socket, shown))) = greeted
                        && let Some(index) = self.tickets.iter().position(|ticket| same(ticket, &shown))
                    {
                        admitted[index].get_or_insert(socket);
                    }
                }
            }
        }
        Ok(admitted.into_iter().flatten().collect())
    }

    /// Connects once per ticket.
    pub(crate) async fn attend<S, F>(&self, count: usize, connect: impl Fn() -> F) -> Result<Vec<S>, Error>
    where
        S: AsyncWrite + Unpin,
        F: Future<Output = Result<S, Error>>,
    {
        if self.tickets.len() != count {
            return Err(Error::Protocol(format!("it sent {} tickets for {count} sockets", self.tickets.len())));
        }
        let mut sockets = Vec::new();
        for ticket in &self.tickets {
            let mut socket = connect().await?;
            socket.write_all(ticket).await?;
            sockets.push(socket);
        }
        Ok(sockets)
    }
}

/// Compares without stopping at the first difference, so that timing tells a guesser nothing.
fn same(a: &Ticket, b: &Ticket) -> bool {
    std::hint::black_box(a.iter().zip(b).fold(0, |difference, (a, b)| difference | (a ^ b))) == 0
}
