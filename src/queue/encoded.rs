//! A message that is encoded once, and sent any number of times.

use serde::Serialize;

use super::batch::MessageBatch;
use super::{PutError, Sender};
use crate::pickle::{Encoder, ReducerSet};
use crate::shm::{self, MemoryError};
use crate::sys::time::Deadline;

pub(crate) struct EncodedMessage(MessageBatch);

impl EncodedMessage {
    pub(crate) fn new<T: Serialize, R: ReducerSet>(value: &T) -> Result<Self, PutError> {
        let (mut batch, arena) = (MessageBatch::default(), shm::home()?);
        batch.encode(value, Encoder::new().reducers::<R>(), &arena, Deadline::Never)?;
        Ok(Self(batch))
    }

    /// Sends it on a queue of this process's own arena. Its blocks are not copied.
    pub(crate) fn send<T, R>(&self, sender: &Sender<T, R>) -> Result<(), PutError> {
        let MessageBatch { envelopes, bytes, leases, descriptors, .. } = &self.0;
        let leases = leases.iter().map(|lease| lease.duplicate());
        let descriptors = descriptors.iter().map(|descriptor| descriptor.try_clone());
        let mut copy = MessageBatch {
            envelopes: envelopes.clone(),
            bytes: bytes.clone(),
            start: 0,
            leases: leases.collect::<Result<_, MemoryError>>()?,
            descriptors: descriptors.collect::<Result<_, _>>().map_err(PutError::Io)?,
        };
        sender.0.raw.put(&mut copy, Deadline::Never)
    }
}
