//! Messages outside the queue: encoded and not yet put, or taken and not yet decoded.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::placer::Placer;
use super::{GetError, PutError};
use crate::pickle::{self, Buffer, BufferSink, ColdBox, Decoder, Encoder, OutOfBand, ReducerSet};
use crate::shm::{Arena, Lease, MemoryError};
use crate::sys::socket::MAX_DESCRIPTORS;
use crate::sys::time::Deadline;
use crate::tensor::{SHARED_FROM, Storage, views_its_buffer};

/// A longer pickle gets a block of its own, so that it is copied outside the locks.
pub const MAX_INLINE: usize = 16 << 10;

/// A ticket has 24 bits for its number of leases.
const MAX_LEASES: usize = (1 << 24) - 1;

/// Messages in order, with their parts end to end.
///
/// A lone message that is only a pickle may go *bare*, with no envelope, which is quicker.
#[derive(Default)]
pub(crate) struct MessageBatch {
    pub envelopes: VecDeque<Envelope>,
    /// The pickles, of which the first starts at `start`.
    pub bytes: Vec<u8>,
    pub start: usize,
    pub leases: VecDeque<Lease>,
    pub descriptors: VecDeque<OwnedFd>,
}

/// How much of each part is one message's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Envelope {
    pub len: usize,
    pub leases: usize,
    pub descriptors: usize,
    /// Whether the pickle is in the last of the leased blocks.
    pub spilled: bool,
    /// Whether the sender gave up its frozen blocks, so that Python may write them.
    pub given: bool,
    /// Whether the message came by a broadcast, so that Python must copy before it writes after all.
    pub has_other_readers: bool,
    /// What it counts for against a capacity in bytes. A message of no weight always has room.
    pub weight: u64,
}

impl Envelope {
    /// Fails if a ticket cannot hold this much.
    #[inline]
    pub(crate) fn checked(self) -> Result<Self, PutError> {
        if self.descriptors > MAX_DESCRIPTORS || self.leases > MAX_LEASES {
            return Err(too_many(self.descriptors));
        }
        Ok(self)
    }
}

impl MessageBatch {
    /// An empty batch that this thread keeps, so that a message needs no allocation.
    #[inline]
    pub(crate) fn borrow() -> SpareBatch {
        SpareBatch(ColdBox(SPARE.try_with(Cell::take).ok().flatten()))
    }

