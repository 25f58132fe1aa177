//! Messages for the pool, which must know what a message is before it risks decoding it.

use std::os::fd::BorrowedFd;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batch::{Batch, Borrowed};
use super::protocol::{Bell, Host, Protocol};
use super::wait::SleepHost;
use super::{GetError, PutError, Receiver, Sender};
use crate::pickle::{Encoder, ReducerSet};
use crate::shm::{self, MemoryError};
use crate::sys::poll;
use crate::sys::time::Deadline;

const TAG: usize = size_of::<u64>();

/// What a descriptor counts for, since a queue holds few of them.
const DESCRIPTOR_WEIGHT: u64 = 1 << 20;

/// A stopped peer may hold up the look at other descriptors for this long.
const TURN: Duration = Duration::from_millis(2);

/// Messages that each have a number in front of their pickle.
pub(crate) struct Tagged(Borrowed);

impl Tagged {
    #[inline]
    pub(crate) fn encode<T: Serialize + ?Sized, R: ReducerSet>(
        value: &T,
        sender: &Sender<(), R>,
    ) -> Result<Self, PutError> {
        let mut message = Batch::borrow();
        let batch = message.get();
        batch.bytes.extend_from_slice(&[0; TAG]);
        let encoder = Encoder::new().reducers::<R>();
        batch.encode(value, encoder, sender.0.raw.arena(), Deadline::Never)?;
        batch.envelopes[0].len += TAG;
        Ok(Self(message))
    }

    /// Sends what [`encode`](Self::encode) made.
    #[inline]
    pub(crate) fn send<R>(mut self, tag: u64, sender: &Sender<(), R>) -> Result<(), PutError> {
        let batch = self.0.get();
        batch.bytes[..TAG].copy_from_slice(&tag.to_le_bytes());
        sender.0.raw.put(batch, Deadline::Never)
    }

    /// Waits for a message, and takes up to `limit`.
    #[inline]
    pub(crate) fn receive<R>(
        receiver: &Receiver<(), R>,
        limit: usize,
        deadline: Deadline,
    ) -> Result<Self, GetError> {
        let mut messages = Batch::borrow();
        receiver.0.raw.get(messages.get(), limit, deadline)?;
        Ok(Self(messages))
    }

    /// About how many bytes the first message holds.
    #[inline]
    pub(crate) fn weight(&mut self) -> u64 {
        let first = self.0.get().envelopes.front();
        first.map_or(0, |first| first.weight + first.descriptors as u64 * DESCRIPTOR_WEIGHT)
    }

    /// Takes the tag off the first message, which must be decoded before the next.
    #[inline]
    pub(crate) fn next_tag(&mut self) -> Option<u64> {
        let batch = self.0.get();
        batch.envelopes.front_mut()?.len -= TAG;
        batch.take_bytes(TAG).try_into().ok().map(u64::from_le_bytes)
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

/// A message that is encoded once, and sent any number of times.
pub(crate) struct Sealed(Batch);

impl Sealed {
    pub(crate) fn new<T: Serialize, R: ReducerSet>(value: &T) -> Result<Self, PutError> {
        let (mut batch, arena) = (Batch::default(), shm::home()?);
        batch.encode(value, Encoder::new().reducers::<R>(), &arena, Deadline::Never)?;
        Ok(Self(batch))
    }

    /// Sends it on a queue of this process's own arena. Its blocks are not copied.
    pub(crate) fn send<T, R>(&self, sender: &Sender<T, R>) -> Result<(), PutError> {
        let Batch { envelopes, bytes, leases, descriptors, .. } = &self.0;
        let leases = leases.iter().map(|lease| lease.duplicate());
        let descriptors = descriptors.iter().map(|descriptor| descriptor.try_clone());
        let mut copy = Batch {
            envelopes: envelopes.clone(),
            bytes: bytes.clone(),
            start: 0,
            leases: leases.collect::<Result<_, MemoryError>>()?,
            descriptors: descriptors.collect::<Result<_, _>>().map_err(PutError::Io)?,
        };
        sender.0.raw.put(&mut copy, Deadline::Never)
    }
}

impl<T, R> Sender<T, R> {
    /// How many messages have ever been put.
    #[inline]
    pub(crate) fn sent(&self) -> u64 {
        self.0.raw.ledger().tail.number()
    }

    /// How many have ever been taken.
    pub(crate) fn taken(&self) -> u64 {
        self.0.raw.ledger().head.number()
    }
}

impl<T, R> Receiver<T, R> {
    /// Waits for a message, or for one of `others` to be readable. It may return for nothing.
    pub(crate) fn wait_with<'a>(
        &'a self,
        others: impl Iterator<Item = BorrowedFd<'a>>,
        deadline: Deadline,
    ) {
        let raw = &self.0.raw;
        if !raw.spin(Bell::Message, deadline, || raw.has_message())
            && !raw.tidy()
            && raw.silence_messages(Deadline::after(deadline.slice(TURN))) == Ok(true)
        {
            let all = others.chain([raw.bell(Bell::Message)]);
            raw.receive_end().spinner.sleep(|| poll::wait(all, deadline));
        }
    }
}
