//! A descriptor that can be written any number of times without being read.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use nix::sys::eventfd::{EfdFlags, EventFd};

pub(crate) fn open() -> io::Result<OwnedFd> {
    Ok(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into())
}

/// Wakes those who wait for its [next](super::epoll::Listener::for_next) write.
pub(crate) fn ring(event: BorrowedFd<'_>) {
    // The write fails only after 2^64 calls.
    let _ = nix::unistd::write(event, &1u64.to_ne_bytes());
}
