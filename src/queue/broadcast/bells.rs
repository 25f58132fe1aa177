//! The descriptors that all of a broadcast's handles have.
//!
//! Each bell is an eventfd that nobody ever reads. Its listeners wake for each write, so there is
//! nothing to drain, and no subscriber can take a ring from another. Nothing is ever written to the
//! pipe. Publishers hold its write end, so it hangs up when the last of them goes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use crate::queue::host::{Bell, Stop};
use crate::sys::checked::Checked;
use crate::sys::poll::{self, Woken};
use crate::sys::time::Deadline;
use crate::sys::{epoll, eventfd, fork};

/// How often to look if there is no descriptor to spare for listening.
const LOOK_EVERY: Duration = Duration::from_millis(10);

pub(super) struct Bells {
    /// All eventfds look alike to the kernel, so they are taken to be ours while the pipe is.
    events: [Checked; 2],
    pipe: Checked,
    /// Making one costs as much as waking does, so they are kept between sleeps.
    spares: [AtomicCell<Option<Box<Listener>>>; 2],
}

/// What one thread at a time sleeps with.
pub(super) struct Listener {
    epoll: epoll::Listener,
    generation: u32,
}

impl Bells {
    pub(super) fn new(message: OwnedFd, room: OwnedFd, read_end: OwnedFd) -> io::Result<Self> {
        let (events, pipe) =
            ([Checked::new(message)?, Checked::new(room)?], Checked::new(read_end)?);
        Ok(Self { events, pipe, spares: Default::default() })
    }

    pub(super) fn descriptor(&self, bell: Bell) -> io::Result<BorrowedFd<'_>> {
        self.pipe.get().map(|_| self.events[bell as usize].unchecked())
    }

    #[cold]
    pub(super) fn ring(&self, bell: Bell) -> Result<(), Stop> {
        self.descriptor(bell).map(eventfd::ring).map_err(|_| Stop::Closed)
    }

    pub(super) fn is_hung_up(&self) -> Result<bool, Stop> {
        self.pipe.get().map(poll::is_hung_up).map_err(|_| Stop::Closed)
    }

    /// A listener that has heard nothing yet.
    pub(super) fn new_listener(&self, bell: Bell) -> io::Result<epoll::Listener> {
        epoll::Listener::for_next(self.descriptor(bell)?)?.or_for(self.pipe.unchecked())
    }

    pub(super) fn listen(&self, bell: Bell) -> io::Result<Box<Listener>> {
        self.pipe.get()?;
        let generation = fork::generation();
        // A forked child's is its parent's too.
        match self.spares[bell as usize].take().filter(|spare| spare.generation == generation) {
            Some(spare) => Ok(spare),
            None => Ok(Box::new(Listener { epoll: self.new_listener(bell)?, generation })),
        }
    }

    pub(super) fn sleep(
        &self,
        bell: Bell,
        listener: Option<Box<Listener>>,
        watch: Option<OwnedFd>,
        until: Deadline,
    ) -> Woken {
        // Python's signal handlers run between listening and sleeping, and may fork.
        let Some(listener) = listener.filter(|it| it.generation == fork::generation()) else {
            poll::wait([], until.within(LOOK_EVERY));
            // The waiter then asks, and so learns of a hang-up or a closed descriptor.
            return Woken::HungUp;
        };
        let woken = match watch {
            None => listener.epoll.wait(until),
            Some(watch) => {
                let woken = poll::wait([listener.epoll.as_fd(), watch.as_fd()], until);
                // Consumes the ring, which would otherwise wake the sleeper again.
                listener.epoll.wait(Deadline::Now);
                woken
            }
        };
        self.keep(bell, Some(listener));
        woken
    }

    pub(super) fn keep(&self, bell: Bell, listener: Option<Box<Listener>>) {
        self.spares[bell as usize].store(listener);
    }
}

impl Drop for Bells {
    fn drop(&mut self) {
        if self.pipe.get().is_err() {
            self.events.iter_mut().for_each(Checked::disown);
            self.spares.iter().for_each(|spare| std::mem::forget(spare.take()));
        }
    }
}
