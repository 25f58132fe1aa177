//! The pool's messages: a tag, and then a pickle. The tag says which job a message belongs to, so
//! that is known even if decoding it kills the process.

use std::panic::{self, AssertUnwindSafe};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Tag;
use crate::pickle::{Encoder, ReducerSet};
use crate::queue::{GetError, MessageBatch, PutError, RawQueue, SpareBatch};
use crate::sys::time::Deadline;

const TAG: usize = size_of::<u64>();

/// Set beside the tag of a result that says why the job failed.
const IS_FAILURE: u64 = 1 << 63;

/// What a descriptor counts for, since a queue holds few of them.
const DESCRIPTOR_WEIGHT: u64 = 1 << 20;

/// Messages that each have a number in front of their pickle.
#[allow(missing_debug_implementations, reason = "only the binding sees it")]
pub struct Tagged(SpareBatch);

impl Tagged {
    #[inline]
    pub(crate) fn encode<T: Serialize + ?Sized, R: ReducerSet>(
        value: &T,
        queue: &RawQueue,
        deadline: Deadline,
    ) -> Result<Self, PutError> {
        let mut message = MessageBatch::borrow();
        let batch = message.get();
        batch.bytes.extend_from_slice(&[0; TAG]);
        let encoder = Encoder::new().reducers::<R>();
        batch.encode(value, encoder, queue.arena(), deadline)?;
        batch.envelopes[0].len += TAG;
        Ok(Self(message))
    }

    /// Makes room for the tag in a message that is encoded already.
    #[inline]
    pub(crate) fn around(mut message: SpareBatch) -> Self {
        let batch = message.get();
        batch.bytes.splice(..0, [0; TAG]);
        batch.envelopes[0].len += TAG;
        Self(message)
    }

    /// Messages that have come from a pool's queue.
    #[inline]
    pub(crate) fn received(messages: SpareBatch) -> Self {
        Self(messages)
    }

    /// Sends what [`encode`](Self::encode) or [`around`](Self::around) made.
    #[inline]
    pub(crate) fn send(self, tag: Tag, is_failure: bool, queue: &RawQueue) -> Result<(), PutError> {
        self.send_by(tag, is_failure, queue, Deadline::Never)
    }

    #[inline]
    pub(super) fn send_by(
        mut self,
        tag: Tag,
        is_failure: bool,
        queue: &RawQueue,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        let batch = self.0.get();
        let word = if is_failure { tag.0 | IS_FAILURE } else { tag.0 };
        batch.bytes[..TAG].copy_from_slice(&word.to_le_bytes());
        queue.put(batch, deadline)
    }

    /// Waits for a message, and takes up to `limit`.
    #[inline]
    pub(crate) fn receive(
        queue: &RawQueue,
        limit: usize,
        deadline: Deadline,
    ) -> Result<Self, GetError> {
        let mut messages = MessageBatch::borrow();
        queue.get(messages.get(), limit, deadline)?;
        Ok(Self(messages))
    }

    /// About how many bytes the first message holds.
    #[inline]
    pub(crate) fn weight(&mut self) -> u64 {
        let first = self.0.get().envelopes.front();
        first.map_or(0, |first| first.weight + first.descriptors as u64 * DESCRIPTOR_WEIGHT)
    }

    /// Takes the tag off the first message, which must be decoded before the next. Also says
    /// whether it is a failure.
    #[inline]
    pub(crate) fn next_tag(&mut self) -> Option<(Tag, bool)> {
        let batch = self.0.get();
        batch.envelopes.front_mut()?.len -= TAG;
        let word = u64::from_le_bytes(batch.take_bytes(TAG).try_into().ok()?);
        Some((Tag(word & !IS_FAILURE), word & IS_FAILURE != 0))
    }

    /// What is left of the messages.
    #[inline]
    pub(crate) fn into_batch(self) -> SpareBatch {
        self.0
    }

    /// The messages, for a driver that takes them apart itself.
    #[inline]
    pub(crate) fn batch(&mut self) -> &mut MessageBatch {
        self.0.get()
    }

    /// Decodes the first message. It is gone afterwards, even if its type's code panics.
    #[inline]
    pub(crate) fn decode<T: DeserializeOwned, R: ReducerSet>(&mut self) -> Result<T, GetError> {
        let batch = self.0.get();
        let end = batch.start + batch.envelopes.front().map_or(0, |first| first.len);
        let decoded = panic::catch_unwind(AssertUnwindSafe(|| batch.decode::<T, R>()));
        batch.start = end;
        decoded.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}
