//! The queue of bytes, for the Python package. This is no part of the API, and any release may
//! change it.
//!
//! The binding brings its own pickler, so a message here is a finished pickle with the blocks and
//! descriptors that it refers to. Nothing in this module writes to a block that another can see:
//! it hands out addresses, and the binding answers for what is done with them.

mod block;
mod channel;
mod messages;
mod waiting;

pub use block::{Block, OwnMemory, Voucher};
pub use channel::Channel;
pub use messages::{Message, Messages, Pickle};
pub use waiting::Waiting;

pub use crate::sys::fork::generation as fork_generation;
pub use crate::sys::futex;
pub use crate::sys::socket::MAX_DESCRIPTORS;
pub use crate::sys::time::{Deadline, now};
pub use crate::tensor::{RawView, SHARED_FROM};

pub use super::batch::MAX_INLINE;
pub use super::tally::Tally;

/// Like [`trim`](crate::trim), with a deadline for the arena's lock.
pub fn trim(deadline: Deadline) -> Result<u64, crate::MemoryError> {
    crate::shm::trim_by(deadline)
}
