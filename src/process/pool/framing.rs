//! The pool's messages: a tag, and then a pickle. The tag says which job a message belongs to, so
//! that is known even if decoding it kills the process.

use std::panic::{self, AssertUnwindSafe};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::pickle::{Encoder, ReducerSet};
use crate::queue::{GetError, MessageBatch, PutError, Receiver, Sender, SpareBatch};
use crate::sys::time::Deadline;

const TAG: usize = size_of::<u64>();

/// What a descriptor counts for, since a queue holds few of them.
const DESCRIPTOR_WEIGHT: u64 = 1 << 20;

/// Messages that each have a number in front of their pickle.
pub(super) struct Tagged(SpareBatch);

impl Tagged {
    #[inline]
    pub(super) fn encode<T: Serialize + ?Sized, R: ReducerSet>(
        value: &T,
        sender: &Sender<(), R>,
    ) -> Result<Self, PutError> {
        let mut message = MessageBatch::borrow();
        let batch = message.get();
        batch.bytes.extend_from_slice(&[0; TAG]);
        let encoder = Encoder::new().reducers::<R>();
        batch.encode(value, encoder, sender.raw().arena(), Deadline::Never)?;
        batch.envelopes[0].len += TAG;
        Ok(Self(message))
    }

    /// Sends what [`encode`](Self::encode) made.
    #[inline]
    pub(super) fn send<R>(mut self, tag: u64, sender: &Sender<(), R>) -> Result<(), PutError> {
        let batch = self.0.get();
        batch.bytes[..TAG].copy_from_slice(&tag.to_le_bytes());
        sender.raw().put(batch, Deadline::Never)
    }

    /// Waits for a message, and takes up to `limit`.
    #[inline]
    pub(super) fn receive<R>(
        receiver: &Receiver<(), R>,
        limit: usize,
        deadline: Deadline,
    ) -> Result<Self, GetError> {
        let mut messages = MessageBatch::borrow();
        receiver.raw().get(messages.get(), limit, deadline)?;
        Ok(Self(messages))
    }

    /// About how many bytes the first message holds.
    #[inline]
    pub(super) fn weight(&mut self) -> u64 {
        let first = self.0.get().envelopes.front();
        first.map_or(0, |first| first.weight + first.descriptors as u64 * DESCRIPTOR_WEIGHT)
    }

    /// Takes the tag off the first message, which must be decoded before the next.
    #[inline]
    pub(super) fn next_tag(&mut self) -> Option<u64> {
        let batch = self.0.get();
        batch.envelopes.front_mut()?.len -= TAG;
        batch.take_bytes(TAG).try_into().ok().map(u64::from_le_bytes)
    }

    /// Decodes the first message. It is gone afterwards, even if its type's code panics.
    #[inline]
    pub(super) fn decode<T: DeserializeOwned, R: ReducerSet>(&mut self) -> Result<T, GetError> {
        let batch = self.0.get();
        let end = batch.start + batch.envelopes.front().map_or(0, |first| first.len);
        let decoded = panic::catch_unwind(AssertUnwindSafe(|| batch.decode::<T, R>()));
        batch.start = end;
        decoded.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}
