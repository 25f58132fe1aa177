//! All that the Python package uses of this crate, besides its public API. This is no part of that
//! API, and any release may change it.
//!
//! The package brings its own picklers, so a message here is a finished pickle with the blocks and
//! descriptors that it refers to. Nothing in this module writes to a block that another can see:
//! it hands out addresses, and the package answers for what is done with them.

#![allow(missing_debug_implementations)]

mod block;
mod channel;
#[cfg(feature = "files")]
mod files;
#[cfg(feature = "files")]
mod loaded;
mod messages;
mod pool;
mod seat;
mod tasks;

pub use crate::data::cache::Store;
pub use crate::sys::limits::usable_memory;
pub use crate::sys::shield::{shield_from_ctrl_c, shield_from_sigterm};
pub use block::{HeldBlock, OwnMemory, Voucher};
pub use channel::{Sink, Source};
#[cfg(feature = "files")]
pub use files::{Holding, Pickled, PythonBytes, metadata_in};
#[cfg(feature = "files")]
pub use loaded::{ArraysIn, Loaded, LoadedMemory, Program};
pub use messages::{Message, Messages, Pickle, Readers};
pub use pool::{Arrival, KeptJob, Pool, Worker};
pub use seat::{Seat, end_with_parent};

#[cfg(feature = "files")]
pub use crate::{
    formats::load::FileSource,
    pickle::limits::{too_deep, too_many},
    pickle::ops::{Container, Items, Lexer, Op},
    sys::watch::Watch,
};

pub use crate::process::engine::{Death, Event, Failed, JobLimits, Places, Tagged, Why};
pub use crate::queue::{
    BroadcastOptions, MAX_INLINE, Pause, RawBroadcast, RawQueue, RawSubscriber, SHORT_PICKLE,
    Status, Waiting,
};
pub use crate::shm::tidy;
pub use crate::sys::fork::generation as fork_generation;
pub use crate::sys::futex;
pub use crate::sys::socket::MAX_DESCRIPTORS;
pub use crate::sys::time::{Deadline, now, thread_time};
pub use crate::tensor::{ELEMENT_TYPES, ElementType, RawView, SHARED_FROM};

/// The opcodes, for the package's own pickler.
pub mod opcode {
    pub use crate::pickle::opcode::*;
}

/// Like [`trim`](crate::trim), with a deadline for the arena's lock.
pub fn trim(deadline: Deadline) -> Result<u64, crate::memory::MemoryError> {
    crate::shm::trim_by(deadline)
}

/// An empty file in memory, with no name. Some builds of Python cannot make one.
pub fn anonymous_file() -> std::io::Result<std::os::fd::OwnedFd> {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    Ok(memfd_create("pickling-queue-batches", MFdFlags::MFD_CLOEXEC)?)
}
