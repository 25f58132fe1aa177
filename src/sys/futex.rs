//! Sleeping on a word of shared memory.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, WakeOp, WakeOpCmp};

use super::time::timespec;

/// Without `PRIVATE`, a futex works between processes.
const SHARED: Flags = Flags::empty();
/// The kernel reads a count of sleepers as a signed number.
const EVERYONE: u32 = i32::MAX as u32;

/// Sleeps while `word` holds `expected`, for at most `time`. It may return early.
pub fn wait(word: &AtomicU32, expected: u32, time: Duration) {
    let _ = futex::wait(word, SHARED, expected, Some(&timespec(time)));
}

/// Wakes every thread of any process that sleeps on `word`.
pub fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, SHARED, EVERYONE);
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
        Change::Increment => WakeOp::Add,
        Change::MakeOdd => WakeOp::Or,
    };
    futex::wake_op(word, SHARED, EVERYONE, 0, word, operation, WakeOpCmp::Eq, 1, 0)?;
    Ok(())
}
