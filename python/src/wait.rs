//! Waiting without the GIL, in a way that lets Python's signal handlers run.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use pickling_queue::__binding::{Deadline, now};
use pyo3::prelude::*;

use crate::error::{Awaited, Failure};

/// The queue itself waits through signals, so it is given no more than this at a time.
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

/// Repeats `attempt` until it succeeds, fails for good, or the deadline passes. After a turn spent
/// waiting for a peer, `sleep` waits on for as long as it takes, and returns early on a signal.
pub(crate) fn patiently<T: Send, E: Failure>(
    py: Python<'_>,
    deadline: Deadline,
    mut attempt: impl FnMut(Deadline) -> Result<T, E> + Send,
    sleep: impl Fn(Deadline) + Sync,
) -> PyResult<T> {
    loop {
        let turn = if deadline == Deadline::Now {
            deadline
        } else {
            Deadline::after(deadline.slice(TURN))
        };
        let error = match py.detach(|| attempt(turn)) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let Some(awaited) = error.awaited().filter(|_| !deadline.has_passed()) else {
            return Err(error.raise());
        };
        py.check_signals()?;
        if awaited == Awaited::Peer {
            py.detach(|| sleep(deadline));
            py.check_signals()?;
        }
    }
}
