//! Waiting for descriptors.

use std::os::fd::BorrowedFd;

use nix::poll::{PollFd, PollFlags, ppoll};
use smallvec::SmallVec;

use super::time::Deadline;
use super::uninterrupted;

/// What ended a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Woken {
    /// One of the descriptors can be read.
    Ready,
    /// The other end of one of them is closed everywhere.
    HungUp,
    /// A signal handler ran.
    Signal,
    Deadline,
}

/// Sleeps until one of `fds` can be read or is hung up.
pub(crate) fn wait<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>, deadline: Deadline) -> Woken {
    let mut fds: SmallVec<[PollFd<'_>; 4]> =
        fds.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    match ppoll(&mut fds, deadline.remaining().map(Into::into), None) {
        Ok(0) => Woken::Deadline,
        Ok(_) if fds.iter().any(reports_hangup) => Woken::HungUp,
        Ok(_) => Woken::Ready,
        // The only other failure, a lack of kernel memory, passes like a signal does.
        Err(_) => Woken::Signal,
    }
}

/// Waits through any signals, and says whether `fd` became readable or hung up in time.
pub(crate) fn is_ready_by(fd: BorrowedFd<'_>, deadline: Deadline) -> bool {
    loop {
        match wait([fd], deadline) {
            Woken::Signal => {}
            woken => return woken != Woken::Deadline,
        }
    }
}

/// Whether the other end of `fd` is closed everywhere.
pub(crate) fn is_hung_up(fd: BorrowedFd<'_>) -> bool {
    let mut fds = [PollFd::new(fd, PollFlags::empty())];
    uninterrupted(|| nix::poll::poll(&mut fds, 0u8)).is_ok() && reports_hangup(&fds[0])
}

fn reports_hangup(fd: &PollFd<'_>) -> bool {
    fd.revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))
}
