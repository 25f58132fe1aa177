//! The arena: one sparse file of shared memory, cut into blocks that are kept alive by leases.
//!
//! There are no reference counts and no free lists to go wrong in a crash. A lease is an entry in
//! a shared table that names a block and its holder, which is a live process or an unread ticket.
//! A block that no valid lease names is garbage, and free space is whatever lies between blocks.
//! So cleaning up after a killed process is the same work as cleaning up after a live one.
//!
//! - [`layout`] says what lies where, and [`arena`] maps it.
//! - [`member`] gives a process its part of the lease table, and [`registry`] carries that over a
//!   fork.
//! - [`lease`] takes and drops leases, without the arena's lock.
//! - [`heap`] allocates, [`collect`] finds the garbage, and [`cache`] gives idle pages back, all
//!   under the arena's lock.
//! - [`ledger`] is how a queue tells the arena which tickets are unread.

#[allow(unsafe_code)]
mod arena;
mod cache;
mod collect;
mod error;
mod heap;
mod layout;
#[allow(unsafe_code)]
mod lease;
#[allow(unsafe_code)]
mod ledger;
mod limit;
mod member;
mod registry;

pub(crate) use arena::Arena;
pub use error::MemoryError;
pub(crate) use heap::Patience;
pub(crate) use layout::{Block, LAYOUT_VERSION};
pub(crate) use lease::{Exclusive, Lease};
pub(crate) use ledger::{Anchor, Ledger, Line, Mark, Word};
pub use limit::set_memory_limit;
pub(crate) use registry::{home, move_home, watch_forks};
