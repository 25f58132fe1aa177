//! Watching for a moment before sleeping, for as long as that pays.
//!
//! Waking a sleeping core costs tens of microseconds, and a busy peer usually answers in less.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::sys::time::Deadline;

/// The longest spin: enough to cover the peer's own waking.
const LIMIT: Duration = Duration::from_micros(60);
/// After this long the peer may need our core, so we offer it between looks.
const BEFORE_YIELDING: Duration = Duration::from_micros(3);
/// How many spins in a row may fail before spinning stops.
const CREDIT: u32 = 3;
/// After this many short sleeps, one spin is tried again.
const RETRY_AFTER: u32 = 8;
const SHORT_SLEEP: Duration = Duration::from_micros(250);

/// What one handle has learnt about its peers. Races between threads only blur the lesson.
#[derive(Debug)]
pub(super) struct Spinner {
    credit: AtomicU32,
    short_sleeps: AtomicU32,
}

impl Spinner {
    pub(super) fn new() -> Self {
        Self { credit: AtomicU32::new(1), short_sleeps: AtomicU32::new(0) }
    }

    /// Looks at `ready` every `interval`, and returns whether it came true.
    pub(super) fn spin(
        &self,
        deadline: Deadline,
        interval: Duration,
        ready: impl Fn() -> bool,
    ) -> bool {
        let credit = self.credit.load(Relaxed);
        if credit == 0 {
            return false;
        }
        let (start, limit) = (Instant::now(), deadline.slice(LIMIT));
        let mut next_look = interval;
        loop {
            let spent = start.elapsed();
            if spent >= next_look {
                if ready() {
                    self.credit.store(CREDIT, Relaxed);
                    return true;
                }
                if spent >= limit {
                    self.credit.store(credit - 1, Relaxed);
                    return false;
                }
                next_look = spent + interval;
            }
            if spent < BEFORE_YIELDING {
                std::hint::spin_loop();
            } else {
                std::thread::yield_now();
            }
        }
    }

    /// Runs `sleep`, and learns from how long it took.
    pub(super) fn sleep<T>(&self, sleep: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let woken = sleep();
        if start.elapsed() < SHORT_SLEEP
            && self.credit.load(Relaxed) == 0
            && self.short_sleeps.fetch_add(1, Relaxed).is_multiple_of(RETRY_AFTER)
        {
            self.credit.store(1, Relaxed);
        }
        woken
    }
}
