//! Pipes, without `SIGPIPE`.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::stat::{Mode, fchmod};
use nix::unistd;

use super::uninterrupted;

const FLAGS: OFlag = OFlag::O_CLOEXEC.union(OFlag::O_NONBLOCK);

/// The read end and the write end of a new pipe that never blocks.
pub(crate) fn open() -> io::Result<(OwnedFd, OwnedFd)> {
    let ends = unistd::pipe2(FLAGS)?;
    // For `reopen`, in a process that has changed its user. Nobody else can reach the pipe.
    let _ = fchmod(&ends.0, Mode::from_bits_truncate(0o666));
    Ok(ends)
}

/// Opens a read end of the pipe if `end` is a write end.
pub(crate) fn read_end_of(end: &OwnedFd) -> io::Result<Option<OwnedFd>> {
    if fcntl(end, FcntlArg::F_GETFL)? & libc::O_ACCMODE == libc::O_RDONLY {
        return Ok(None);
    }
    Ok(Some(reopen(end, OFlag::O_RDONLY)?))
}

/// Opens a write end of the pipe.
pub(crate) fn write_end_of(end: &impl AsRawFd) -> nix::Result<OwnedFd> {
    reopen(end, OFlag::O_WRONLY)
}

fn reopen(end: &impl AsRawFd, access: OFlag) -> nix::Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", end.as_raw_fd());
    nix::fcntl::open(path.as_str(), FLAGS | access, Mode::empty())
}

/// Writes at most `PIPE_BUF` bytes, all or none. Returns false if the pipe is full.
///
/// The caller must hold the read end too, which rules out `SIGPIPE`.
pub(crate) fn write(pipe: &impl AsFd, bytes: &[u8]) -> bool {
    debug_assert!(bytes.len() <= libc::PIPE_BUF);
    uninterrupted(|| unistd::write(pipe, bytes)).is_ok()
}

/// Writes `header` and `body` to a blocking pipe or socket whose other end may be closed.
pub(crate) fn write_all(mut out: &File, header: &[u8], body: &[u8]) -> io::Result<()> {
    let sigpipe = SigSet::from(Signal::SIGPIPE);
    let mask = sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let mut parts = &mut [IoSlice::new(header), IoSlice::new(body)][..];
    let mut outcome = Ok(());
    while outcome.is_ok() && !parts.is_empty() {
        match out.write_vectored(parts) {
            Ok(written) => IoSlice::advance_slices(&mut parts, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => outcome = Err(error),
        }
    }
    if outcome.is_err() && !mask.contains(Signal::SIGPIPE) {
        let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // Takes the signal, if the write raised one, before it is unblocked.
        // SAFETY: the set and the time outlive the call, and the details may be null.
        unsafe { libc::sigtimedwait(sigpipe.as_ref(), std::ptr::null_mut(), &now) };
    }
    mask.thread_set_mask()?;
    outcome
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
