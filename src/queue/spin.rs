//! Watching for a moment before sleeping, for as long as that pays.
//!
//! Waking a sleeping core costs tens of microseconds, and a busy peer usually answers in less.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::sys::time::Deadline;

/// The longest spin: enough to cover the peer's own waking.
const LIMIT: Duration = Duration::from_micros(60);
/// After this long the peer may need our core, so we offer it between looks.
const BEFORE_YIELDING: Duration = Duration::from_micros(10);
/// A yield that takes this long has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(4);
/// A reader that keeps up with a fast writer takes a cache line from it for every message. Standing
/// back this long lets a few gather, and is kept up while at least `GATHERED` do.
const STAND_BACK: Duration = Duration::from_micros(8);
const GATHERED: u64 = 5;
/// A reader that is not standing back tries it once in this many waits.
const TRY_STANDING_BACK: u32 = 512;
/// How many spins in a row may fail before spinning stops.
const CREDIT: u32 = 3;
/// Only one sleep in this many is timed. After a long one, even the clock's code has gone cold.
const TIME_EVERY: u32 = 8;
const SHORT_SLEEP: Duration = Duration::from_micros(250);

/// What one handle has learnt about its peers. Races between threads only blur the lesson.
#[derive(Debug)]
pub(super) struct Spinner {
    credit: AtomicU32,
    has_paid: AtomicBool,
    sleeps: AtomicU32,
    /// Whether others want this core, so that spinning on it would only hold them up.
    crowded: AtomicBool,
    /// The waits to go before a reader stands back.
    eager: AtomicU32,
}

impl Spinner {
    pub(super) fn new() -> Self {
        let [credit, sleeps, eager] = [1, 0, TRY_STANDING_BACK].map(AtomicU32::new);
        Self {
            credit,
            has_paid: AtomicBool::new(false),
            sleeps,
            crowded: AtomicBool::new(false),
            eager,
        }
    }

    /// Whether there has been any sign that spinning pays.
    pub(super) fn has_paid(&self) -> bool {
        self.has_paid.load(Relaxed)
    }

    /// Spins as a reader, who can count the messages that wait.
    pub(super) fn spin_reading(
        &self,
        deadline: Deadline,
        ready: impl Fn() -> bool,
        waiting: impl Fn() -> u64,
    ) -> bool {
        let eager = self.eager.load(Relaxed);
        let found =
            self.spin(deadline, if eager == 0 { STAND_BACK } else { Duration::ZERO }, ready);
        let next = eager
            .checked_sub(1)
            .unwrap_or_else(|| if waiting() >= GATHERED { 0 } else { TRY_STANDING_BACK });
        self.eager.store(next, Relaxed);
        found
    }

    /// Watches `ready`, starting after `delay`, and returns whether it came true.
    pub(super) fn spin(
        &self,
        deadline: Deadline,
        delay: Duration,
        ready: impl Fn() -> bool,
    ) -> bool {
        let credit = self.credit.load(Relaxed);
        if credit == 0 {
            return false;
        }
        let (start, limit) = (Instant::now(), deadline.slice(LIMIT));
        let patience = if self.crowded.load(Relaxed) { Duration::ZERO } else { BEFORE_YIELDING };
        let mut spent = Duration::ZERO;
        loop {
            // Several looks for each reading of the clock, which takes longer than a look.
            for _ in 0..8 {
                if spent >= delay.min(limit) && ready() {
                    self.credit.store(CREDIT, Relaxed);
                    self.has_paid.store(true, Relaxed);
                    return true;
                }
                std::hint::spin_loop();
            }
            if spent >= limit {
                self.credit.store(credit - 1, Relaxed);
                return false;
            }
            let (before, yielding) = (spent, spent >= patience);
            if yielding {
                std::thread::yield_now();
            }
            spent = start.elapsed();
            if yielding {
                self.crowded.store(spent - before >= HANDED_OVER, Relaxed);
            }
        }
    }

    /// Runs `sleep`. If spinning has stopped, a short sleep is the sign to try it again.
    pub(super) fn sleep<T>(&self, sleep: impl FnOnce() -> T) -> T {
        let timed = (self.credit.load(Relaxed) == 0 || !self.has_paid())
            && self.sleeps.fetch_add(1, Relaxed).is_multiple_of(TIME_EVERY);
        let start = timed.then(Instant::now);
        let woken = sleep();
        if start.is_some_and(|start| start.elapsed() < SHORT_SLEEP) {
            self.credit.store(1, Relaxed);
            self.has_paid.store(true, Relaxed);
        }
        woken
    }
}
