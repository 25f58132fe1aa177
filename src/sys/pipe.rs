//! A pipe that never blocks.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use nix::fcntl::OFlag;
use nix::unistd;

use super::uninterrupted;

/// The read end and the write end of a new pipe.
pub(crate) fn open() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?)
}

/// Writes at most `PIPE_BUF` bytes, all or none. Returns false if the pipe is full.
///
/// The caller must hold the read end too, which rules out `SIGPIPE`.
pub(crate) fn write(pipe: &impl AsFd, bytes: &[u8]) -> bool {
    debug_assert!(bytes.len() <= libc::PIPE_BUF);
    uninterrupted(|| unistd::write(pipe, bytes)).is_ok()
}

/// Fills `slot`, which may lie in shared memory. Returns false if the pipe held too little.
pub(crate) fn read_into(pipe: &impl AsFd, slot: &[AtomicU64]) -> bool {
    let fd = pipe.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most the slot's bytes, and atomics may be written through a
    // shared reference.
    let read = unsafe { libc::read(fd, slot.as_ptr().cast_mut().cast(), size_of_val(slot)) };
    read == size_of_val(slot) as isize
}

/// Empties the pipe.
pub(crate) fn drain(pipe: &impl AsFd) {
    let mut sink = [0; 512];
    while uninterrupted(|| unistd::read(pipe, &mut sink)) == Ok(sink.len()) {}
}
