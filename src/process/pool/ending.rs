//! How a pool's end is waited for, and what is learnt from it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::process::JoinError;
use crate::sys::time::Deadline;

/// A pool has ended, but not well. None of its workers is left.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ShutdownError {
    /// A worker crashed or panicked as it dropped its state, so what that had yet to write may be
    /// lost. This is the first that did, which may have been replaced long before.
    #[error("process {pid} did not finish dropping its state: {cause}")]
    #[non_exhaustive]
    Crashed {
        /// The worker's process id.
        pid: u32,
        /// How the worker ended.
        #[source]
        cause: Arc<JoinError>,
    },
    /// The time was up, so the workers were killed and the jobs that were left were cancelled.
    #[error("the pool did not end within {timeout:?}, and was killed with {jobs} jobs unfinished")]
    #[non_exhaustive]
    TimedOut {
        /// The time that it was given.
        timeout: Duration,
        /// How many jobs were cancelled.
        jobs: usize,
    },
}

/// What the driver shares with those who wait for it.
#[derive(Default)]
pub(super) struct PoolEnd {
    state: Mutex<State>,
    changed: Condvar,
    #[cfg(feature = "tokio")]
    pub changed_for_tasks: tokio::sync::Notify,
}

#[derive(Default)]
struct State {
    is_over: bool,
    error: Option<ShutdownError>,
}

impl PoolEnd {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only the first error is kept, and none once the pool has ended.
    pub(super) fn report(&self, error: ShutdownError) {
        let mut state = self.lock();
        if !state.is_over {
            state.error.get_or_insert(error);
        }
    }

    /// Every worker has been reaped, and every job answered.
    pub(super) fn finish(&self) {
        self.lock().is_over = true;
        self.changed.notify_all();
        #[cfg(feature = "tokio")]
        self.changed_for_tasks.notify_waiters();
    }

    /// How the pool ended, or `None` if the deadline passes first.
    pub(super) fn wait(&self, deadline: Deadline) -> Option<Result<(), ShutdownError>> {
        let longest = deadline.remaining().unwrap_or(Duration::MAX);
        let waited = self.changed.wait_timeout_while(self.lock(), longest, |it| !it.is_over);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_over.then(|| state.error.clone().map_or(Ok(()), Err))
    }
}
