//! A descriptor that turns readable after a while, whatever becomes of the process that set it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::time::timespec;

/// A timer that is not set.
pub(crate) fn open() -> io::Result<OwnedFd> {
    Ok(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?)
}

/// Makes the timer unreadable until `delay` is over, and then readable until it is set again.
/// With no delay given, it stays unreadable.
pub(crate) fn set(timer: BorrowedFd<'_>, delay: Option<Duration>) {
    // Zero would mean never.
    let delay = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
    let setting = Itimerspec { it_value: timespec(delay), it_interval: timespec(Duration::ZERO) };
    let _ = timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting);
}
