//! Descriptors that the program may have closed behind our back.
//!
//! A daemon closes every descriptor and goes on, and its next files get the same numbers. So ours
//! are checked before they are read, written or closed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::stat::fstat;

/// A device and an inode: the same for every descriptor of one file.
pub(crate) type FileIdentity = (u64, u64);

/// The error for a descriptor that is no longer ours.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "this process has closed a descriptor of pickling-queue's, as a daemon does; make queues and \
     shared memory after closing descriptors, or keep theirs open"
)]
pub(crate) struct Closed;

impl From<Closed> for io::Error {
    fn from(closed: Closed) -> Self {
        Self::other(closed)
    }
}

/// An owned descriptor that knows which file it stands for.
#[derive(Debug)]
pub struct Checked {
    /// The descriptor is taken only to be closed or given up.
    fd: Option<OwnedFd>,
    identity: FileIdentity,
}

impl Checked {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { identity: identity(&fd)?, fd: Some(fd) })
    }

    pub(crate) fn identity(&self) -> FileIdentity {
        self.identity
    }

    /// The descriptor, if it still stands for the same file. Finding out takes a system call.
    pub fn get(&self) -> io::Result<BorrowedFd<'_>> {
        let fd = self.unchecked();
        if stands_for(&fd, self.identity) { Ok(fd) } else { Err(Closed.into()) }
    }

    /// The descriptor, for a caller that has just checked it, or that only polls it.
    #[inline]
    pub(crate) fn unchecked(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("it is there until `self` goes").as_fd()
    }

    /// Leaves the descriptor open, since it is known to be someone else's. It is not used again.
    pub(crate) fn disown(&mut self) {
        std::mem::forget(self.fd.take());
    }

    pub(crate) fn into_inner(mut self) -> OwnedFd {
        self.fd.take().expect("it is there until `self` goes")
    }
}

impl Drop for Checked {
    fn drop(&mut self) {
        // Closing the number now would close someone else's file.
        std::mem::forget(self.fd.take_if(|fd| !stands_for(fd, self.identity)));
    }
}

pub(super) fn identity(fd: &impl AsFd) -> io::Result<FileIdentity> {
    Ok(fstat(fd).map(|about| (about.st_dev, about.st_ino))?)
}

pub(super) fn stands_for(fd: &impl AsFd, file: FileIdentity) -> bool {
    identity(fd).is_ok_and(|found| found == file)
}
