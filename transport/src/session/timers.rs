//! quinn on tokio, with the long timers of all sessions falling due together.
//!
//! Most of a keep-alive's cost is to wake a thread at each end. Timers that follow the wall clock make the keep-alives of
//! hundreds of peers leave, and arrive, in a few bursts.

use std::{
    io,
    net::UdpSocket,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant, UNIX_EPOCH},
};

use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, TokioRuntime};

/// A long timer is late by less than this.
const BEAT: Duration = Duration::from_millis(250);
const LONG: Duration = Duration::from_millis(750);

#[derive(Debug)]
pub(super) struct InStep;

#[derive(Debug)]
struct Timer(Pin<Box<dyn AsyncTimer>>);

impl Runtime for InStep {
    fn new_timer(&self, due: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(Timer(TokioRuntime.new_timer(on_the_beat(due))))
    }

    fn spawn(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) {
        TokioRuntime.spawn(future);
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }

    fn now(&self) -> Instant {
        TokioRuntime.now()
    }
}

impl AsyncTimer for Timer {
    fn reset(mut self: Pin<&mut Self>, due: Instant) {
        self.0.as_mut().reset(on_the_beat(due));
    }

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

fn on_the_beat(due: Instant) -> Instant {
    let wait = due - Instant::now();
    if wait < LONG {
        return due;
    }
    let on_the_wall = (UNIX_EPOCH.elapsed().unwrap_or_default() + wait).as_nanos();
    due + Duration::from_nanos((on_the_wall.next_multiple_of(BEAT.as_nanos()) - on_the_wall) as u64)
}
