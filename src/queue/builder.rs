//! Options for a new queue.

use std::fmt;
use std::marker::PhantomData;

use super::handle::Handle;
use super::raw::{QueueOptions, RawQueue};
use super::{NameError, PicklingQueue, Transport};
use crate::pickle::{ReducerSet, Standard};
use crate::shm::MemoryError;
use crate::sys::time::Deadline;

/// Options for a new queue. [`PicklingQueue::builder`] makes one.
#[must_use]
pub struct QueueBuilder<T, R = Standard> {
    options: QueueOptions,
    types: PhantomData<fn() -> (T, R)>,
}

impl<T, R> QueueBuilder<T, R> {
    pub(super) fn new(options: QueueOptions) -> Self {
        Self { options, types: PhantomData }
    }

    /// Makes `put` wait while this many messages are unread. An empty queue always takes one, so
    /// zero acts as one.
    pub fn capacity(self, messages: usize) -> Self {
        Self::new(QueueOptions { capacity: Some(messages), ..self.options })
    }

    /// Makes `put` wait while its message would take the unread ones past this many bytes. A
    /// message counts as its pickle and the storage of its tensors. An empty queue takes any size.
    pub fn capacity_bytes(self, bytes: usize) -> Self {
        Self::new(QueueOptions { capacity_bytes: Some(bytes), ..self.options })
    }

    /// Sets how short messages travel.
    pub fn transport(self, transport: Transport) -> Self {
        Self::new(QueueOptions { transport, ..self.options })
    }

    /// Sets the reducer table.
    pub fn reducers<S: ReducerSet>(self) -> QueueBuilder<T, S> {
        QueueBuilder::new(self.options)
    }

    /// Makes the queue.
    pub fn build(self) -> Result<PicklingQueue<T, R>, MemoryError> {
        RawQueue::new(self.options, Deadline::Never).map(|raw| PicklingQueue(Handle::new(raw)))
    }

    /// Makes the queue under a name, as [`PicklingQueue::create`] does.
    pub fn create(self, name: &str) -> Result<PicklingQueue<T, R>, NameError> {
        Ok(PicklingQueue(Handle::new(RawQueue::new(self.options, Deadline::Never)?.publish(name)?)))
    }
}

impl<T, R> Clone for QueueBuilder<T, R> {
    fn clone(&self) -> Self {
        Self::new(self.options)
    }
}

impl<T, R> fmt::Debug for QueueBuilder<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueBuilder").field(&self.options).finish()
    }
}
