//! Waiting without the GIL, in a way that lets Python's signal handlers run.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use pickling_queue::__binding::{Deadline, Waiting, now};
use pyo3::prelude::*;

use crate::error::{Failure, Obstacle};

/// From this many bytes, mapping or copying them takes long enough to let other threads run.
pub(crate) const SLOW_FROM: usize = 256 << 10;

/// A lock is waited for through signals, so it is given no more than this at a time.
const TURN: Duration = Duration::from_millis(10);

/// Reads a value of `time.monotonic()`. `None` is no deadline, and zero is not to wait.
pub(crate) fn deadline(time: Option<f64>) -> Deadline {
    match time {
        None => Deadline::Never,
        Some(..=0.0) => Deadline::Now,
        Some(time) => Duration::try_from_secs_f64(time)
            .map_or(Deadline::Never, |time| Deadline::after(time.saturating_sub(now()))),
    }
}

/// The deadline for an attempt that keeps the GIL, and so must not wait even for a lock.
pub(crate) fn at_once(_gil: Python<'_>) -> Deadline {
    static PAST: OnceLock<Instant> = OnceLock::new();
    Deadline::At(*PAST.get_or_init(Instant::now))
}

/// Runs `call` without the GIL. While it waits, it asks often whether to go on, which runs the signal
/// handlers. Their exception takes the place of its result.
pub(crate) fn heeding_signals<T: Send>(
    py: Python<'_>,
    call: impl FnOnce(&mut dyn FnMut() -> bool) -> T + Send,
) -> PyResult<T> {
    let mut signals = Ok(());
    let mut goes_on = || {
        signals = Python::attach(|py| py.check_signals());
        signals.is_ok()
    };
    let result = py.detach(|| call(&mut goes_on));
    signals.map(|()| result)
}

/// Repeats `attempt` until it succeeds, fails for any reason but a lock, or the deadline passes.
pub(crate) fn for_locks<T: Send, E: Failure>(
    py: Python<'_>,
    deadline: Deadline,
    mut attempt: impl FnMut(Deadline) -> Result<T, E> + Send,
) -> PyResult<T> {
    loop {
        match py.detach(|| attempt(deadline.within(TURN))) {
            Err(error) if error.obstacle() == Some(Obstacle::Lock) && !deadline.has_passed() => {}
            outcome => return outcome.map_err(E::raise),
        }
        py.check_signals()?;
    }
}

/// Like [`for_locks`], but it also waits for a peer. `begin` starts such a wait, and both it and
/// `attempt` are given `state`.
pub(crate) fn for_peer<'a, S: Send, E: Failure>(
    py: Python<'_>,
    deadline: Deadline,
    state: &mut S,
    begin: impl Fn(&mut S) -> Waiting<'a, E>,
    attempt: impl Fn(&mut S, Deadline) -> Result<(), E> + Sync,
) -> PyResult<()> {
    let turn = || deadline.within(TURN);
    let mut waiting = begin(state);
    loop {
        let attempted = py.detach(|| Ok(waiting.step(turn)?.then(|| attempt(state, turn()))));
        match attempted.map_err(E::raise)? {
            None => {}
            Some(Err(error)) if error.obstacle() == Some(Obstacle::Peer) => waiting = begin(state),
            Some(Err(error)) if error.obstacle().is_some() && !deadline.has_passed() => {}
            Some(outcome) => return outcome.map_err(E::raise),
        }
        py.check_signals()?;
    }
}
