//! How a parent and its worker learn that the other has ended.
//!
//! Each polls a descriptor. Where the kernel has them, those are pidfds. Linux before 5.3, gVisor
//! and some containers have none, and there both poll the read end of one pipe. A thread of the
//! parent holds the only write end, and closes it when the worker ends. If the parent ends first,
//! the kernel closes it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::sys::fork::Uninherited;
use crate::sys::time::Deadline;
use crate::sys::{pipe, poll, process};

/// The parent's side, for a worker that is about to be started.
pub(super) enum Lifeline {
    Pidfd,
    Pipe { read_end: OwnedFd, write_end: Uninherited<OwnedFd> },
}

impl Lifeline {
    /// Also returns the worker's side, which becomes readable when this process ends.
    pub(super) fn new() -> io::Result<(Self, OwnedFd)> {
        match process::pidfd(std::process::id()) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => {}
            pidfd => return Ok((Self::Pidfd, pidfd?)),
        }
        let mut read_end = None;
        let write_end = Uninherited::open(|| {
            let ends = pipe::open()?;
            read_end = Some(ends.0);
            Ok(ends.1)
        })?;
        let read_end = read_end.expect("the pipe was opened");
        let for_worker = read_end.try_clone()?;
        Ok((Self::Pipe { read_end, write_end }, for_worker))
    }

    /// Starts to watch the child `pid`, which must not have been reaped.
    pub(super) fn watch(self, pid: u32) -> io::Result<WorkerWatch> {
        let Self::Pipe { read_end, write_end } = self else {
            return Ok(WorkerWatch { pid, fd: process::pidfd(pid)?, is_pidfd: true });
        };
        process::spawn_with_signals_blocked("worker watch", move || {
            process::wait_without_reaping(pid);
            drop(write_end);
        })?;
        Ok(WorkerWatch { pid, fd: read_end, is_pidfd: false })
    }
}

/// A worker that has been started. Its descriptor becomes readable when the worker ends.
pub(super) struct WorkerWatch {
    pub pid: u32,
    fd: OwnedFd,
    is_pidfd: bool,
}

impl WorkerWatch {
    pub(super) fn ends_by(&self, deadline: Deadline) -> bool {
        poll::is_ready_by(self.fd.as_fd(), deadline)
    }

    /// Sends `SIGKILL`, unless the worker has ended.
    pub(super) fn kill(&self) -> io::Result<()> {
        if self.is_pidfd {
            process::kill_by_pidfd(&self.fd)
        } else if self.ends_by(Deadline::Now) {
            Ok(())
        } else {
            // A worker is reaped only after its end has been seen, so the id is still its own.
            process::kill_by_pid(self.pid)
        }
    }
}

impl AsFd for WorkerWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
