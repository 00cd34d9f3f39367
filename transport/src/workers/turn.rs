//! Work that any thread may ask for, and that only one does at a time.

use parking_lot::Mutex;

use super::Due;

#[derive(Default)]
pub(crate) struct Turn(Mutex<State>);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Idle,
    Queued(Due),
    Running,
    /// It was asked for again while it ran.
    RunningAndDue(Due),
}

impl Turn {
    /// Returns whether the caller must queue the job, as it must again if the job has become more urgent.
    pub(crate) fn request(&self, due: Due) -> bool {
        let mut state = self.0.lock();
        let (next, must_queue) = match *state {
            State::Idle => (State::Queued(due), true),
            State::Queued(earlier) => (State::Queued(due.min(earlier)), due < earlier),
            State::Running => (State::RunningAndDue(due), false),
            State::RunningAndDue(earlier) => (State::RunningAndDue(due.min(earlier)), false),
        };
        *state = next;
        must_queue
    }

    /// Gives the deadline that it was queued under, if the caller may do the work. It must then [`end`](Self::end) the turn.
    pub(crate) fn begin(&self) -> Option<Due> {
        let mut state = self.0.lock();
        let State::Queued(due) = *state else { return None };
        *state = State::Running;
        Some(due)
    }

    /// `more` says that work is left, and when it is due. Gives the deadline to queue the job under, if it must be.
    pub(crate) fn end(&self, more: Option<Due>) -> Option<Due> {
        let mut state = self.0.lock();
        let asked = if let State::RunningAndDue(due) = *state { Some(due) } else { None };
        let next = more.into_iter().chain(asked).min();
        *state = next.map_or(State::Idle, State::Queued);
        next
    }
}