    /// Adds a message, with its large buffers in `arena`. After an error the batch is of no use.
    #[inline]
    pub(crate) fn encode<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
        encoder: Encoder,
        arena: &Arc<Arena>,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        let (start, count) = (self.bytes.len(), self.envelopes.len());
        self.encode_bare(value, encoder, arena, deadline)?;
        if self.envelopes.len() == count {
            self.seal(start);
        }
        Ok(())
    }

    /// Like [`encode`](Self::encode), but leaves the message bare if it can be.
    #[inline(always)]
    pub(super) fn encode_bare<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
        encoder: Encoder,
        arena: &Arc<Arena>,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        self.add(arena, deadline, |pickle, place, descriptors| {
            encoder.encode(value, pickle, Some(out_of_band(place)), Some(descriptors))
        })
    }

    #[inline]
    pub(super) fn is_bare(&self) -> bool {
        self.envelopes.is_empty()
    }

    /// Gives an envelope to the bare message whose pickle begins at `start`.
    #[inline]
    pub(super) fn seal(&mut self, start: usize) {
        let len = self.bytes.len() - start;
        self.envelopes.push_back(Envelope { len, weight: len as u64, ..Envelope::default() });
    }

    /// Adds the message that `write` writes: its pickle, its large buffers, and its descriptors.
    /// It is left bare if it can be.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        arena: &Arc<Arena>,
        deadline: Deadline,
        write: impl FnOnce(
            &mut Vec<u8>,
            &mut BufferSink<'_>,
            &mut Vec<OwnedFd>,
        ) -> Result<(), pickle::Error>,
    ) -> Result<(), PutError> {
        let (start, mut placer, mut descriptors) = (self.bytes.len(), None, Vec::new());
        let place = &mut |bytes: &[u8], owner: Option<&Buffer>| {
            placer.get_or_insert_with(|| Placer::new(arena, deadline)).place(bytes, owner)
        };
        let written = write(&mut self.bytes, place, &mut descriptors);
        let placer = match placer {
            Some(placer) => placer,
            None if written.is_ok()
                && descriptors.is_empty()
                && self.bytes.len() - start <= MAX_INLINE =>
            {
                // There is nothing to drop, but the compiler would make a call to find that out.
                std::mem::forget(placer);
                return Ok(());
            }
            None => Placer::new(arena, deadline),
        };
        self.add_parts(start, written, placer, descriptors)
    }

    /// Finishes a message that is more than the short pickle from `start` on.
    #[inline(never)]
    fn add_parts(
        &mut self,
        start: usize,
        written: Result<(), pickle::Error>,
        mut placer: Placer<'_>,
        descriptors: Vec<OwnedFd>,
    ) -> Result<(), PutError> {
        if let Err(error) = written {
            return Err(placer.failure.map_or(PutError::Encode(error), Into::into));
        }
        let spilled = self.bytes.len() - start > MAX_INLINE;
        if spilled {
            placer.copy(&self.bytes[start..])?;
            self.bytes.truncate(start);
        }
        let len = self.bytes.len() - start;
        let envelope = Envelope {
            len,
            leases: placer.leases.len(),
            descriptors: descriptors.len(),
            spilled,
            weight: placer.weight + len as u64,
            ..Envelope::default()
        };
        self.envelopes.push_back(envelope.checked()?);
        self.leases.extend(placer.leases);
        self.descriptors.extend(descriptors);
        Ok(())
    }

    /// Adds copies of its messages to `other`. Their blocks are held once more, and not copied.
    pub(crate) fn copy_to(&self, other: &mut Self) -> Result<(), PutError> {
        other.envelopes.extend(&self.envelopes);
        other.bytes.extend_from_slice(&self.bytes[self.start..]);
        for lease in &self.leases {
            other.leases.push_back(lease.duplicate()?);
        }
        for descriptor in &self.descriptors {
            other.descriptors.push_back(descriptor.try_clone().map_err(PutError::Io)?);
        }
        Ok(())
    }

    /// Takes the first message's pickle off the front.
    #[inline]
    pub(crate) fn take_bytes(&mut self, len: usize) -> &[u8] {
        self.start += len;
        &self.bytes[self.start - len..self.start]
    }

    /// Decodes the first message. Decoded or not, it is gone afterwards.
    #[inline]
    pub(crate) fn decode<T: DeserializeOwned, R: ReducerSet>(&mut self) -> Result<T, GetError> {
        let envelope = self.envelopes.pop_front().ok_or(GetError::Empty)?;
        if envelope.leases + envelope.descriptors == 0
            && let Some(value) = pickle::read_plain(&self.bytes[self.start..][..envelope.len])
        {
            self.start += envelope.len;
            return Ok(value);
        }
        self.decode_parts(envelope, Decoder::new().reducers::<R>()).map_err(GetError::Decode)
    }

    #[inline(never)]
    fn decode_parts<T: DeserializeOwned>(
        &mut self,
        envelope: Envelope,
        decoder: Decoder<'_>,
    ) -> Result<T, pickle::Error> {
        let descriptors = self.descriptors.drain(..envelope.descriptors).collect();
        let leases = self.leases.drain(..envelope.leases);
        let mut buffers: Vec<_> = leases.map(|lease| Buffer::new(Storage::leased(lease))).collect();
        let spill = envelope.spilled.then(|| buffers.pop()).flatten();
        let inline = self.take_bytes(envelope.len);
        if let Some(value) = spill.as_deref().and_then(pickle::read_plain) {
            return Ok(value);
        }
        decoder.buffers(&buffers).decode(spill.as_deref().unwrap_or(inline), Some(descriptors))
    }
}

/// How a message leaves its large buffers to `place`.
#[inline(always)]
pub(super) fn out_of_band<'a>(place: &'a mut BufferSink<'a>) -> OutOfBand<'a> {
    OutOfBand { threshold: SHARED_FROM, keeps_type: true, views_its_buffer, place }
}

thread_local! {
    static SPARE: Cell<Option<Box<MessageBatch>>> = const { Cell::new(None) };
}

/// A batch that goes back to its thread when it is dropped.
pub(crate) struct SpareBatch(ColdBox<MessageBatch>);

impl SpareBatch {
    #[inline]
    pub(crate) fn get(&mut self) -> &mut MessageBatch {
        self.0.get_or_insert_default()
    }
}

impl Drop for SpareBatch {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(batch) = &mut *self.0 else { return };
        // What is left over or overgrown is simply dropped.
        let unfinished = batch.envelopes.len() | batch.leases.len() | batch.descriptors.len();
        if unfinished == 0 && batch.bytes.capacity() <= 1 << 20 {
            batch.bytes.clear();
            batch.start = 0;
            let _ = SPARE.try_with(|spare| *self.0 = spare.replace(self.0.take()));
        }
    }
}

#[cold]
fn too_many(descriptors: usize) -> PutError {
    if descriptors <= MAX_DESCRIPTORS {
        return MemoryError::Leases { leases: MAX_LEASES }.into();
    }
    PutError::Io(io::Error::new(
        io::ErrorKind::InvalidInput,
        format!(
            "there are {descriptors}, and a message can carry {MAX_DESCRIPTORS}; a queue takes up to 5"
        ),
    ))
}
