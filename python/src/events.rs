//! Waiting for a word of shared memory to change. The change that ends a wait is made by the system
//! call that wakes the waiters, so a kill cannot leave them asleep.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pickling_queue::__binding::{
    self as core, Deadline,
    futex::{self, Change},
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::block::Block;
use crate::wait;

/// Waits until `is_over` holds for the word, and says whether it did by the deadline.
fn wait_until(
    py: Python<'_>,
    word: &AtomicU32,
    deadline: Deadline,
    is_over: impl Fn(u32) -> bool,
) -> PyResult<bool> {
    const LONGEST: Duration = Duration::from_secs(3600);
    loop {
        let value = word.load(SeqCst);
        if is_over(value) {
            return Ok(true);
        }
        if deadline.has_passed() {
            return Ok(false);
        }
        py.check_signals()?;
        py.detach(|| futex::wait(word, value, deadline.slice(LONGEST)));
    }
}

/// An event. The word counts sets and clears, so it is odd while the event is set.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Flag(Py<Block>);

impl Flag {
    fn word(&self) -> &AtomicU32 {
        self.0.get().word().expect("checked by the constructor")
    }
}

#[pymethods]
impl Flag {
    #[new]
    fn new(block: Py<Block>) -> PyResult<Self> {
        block.get().word().ok_or_else(|| PyValueError::new_err("a flag needs a shared block"))?;
        Ok(Self(block))
    }

    fn is_set(&self) -> bool {
        self.word().load(SeqCst) % 2 == 1
    }

    fn set(&self) -> PyResult<()> {
        Ok(futex::change_and_wake_all(self.word(), Change::MakeOdd)?)
    }

    fn clear(&self) {
        let _ = self.word().fetch_update(SeqCst, SeqCst, |word| Some(word.wrapping_add(word % 2)));
    }

    /// Whether it was set at any moment before the deadline.
    fn wait(&self, py: Python<'_>, deadline: Option<f64>) -> PyResult<bool> {
        let first = self.word().load(SeqCst);
        wait_until(py, self.word(), wait::deadline(deadline), |word| word % 2 == 1 || word != first)
    }
}

/// The unfinished tasks of a `JoinableQueue`.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Tasks(pub core::RawQueue);

#[pymethods]
impl Tasks {
    /// Counts one as done, unless all are.
    pub(crate) fn finish_one(&self, py: Python<'_>) -> PyResult<bool> {
        let attempt = |turn| self.0.finish_task(turn);
        attempt(wait::at_once(py)).or_else(|_| wait::for_locks(py, Deadline::Never, attempt))
    }

    /// Waits until all are done, or gives how many are lost and a process that died with one.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<(u32, u32)>> {
        loop {
            let (word, value, longest) = self.0.rest_for_join();
            if self.0.is_joined() {
                return Ok(None);
            } else if let Some(lost) = self.0.lost_tasks() {
                return Ok(Some(lost));
            }
            py.check_signals()?;
            py.detach(|| futex::wait(word, value, longest));
        }
    }
}
