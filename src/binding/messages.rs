//! Finished pickles, on their way into a channel or out of one.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{HeldBlock, Sink};
use crate::queue::{Envelope, MAX_INLINE, MessageBatch, PutError, SpareBatch};
use crate::shm::MemoryError;

/// Where a message's pickle lies.
pub enum Pickle<'a> {
    /// In its ticket, which takes up to [`MAX_INLINE`] bytes.
    Inline(&'a [u8]),
    /// In a block of its own.
    Spilled(HeldBlock),
}

/// Who reads a message's blocks, besides its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readers {
    /// Nobody: the sender has given them up, as Python does, and the receiver may write them.
    None,
    /// The sender. Rust may still be reading its own, and a pool keeps a job's for another try.
    Sender,
    /// The other subscribers of a broadcast. The sender has given them up.
    Subscribers,
}

/// A pickle, and what it refers to.
pub struct Message<'a> {
    /// The pickle.
    pub pickle: Pickle<'a>,
    /// Its out-of-band buffers, in order.
    pub blocks: Vec<HeldBlock>,
    /// The descriptors that travel with it.
    pub descriptors: Vec<OwnedFd>,
    /// Who else may be reading those of its blocks that are not shared on purpose.
    pub readers: Readers,
}

impl<'a> Message<'a> {
    /// One of Python's that refers to nothing.
    #[inline]
    pub fn plain(pickle: &'a [u8]) -> Self {
        let (blocks, descriptors) = (Vec::new(), Vec::new());
        Self { pickle: Pickle::Inline(pickle), blocks, descriptors, readers: Readers::None }
    }

    #[inline]
    pub(super) fn pop_from(batch: &'a mut MessageBatch) -> Option<Self> {
        let envelope = batch.envelopes.pop_front()?;
        let (mut blocks, mut descriptors) = (Vec::new(), Vec::new());
        if envelope.leases + envelope.descriptors > 0 {
            blocks.extend(batch.leases.drain(..envelope.leases).map(HeldBlock));
            descriptors.extend(batch.descriptors.drain(..envelope.descriptors));
        }
        let spill = envelope.spilled.then(|| blocks.pop()).flatten();
        let pickle = spill.map_or(Pickle::Inline(batch.take_bytes(envelope.len)), Pickle::Spilled);
        let readers = match (envelope.given, envelope.has_other_readers) {
            (false, _) => Readers::Sender,
            (true, false) => Readers::None,
            (true, true) => Readers::Subscribers,
        };
        Some(Message { pickle, blocks, descriptors, readers })
    }
}

/// Messages in order.
pub struct Messages(pub(super) SpareBatch);

impl Default for Messages {
    #[inline]
    fn default() -> Self {
        Self(MessageBatch::borrow())
    }
}

impl Messages {
    /// Adds a message for `sink`. An `urgent` one will not wait for room.
    #[inline]
    pub fn push(
        &mut self,
        sink: &dyn Sink,
        Message { pickle, mut blocks, descriptors, readers }: Message<'_>,
        urgent: bool,
    ) -> Result<(), PutError> {
        let (inline, spilled) = match pickle {
            Pickle::Inline(bytes) => (bytes, false),
            Pickle::Spilled(block) => {
                blocks.push(block);
                (&[][..], true)
            }
        };
        assert!(inline.len() <= MAX_INLINE, "a long pickle is spilled");
        if !blocks.iter().all(|block| Arc::ptr_eq(block.0.arena(), sink.arena())) {
            let cause = "memory that is shared on purpose travels only on queues of its own \
                         arena if Rust may read them; open a named queue before sharing \
                         anything, or send a copy";
            return Err(MemoryError::Incompatible(cause.into()).into());
        }
        let size = inline.len() + blocks.iter().map(|block| block.0.len()).sum::<usize>();
        let envelope = Envelope {
            len: inline.len(),
            leases: blocks.len(),
            descriptors: descriptors.len(),
            spilled,
            given: readers == Readers::None,
            has_other_readers: false,
            weight: if urgent { 0 } else { size as u64 },
        };
        let batch = self.0.get();
        batch.envelopes.push_back(envelope.checked()?);
        batch.bytes.extend_from_slice(inline);
        if envelope.leases + envelope.descriptors > 0 {
            batch.leases.extend(blocks.into_iter().map(|block| block.0));
            batch.descriptors.extend(descriptors);
        }
        Ok(())
    }

    /// Takes the first message.
    #[inline]
    pub fn pop(&mut self) -> Option<Message<'_>> {
        Message::pop_from(self.0.get())
    }

    /// What the first counts for against a capacity in bytes.
    #[inline]
    pub(super) fn first_weight(&mut self) -> u64 {
        self.0.get().envelopes.front().map_or(0, |first| first.weight)
    }

    /// How many there are.
    #[inline]
    pub fn count(&mut self) -> usize {
        self.0.get().envelopes.len()
    }
}
