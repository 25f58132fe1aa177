//! Sleeping on a word of shared memory.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use nix::sys::time::TimeSpec;

/// Sleeps while `word` holds `expected`, for at most `time`. It may return early.
pub fn wait(word: &AtomicU32, expected: u32, time: Duration) {
    let time = TimeSpec::from(time);
    let time: *const libc::timespec = time.as_ref();
    // SAFETY: the kernel only reads the word and the time, and both outlive the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, time) };
}

/// Wakes every thread of any process that sleeps on `word`.
pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// A change that the kernel can make to a word.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Adds one, wrapping around.
    Increment,
    /// Sets the lowest bit.
    MakeOdd,
}

/// Changes `word` and wakes all who sleep on it. One system call does both, so no kill can come
/// between them.
pub fn change_and_wake_all(word: &AtomicU32, change: Change) -> std::io::Result<()> {
    let operation = match change {
        Change::Increment => libc::FUTEX_OP_ADD,
        Change::MakeOdd => libc::FUTEX_OP_OR,
    };
    let (word, operation) = (word.as_ptr(), libc::FUTEX_OP(operation, 1, libc::FUTEX_OP_CMP_EQ, 0));
    // SAFETY: the kernel changes the word atomically, and it outlives the call.
    let woken = unsafe {
        libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE_OP, i32::MAX, 0usize, word, operation)
    };
    Ok(nix::errno::Errno::result(woken).map(drop)?)
}
