//! Deadlines, and a cheap clock.

use std::time::{Duration, Instant};

use rustix::time::Timespec;

/// How long a call may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    /// The call waits neither for a message nor for room. A lock is still given one second.
    Now,
    /// Until this instant.
    At(Instant),
    /// Without end.
    Never,
}

/// What a call that does not wait allows a lock, so that ordinary contention is not an error.
const LOCK_GRACE: Duration = Duration::from_secs(1);

impl Deadline {
    /// The deadline that lies `timeout` ahead.
    pub fn after(timeout: Duration) -> Self {
        Instant::now().checked_add(timeout).map_or(Self::Never, Self::At)
    }

    /// The time left, or `None` if there is no end to it.
    pub fn remaining(self) -> Option<Duration> {
        match self {
            Self::Now => Some(Duration::ZERO),
            Self::At(end) => Some(end.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }

    /// Whether the time is up.
    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    /// The time left, but at most `slice`.
    pub fn slice(self, slice: Duration) -> Duration {
        self.remaining().map_or(slice, |left| left.min(slice))
    }

    /// This deadline, or `time` from now if that is sooner.
    pub fn within(self, time: Duration) -> Self {
        if self == Self::Now { self } else { Self::after(self.slice(time)) }
    }

    /// A deadline for a lock that gives it what this one would, up to a second.
    pub(crate) fn one_turn(self) -> Self {
        match self {
            Self::Now | Self::Never => Self::Now,
            Self::At(_) => Self::after(self.slice(LOCK_GRACE)),
        }
    }

    /// This deadline as it applies to a lock.
    pub(crate) fn for_lock(self) -> Self {
        if self == Self::Now { Self::after(LOCK_GRACE) } else { self }
    }
}

/// Monotonic time, which all the processes of a machine share.
#[inline]
pub fn now() -> Duration {
    Duration::from_nanos(nanos())
}

/// [`now`], in nanoseconds.
#[inline]
pub(crate) fn nanos() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// How long the processor has run this thread.
pub fn thread_time() -> Duration {
    Duration::from_nanos(read(libc::CLOCK_THREAD_CPUTIME_ID))
}

/// Monotonic milliseconds, a few of them late and several times cheaper than [`now`].
#[inline]
pub(crate) fn coarse_millis() -> u64 {
    read(libc::CLOCK_MONOTONIC_COARSE) / 1_000_000
}

/// `time` as rustix takes it, or the longest time that it can hold.
pub(super) fn timespec(time: Duration) -> Timespec {
    time.try_into().unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}

/// Reads `clock`, in nanoseconds. Each put reads two clocks, and nix's call is not inlined.
#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid for writing.
    let outcome = unsafe { libc::clock_gettime(clock, &mut time) };
    assert!(outcome == 0, "Linux has a monotonic clock");
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_does_not_wait_still_gives_a_lock_its_turn() {
        assert_eq!([Deadline::Now, Deadline::Never].map(Deadline::one_turn), [Deadline::Now; 2]);
        assert!(Deadline::At(Instant::now()).one_turn().has_passed());
        assert!(Deadline::after(60 * LOCK_GRACE).one_turn().remaining().unwrap() <= LOCK_GRACE);
    }
}
