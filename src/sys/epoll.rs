//! Two ways to wait for a descriptor that `poll` does not have.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

use super::poll::Woken;
use super::time::{Deadline, timespec};

/// The longest wait that `epoll_pwait` takes. For more, rustix makes a call that needs Linux 5.11.
const LONGEST_WAIT: Duration = Duration::from_millis(i32::MAX as u64);

/// A way to wait, for one thread at a time.
pub(crate) struct Listener(OwnedFd);

impl Listener {
    /// Of all who wait for `shared` in this way, each write to it wakes one. Its hang-up wakes them
    /// all, and so does `alarm`.
    pub(crate) fn in_turn(shared: BorrowedFd<'_>, alarm: BorrowedFd<'_>) -> io::Result<Self> {
        Self::on(shared, EventFlags::EXCLUSIVE)?.or_for(alarm)
    }

    /// Waits for something new to arrive on `fd`, whatever is there already, or for it to be hung up.
    pub(crate) fn for_next(fd: BorrowedFd<'_>) -> io::Result<Self> {
        let listener = Self::on(fd, EventFlags::ET)?;
        match listener.wait(Deadline::Now) {
            // The hang-up's edge would never come again.
            Woken::HungUp => Self::on(fd, EventFlags::empty()),
            _ => Ok(listener),
        }
    }

    /// Has the listener wake as well while `fd` is readable or hung up.
    pub(crate) fn or_for(self, fd: BorrowedFd<'_>) -> io::Result<Self> {
        epoll::add(&self.0, fd, EventData::new_u64(0), EventFlags::IN)?;
        Ok(self)
    }

    fn on(fd: BorrowedFd<'_>, how: EventFlags) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, fd, EventData::new_u64(0), EventFlags::IN | how)?;
        Ok(Self(epoll))
    }

    /// Sleeps. The deadline is rounded up to a millisecond.
    pub(crate) fn wait(&self, deadline: Deadline) -> Woken {
        let timeout = deadline.remaining().map(|left| timespec(left.min(LONGEST_WAIT)));
        let mut room = [MaybeUninit::uninit(); 2];
        let is_hang_up = |&Event { flags, .. }: &Event| flags.contains(EventFlags::HUP);
        match epoll::wait(&self.0, &mut room, timeout.as_ref()) {
            Ok(([], _)) => Woken::Deadline,
            Ok((events, _)) if events.iter().any(is_hang_up) => Woken::HungUp,
            Ok(_) => Woken::Ready,
            Err(_) => Woken::Signal,
        }
    }
}

/// Readable when [`wait`](Listener::wait) would return.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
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
