//! The queue of bytes, for the Python package. This is no part of the API, and any release may
//! change it.
//!
//! The binding brings its own pickler, so a message here is a finished pickle with the blocks and
//! descriptors that it refers to. Nothing in this module writes to a block that another can see:
//! it hands out addresses, and the binding answers for what is done with them.

mod block;
mod channel;
mod messages;

pub use block::{Block, PrivateView};
pub use channel::Channel;
pub use messages::{Message, Messages, Pickle};

pub use crate::sys::futex;
pub use crate::sys::socket::MAX_DESCRIPTORS;
pub use crate::sys::time::{Deadline, now};
pub use crate::tensor::{RawView, SHARED_FROM};

pub use super::batch::MAX_INLINE;
