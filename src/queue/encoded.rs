//! A message that is encoded once, and sent any number of times.

use serde::Serialize;

use super::batch::MessageBatch;
use super::{PutError, Sender};
use crate::pickle::{Encoder, ReducerSet};
use crate::shm::{self};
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
        let mut copy = MessageBatch::default();
        self.0.copy_to(&mut copy)?;
        sender.0.raw.put(&mut copy, Deadline::Never)
    }
}
