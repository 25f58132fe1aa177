//! The sizes of the arena's tables, and of its steps of work.
//!
//! A debug build that is run with `PICKLING_QUEUE_SHRINK_LIMITS` set makes them so small that ordinary
//! tests fill the tables and stop half-way through every kind of work. `scripts/test` runs the suite
//! that way too. In any other build they are constants.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A limit's real value, and the smaller one that tests may ask for.
pub(super) struct Limit<T> {
    pub real: T,
    shrunk: T,
}

impl<T> Limit<T> {
    const fn new(real: T, shrunk: T) -> Self {
        Self { real, shrunk }
    }

    #[inline]
    pub(super) fn get(self) -> T {
        if cfg!(debug_assertions) && are_shrunk() { self.shrunk } else { self.real }
    }
}

fn are_shrunk() -> bool {
    const UNKNOWN: u8 = 2;
    // This is not a `OnceLock`, which a fork could copy while another thread has it locked.
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        ANSWER.store(std::env::var_os("PICKLING_QUEUE_SHRINK_LIMITS").is_some().into(), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

/// The most blocks and members that an arena has room for.
pub(super) const MAX_BLOCKS: Limit<u64> = Limit::new(1 << 22, 1 << 15);
pub(super) const MAX_MEMBERS: Limit<u64> = Limit::new(4096, 128);

/// The suspects that an allocation looks at for one to reuse, before it takes the lock.
pub(super) const REUSE_LOOKS: Limit<usize> = Limit::new(64, 2);

/// The time that one call gives to housekeeping. It always does at least one step.
pub(super) const TURN: Limit<Duration> = Limit::new(Duration::from_micros(250), Duration::ZERO);
/// The groups that one step of a sweep visits.
pub(super) const GROUPS_PER_STEP: Limit<usize> = Limit::new(64, 1);
/// The members that one tick asks the kernel about.
pub(super) const MEMBERS_PER_TICK: Limit<usize> = Limit::new(64, 2);

/// How often an arena in use is searched for garbage, dead members and idle pages.
pub(super) const TICK_MILLIS: Limit<u64> = Limit::new(200, 5);
/// How long free pages stay cached.
pub(super) const CACHE_MILLIS: u64 = 1000;
/// The longest pause of a [rhythm](super::rhythm) over which they are kept.
pub(super) const LONGEST_PAUSE_MILLIS: u64 = 30_000;
/// Fewer bytes than this are not worth waking for, giving back at once, or keeping for a rhythm.
pub(super) const LITTLE: u64 = 256 << 10;
/// How long a reader sleeps before it wakes, once, to give cached pages back.
pub(super) const IDLE_AFTER: Duration = Duration::from_millis(1500);

/// How many [windows](super::window) that forks have retired may be kept alive, before small
/// blocks are copied instead, and before all are.
pub(super) const WINDOWS_FOR_SMALL: Limit<usize> = Limit::new(32, 2);
pub(super) const WINDOWS: Limit<usize> = Limit::new(1024, 4);
