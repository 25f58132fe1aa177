//! Why a message did not go in or come out.

use std::{fmt, io};

use super::host::Stop;
use crate::pickle;
use crate::shm::MemoryError;
use crate::sys::checked::Closed;

/// A message was not put. Nothing of it is left in the queue.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PutError {
    /// The queue is at its capacity, and the call does not wait.
    #[error("the queue is full")]
    Full,
    /// The queue stayed at its capacity until the deadline.
    #[error("timed out waiting for room in the queue")]
    Timeout,
    /// A lock stayed held past the deadline.
    #[error("the queue stayed locked past the deadline; a peer may be stopped")]
    Busy,
    /// Every receiver is gone.
    #[error("every receiver of the queue is gone")]
    Disconnected,
    /// The queue was shut down.
    #[error("the queue was shut down")]
    Shutdown,
    /// The value could not be pickled.
    #[error("cannot encode the message: {0}")]
    Encode(pickle::Error),
    /// Shared memory could not be had.
    #[error(transparent)]
    Memory(MemoryError),
    /// The message's descriptors could not be sent.
    #[error("cannot send the message's descriptors: {0}")]
    Io(io::Error),
}

/// Of several messages, only the first few were put.
#[derive(Debug, thiserror::Error)]
#[error("{error}, after {count} of the messages")]
#[non_exhaustive]
pub struct PartlyPut {
    /// How many of the values are in the queue, which may be zero.
    pub count: usize,
    /// Why the next value was not sent.
    pub error: PutError,
}

/// A value was not sent, and is given back.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Unsent<T> {
    /// The value.
    pub value: T,
    /// Why the value was not sent.
    pub error: PutError,
}

/// The output leaves out the value, which may be large.
impl<T> fmt::Debug for Unsent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unsent").field("error", &self.error).finish_non_exhaustive()
    }
}

/// No message was got. Only [`Decode`](Self::Decode) consumes one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GetError {
    /// There is no message, and the call does not wait.
    #[error("the queue is empty")]
    Empty,
    /// No message came before the deadline.
    #[error("timed out waiting for a message")]
    Timeout,
    /// A message is ready, but the lock stayed held past the deadline.
    #[error(
        "a message is ready, but the queue stayed locked past the deadline; a peer may be stopped"
    )]
    Busy,
    /// There is no message, and every sender has been dropped.
    #[error("the queue is empty and every sender is gone")]
    Disconnected,
    /// There is no message, and every sender is gone, but one was not dropped: its process was killed,
    /// exited or panicked. So it may not have sent all that it meant to.
    #[error("the queue is empty and every sender is gone, but one died before it was dropped")]
    SenderDied,
    /// There is no message, and the queue was shut down.
    #[error("the queue is empty and was shut down")]
    Shutdown,
    /// The message does not decode as this type. It is consumed, and the queue goes on.
    #[error("cannot decode the message: {0}")]
    Decode(pickle::Error),
    /// The message's shared memory could not be attached.
    #[error(transparent)]
    Memory(MemoryError),
    /// The message's descriptors could not be received, as when this process has too many.
    #[error("cannot receive the message's descriptors: {0}")]
    Io(io::Error),
}

impl From<PartlyPut> for PutError {
    fn from(partly: PartlyPut) -> Self {
        partly.error
    }
}

impl From<MemoryError> for PutError {
    fn from(error: MemoryError) -> Self {
        if matches!(error, MemoryError::Busy) { Self::Busy } else { Self::Memory(error) }
    }
}

impl From<MemoryError> for GetError {
    fn from(error: MemoryError) -> Self {
        if matches!(error, MemoryError::Busy) { Self::Busy } else { Self::Memory(error) }
    }
}

impl From<Stop> for PutError {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::WouldWait => Self::Full,
            Stop::Timeout => Self::Timeout,
            Stop::Busy => Self::Busy,
            Stop::Disconnected | Stop::SenderDied => Self::Disconnected,
            Stop::Shutdown => Self::Shutdown,
            Stop::Closed => Self::Memory(MemoryError::Os(Closed.into())),
            Stop::Os(cause) => Self::Memory(MemoryError::Os(cause.into())),
        }
    }
}

impl From<Stop> for GetError {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::WouldWait => Self::Empty,
            Stop::Timeout => Self::Timeout,
            Stop::Busy => Self::Busy,
            Stop::Disconnected => Self::Disconnected,
            Stop::SenderDied => Self::SenderDied,
            Stop::Closed => Self::Memory(MemoryError::Os(Closed.into())),
            Stop::Os(cause) => Self::Memory(MemoryError::Os(cause.into())),
            Stop::Shutdown => Self::Shutdown,
        }
    }
}
