//! Two ways to wait for a descriptor that `poll` does not have.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::poll::Woken;
use super::time::Deadline;

/// A way to wait, for one thread at a time.
pub(crate) struct Listener(Epoll);

impl Listener {
    /// Of all who wait for `shared` in this way, each write to it wakes one. Its hang-up wakes them
    /// all, and so does `alarm`.
    pub(crate) fn in_turn(shared: BorrowedFd<'_>, alarm: BorrowedFd<'_>) -> io::Result<Self> {
        Self::on(shared, EpollFlags::EPOLLEXCLUSIVE)?.or_for(alarm)
    }

    /// Waits for something new to arrive on `fd`, whatever is there already, or for it to be hung up.
    pub(crate) fn for_next(fd: BorrowedFd<'_>) -> io::Result<Self> {
        let listener = Self::on(fd, EpollFlags::EPOLLET)?;
        match listener.wait(Deadline::Now) {
            // That edge would never come again.
            Woken::HungUp => Self::on(fd, EpollFlags::empty()),
            _ => Ok(listener),
        }
    }

    /// Has it wake as well while `fd` is readable or hung up.
    pub(crate) fn or_for(self, fd: BorrowedFd<'_>) -> io::Result<Self> {
        self.0.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(self)
    }

    fn on(fd: BorrowedFd<'_>, how: EpollFlags) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN | how, 0))?;
        Ok(Self(epoll))
    }

    /// Sleeps. The deadline is rounded up to a millisecond.
    pub(crate) fn wait(&self, deadline: Deadline) -> Woken {
        let millis = deadline.remaining().map(|left| left.as_nanos().div_ceil(1_000_000));
        let timeout = millis.map_or(-1, |millis| millis.try_into().unwrap_or(i32::MAX));
        let mut events = [EpollEvent::empty(); 2];
        let (epoll, into) = (self.as_fd().as_raw_fd(), events.as_mut_ptr().cast());
        // Unlike `epoll_wait`, this is one system call on every architecture.
        // SAFETY: there is room for two events, which nix lays out as the kernel does.
        let count = unsafe { libc::epoll_pwait(epoll, into, 2, timeout, std::ptr::null()) };
        let is_hang_up = |event: &EpollEvent| event.events().contains(EpollFlags::EPOLLHUP);
        match usize::try_from(count) {
            Ok(0) => Woken::Deadline,
            Ok(count) if events[..count].iter().any(is_hang_up) => Woken::HungUp,
            Ok(_) => Woken::Ready,
            Err(_) => Woken::Signal,
        }
    }
}

/// Readable when [`wait`](Listener::wait) would return.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::{poll, socket};

    #[test]
    fn a_listener_for_the_next_event_hears_of_an_earlier_hang_up() {
        let (ours, theirs) = socket::pair().unwrap();
        drop(theirs);
        // A child that another test is starting may have a copy for a moment.
        assert!(poll::is_ready_by(ours.as_fd(), Deadline::Never));
        assert_eq!(Listener::for_next(ours.as_fd()).unwrap().wait(Deadline::Now), Woken::HungUp);
    }
}
