//! Encoding a message without waiting for the arena's lock.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;

use super::PutError;
use super::batch::{Envelope, MessageBatch, out_of_band};
use crate::pickle::{Buffer, Encoder};
use crate::shm::Arena;
use crate::sys::time::Deadline;
use crate::tensor::Storage;

/// A deadline that spares the caller even the wait for a lock.
pub(crate) fn at_once() -> Deadline {
    Deadline::At(Instant::now())
}

/// A message that no longer needs its value.
pub(super) enum Encoded {
    Placed(MessageBatch),
    /// The message's large buffers are not all in the arena yet, which may be locked.
    Unplaced {
        pickle: Vec<u8>,
        buffers: Vec<Buffer>,
        descriptors: Vec<OwnedFd>,
    },
}

impl Encoded {
    /// `value` is serialized once only, since a second time may not give the same.
    pub(super) fn new<T: Serialize>(
        value: &T,
        encoder: Encoder,
        arena: &Arc<Arena>,
    ) -> Result<Self, PutError> {
        let (mut pickle, mut buffers, mut descriptors) = (Vec::new(), Vec::new(), Vec::new());
        let keep = &mut |bytes: &[u8], owner: Option<&Buffer>| {
            buffers.push(owner.cloned().unwrap_or_else(|| copy_of(bytes, arena)));
            Ok(())
        };
        let encoded =
            encoder.encode(value, &mut pickle, Some(out_of_band(keep)), Some(&mut descriptors));
        encoded.map_err(PutError::Encode)?;
        Ok(Self::Unplaced { pickle, buffers, descriptors })
    }

    /// The message's batch. This fails with `Busy` while the arena is locked, and can be tried again.
    pub(super) fn placed(&mut self, arena: &Arc<Arena>) -> Result<&mut MessageBatch, PutError> {
        match self {
            Self::Placed(batch) => Ok(batch),
            Self::Unplaced { pickle, buffers, descriptors } => {
                let mut batch = MessageBatch::default();
                batch.add(arena, at_once(), |out, place, _| {
                    out.extend_from_slice(pickle);
                    buffers.iter().try_for_each(|buffer| place(buffer, Some(buffer)))
                })?;
                if batch.is_bare() {
                    batch.seal(0);
                }
                // The descriptors are moved last, when no further try can need them.
                let envelope = Envelope { descriptors: descriptors.len(), ..batch.envelopes[0] };
                batch.envelopes[0] = envelope.checked()?;
                batch.descriptors.extend(descriptors.drain(..));
                *self = Self::Placed(batch);
                self.placed(arena)
            }
        }
    }
}

/// The copy is in the arena if that can be had at once, and then needs no second copy.
fn copy_of(bytes: &[u8], arena: &Arc<Arena>) -> Buffer {
    match arena.copy_in(bytes, at_once()) {
        Ok(lease) => Buffer::new(Storage::leased(lease)),
        Err(_) => bytes.to_vec().into(),
    }
}
