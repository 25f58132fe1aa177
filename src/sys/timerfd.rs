//! A descriptor that turns readable after a while, whatever becomes of the process that set it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::time::TimeSpec;

/// A timer that is not set.
pub(crate) fn open() -> io::Result<OwnedFd> {
    let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
    // SAFETY: the call takes no pointers.
    let fd = Errno::result(unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, flags) })?;
    // SAFETY: the kernel has just opened this descriptor for us.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Makes the timer unreadable until `delay` is over, and then readable until it is set again.
/// With no delay given, it stays unreadable.
pub(crate) fn set(timer: BorrowedFd<'_>, delay: Option<Duration>) {
    // Zero would mean never.
    let delay = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
    let [it_value, it_interval] =
        [delay, Duration::ZERO].map(|time| *TimeSpec::from(time).as_ref());
    let setting = libc::itimerspec { it_value, it_interval };
    // SAFETY: the setting outlives the call, and the old one need not be asked for.
    unsafe { libc::timerfd_settime(timer.as_raw_fd(), 0, &setting, std::ptr::null_mut()) };
}
