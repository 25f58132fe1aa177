//! A channel's handle, which Python may close at any time.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use pickling_queue::__binding::{Sink, Voucher};
use pickling_queue::channel::NameError;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::error::Failure;
use crate::gil_cell::GilCell;
use crate::wait;

pub(crate) struct Handle<T>(GilCell<Option<Open<T>>>);

struct Open<T> {
    /// Each call holds a clone, so closing never disturbs one.
    channel: Arc<T>,
    /// Made when a child is first started with the channel, and lent to each.
    keepalive: Option<Voucher>,
}

pub(crate) fn closed() -> PyErr {
    PyOSError::new_err("handle is closed")
}

impl<T: Send + Sync> Handle<T> {
    pub(crate) fn new(channel: T) -> Self {
        Self(GilCell::new(Some(Open { channel: Arc::new(channel), keepalive: None })))
    }

    /// Opens a name. While its creator is slow to answer, `open` asks often whether to go on.
    pub(crate) fn open(
        py: Python<'_>,
        open: impl FnOnce(&mut dyn FnMut() -> bool) -> Result<T, NameError> + Send,
    ) -> PyResult<Self> {
        wait::heeding_signals(py, open)?.map(Self::new).map_err(Failure::raise)
    }

    #[inline]
    pub(crate) fn get(&self, py: Python<'_>) -> PyResult<Arc<T>> {
        self.get_if(py, |_| true)
    }

    /// A channel that lacks the end for a call is closed to that call.
    #[inline]
    pub(crate) fn get_if(&self, py: Python<'_>, has_end: impl Fn(&T) -> bool) -> PyResult<Arc<T>> {
        let channel = self.0.borrow(py).as_ref().map(|open| open.channel.clone());
        channel.filter(|channel| has_end(channel)).ok_or_else(closed)
    }

    /// Lends the channel, unless it is closed, which spares counting a reference to it. `step` must
    /// neither run Python code nor give up the GIL.
    #[inline(always)]
    pub(crate) fn with<R>(&self, py: Python<'_>, step: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        self.0.borrow(py).as_ref().and_then(|open| step(&open.channel))
    }

    /// Keeps only what `rest` makes of the channel.
    pub(crate) fn close_but(&self, py: Python<'_>, rest: impl FnOnce(&T) -> Option<T>) {
        let mut state = self.0.borrow(py);
        let Some(Open { channel: old, keepalive }) = state.take() else { return };
        *state = rest(&old).map(|rest| Open { channel: Arc::new(rest), keepalive });
        drop(state);
        // Closing the last handle gives its pages back, which can take a while.
        py.detach(|| drop(old));
    }
}

impl<T: Sink> Handle<T> {
    /// Descriptors that stand for this handle. They stay open until it is closed.
    pub(crate) fn lend(&self, py: Python<'_>) -> PyResult<Vec<RawFd>> {
        let mut state = self.0.borrow(py);
        let Open { channel, keepalive } = state.as_mut().ok_or_else(closed)?;
        let keepalive = match keepalive {
            Some(known) => known,
            none => none.insert(channel.keepalive().map_err(Failure::raise)?),
        };
        let all = std::iter::once(keepalive.fd()?).chain(channel.descriptors()?);
        Ok(all.map(|one| one.as_raw_fd()).collect())
    }
}
