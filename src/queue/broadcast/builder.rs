//! Options for a new broadcast.

use std::fmt;
use std::marker::PhantomData;

use super::Broadcast;
use super::raw::{BroadcastOptions, RawBroadcast};
use crate::pickle::{ReducerSet, Standard};
use crate::queue::NameError;
use crate::shm::MemoryError;
use crate::sys::time::Deadline;

/// Options for a new broadcast. [`Broadcast::builder`] makes one.
#[must_use]
pub struct BroadcastBuilder<T, R = Standard> {
    options: BroadcastOptions,
    types: PhantomData<fn() -> (T, R)>,
}

impl<T, R> BroadcastBuilder<T, R> {
    pub(super) fn new(options: BroadcastOptions) -> Self {
        Self { options, types: PhantomData }
    }

    /// Sets whether `put` drops the oldest message even if a subscriber has yet to read it. It
    /// then never waits for one, and a slow one [skips](crate::Subscriber::missed).
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self::new(BroadcastOptions { overwrite, ..self.options })
    }

    /// Sets the reducer table.
    pub fn reducers<S: ReducerSet>(self) -> BroadcastBuilder<T, S> {
        BroadcastBuilder::new(self.options)
    }

    /// Makes the broadcast.
    pub fn build(self) -> Result<Broadcast<T, R>, MemoryError> {
        RawBroadcast::new(self.options, Deadline::Never).map(Broadcast::of)
    }

    /// Makes the broadcast, which any program of the same user can [`open`](Broadcast::open) by
    /// `name`. The name lasts as [a queue's](crate::PicklingQueue::create) does.
    pub fn create(self, name: &str) -> Result<Broadcast<T, R>, NameError> {
        RawBroadcast::new(self.options, Deadline::Never)?.publish(name).map(Broadcast::of)
    }
}

impl<T, R> Clone for BroadcastBuilder<T, R> {
    fn clone(&self) -> Self {
        Self::new(self.options)
    }
}

impl<T, R> fmt::Debug for BroadcastBuilder<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BroadcastBuilder").field(&self.options).finish()
    }
}
