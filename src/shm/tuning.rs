//! The sizes of the arena's tables, and of its steps of work.
//!
//! A build with `PICKLING_QUEUE_SHRINK_LIMITS` set makes them so small that ordinary tests fill the
//! tables and stop half-way through every kind of work. `scripts/test` runs the suite that way too.

use std::time::Duration;

const fn pick<T: Copy>(real: T, shrunk: T) -> T {
    if option_env!("PICKLING_QUEUE_SHRINK_LIMITS").is_some() { shrunk } else { real }
}

/// The most blocks and members that an arena has room for.
pub(super) const MAX_BLOCKS: u64 = pick(1 << 22, 1 << 15);
pub(super) const MAX_MEMBERS: u64 = pick(4096, 128);

/// The suspects that an allocation looks at for one to reuse, before it takes the lock.
pub(super) const REUSE_LOOKS: usize = pick(64, 2);

/// The time that one call gives to housekeeping. It always does at least one step.
pub(super) const TURN: Duration = pick(Duration::from_micros(250), Duration::ZERO);
/// The groups that one step of a sweep visits.
pub(super) const GROUPS_PER_STEP: usize = pick(64, 1);
/// The members that one tick asks the kernel about.
pub(super) const MEMBERS_PER_TICK: usize = pick(64, 2);

/// How often an arena in use is searched for garbage, dead members and idle pages.
pub(super) const TICK_MILLIS: u64 = pick(200, 5);
/// How long free pages stay cached.
pub(super) const CACHE_MILLIS: u64 = 1000;
/// How long a reader sleeps before it wakes, once, to give cached pages back.
pub(super) const IDLE_AFTER: Duration = Duration::from_millis(1500);

/// How many [windows](super::window) that forks have retired may be kept alive, before small
/// blocks are copied instead, and before all are.
pub(super) const WINDOWS_FOR_SMALL: usize = pick(32, 2);
pub(super) const WINDOWS: usize = pick(1024, 4);
