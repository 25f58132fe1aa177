//! The system calls that the standard library lacks, behind safe types.
//!
//! Most go through nix. rustix makes those for which nix has no safe form. It enters the kernel
//! directly, so it is not for what the C library keeps state about: forks, signals and robust mutexes.

pub(crate) mod checked;
pub(crate) mod crash;
pub(crate) mod epoll;
pub(crate) mod eventfd;
#[allow(unsafe_code)]
pub(crate) mod float;
#[allow(unsafe_code)]
pub(crate) mod fork;
pub mod futex;
pub(crate) mod limits;
#[allow(unsafe_code)]
pub(crate) mod marks;
pub(crate) mod memfd;
#[allow(unsafe_code)]
pub(crate) mod mmap;
#[allow(unsafe_code)]
pub(crate) mod mutex;
#[allow(unsafe_code)]
pub(crate) mod pipe;
pub(crate) mod poll;
#[allow(unsafe_code)]
pub(crate) mod private;
#[allow(unsafe_code)]
pub(crate) mod process;
#[cfg(feature = "files")]
pub(crate) mod replace;
#[allow(unsafe_code)]
pub mod shield;
pub(crate) mod socket;
pub(crate) mod tally;
#[allow(unsafe_code)]
pub(crate) mod time;
pub(crate) mod timerfd;
#[cfg(feature = "files")]
pub mod watch;

/// Repeats a system call that a signal interrupted.
fn uninterrupted<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(nix::Error::EINTR) => {}
            outcome => return outcome,
        }
    }
}
