//! The arena: one sparse file of shared memory, cut into blocks that live while anyone holds them.
//!
//! | Term | Meaning |
//! | --- | --- |
//! | Block | A piece of the heap with a number, and a *record* that says where it lies |
//! | Group | 64 blocks with consecutive numbers, which share one word in each table of bits |
//! | Member | A process that uses the arena. It has one bit for each block |
//! | Lease | A process's hold on a block. The member's bit is set while it has any |
//! | Claim | A queue's hold on a block, for as long as a certain ticket is unread |
//! | Voucher | A descriptor's hold on a block, for as long as it is open anywhere |
//! | Anchor | The block with a queue's state, which starts with its *ledger* of unread tickets |
//! | Garbage | A block that nothing holds. Anyone may reuse it as it is, without a lock |
//! | Suspect | A block that may be garbage, since someone has let go of it |
//! | Sweep | A walk over all groups, which finds the garbage that nobody reported |
//! | Cached | A free page that still takes memory, and so is quick to use again |
//!
//! There are no reference counts, since a kill could leave one wrong. Taking or dropping a hold is
//! a store that can be repeated, so cleaning up after a killed process is clearing its bits.
//!
//! - [`layout`] says what lies where, [`arena`] maps it in [`pieces`], and [`tuning`] bounds the work
//!   of a step.
//! - [`holds`] is how holds change hands without a lock. [`lease`], [`anchor`] and [`voucher`] are
//!   its safe faces.
//! - [`member`] enrols a process, and [`registry`] carries that over a fork. [`window`] keeps a
//!   fork from sharing what a process has received.
//! - [`allocate`] reuses garbage, or else takes the lock and has [`heap`] find room in [`runs`] of
//!   pages or in [`cells`].
//! - [`collect`] frees garbage, and [`tidy`](mod@tidy) decides when, and gives cached pages back, unless a
//!   [`rhythm`] will want them.
//! - [`usage`] says who holds what.

mod allocate;
#[allow(unsafe_code)]
mod anchor;
#[allow(unsafe_code)]
mod arena;
mod cells;
mod collect;
mod error;
mod heap;
mod holds;
mod layout;
#[allow(unsafe_code)]
mod lease;
mod ledger;
mod limit;
mod member;
mod pieces;
mod registry;
mod rhythm;
mod runs;
#[cfg(test)]
mod tests;
mod tidy;
mod tuning;
mod usage;
mod voucher;
mod window;
mod word;

pub(crate) use allocate::WaitFor;
pub use allocate::set_memory_limit;
pub(crate) use anchor::{Anchor, MAX_NAME};
pub(crate) use arena::Arena;
pub use error::MemoryError;
pub(crate) use holds::BlockId;
pub(crate) use layout::LAYOUT_VERSION;
#[cfg(test)]
pub(crate) use layout::describe_layout;
pub(crate) use lease::{Exclusive, Lease};
pub(crate) use ledger::{Ledger, Mark};
pub(crate) use limit::initial_limit;
pub(crate) use registry::{at_home, existing_home, home, move_home, watch_forks};
pub(crate) use tidy::{OpenEnd, trim_by};
pub use tidy::{tidy, trim};
pub use usage::ProcessStats;
pub(crate) use voucher::Voucher;
pub(crate) use window::Isolated;
pub(crate) use word::{Line, Word};
