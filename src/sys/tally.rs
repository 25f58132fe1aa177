//! A count that rises towards a target, and wakes all who wait when it gets there.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Zeroable;

use super::futex::{self, Change};
use super::mutex::RobustMutex;
use super::time::Deadline;

/// It lies in shared memory. The count and the target wrap around, and the target only rises.
#[repr(C)]
#[derive(Zeroable)]
pub(crate) struct Tally {
    /// Held for the step that reaches the target, which the kernel takes without comparing.
    lock: RobustMutex,
    count: AtomicU32,
}

impl Tally {
    pub(crate) fn init(&mut self) {
        self.lock.init();
    }

    /// The count, which is a futex.
    pub(crate) fn word(&self) -> &AtomicU32 {
        &self.count
    }

    /// Adds one, unless the count is at the target. Returns whether it did, or `None` if the lock
    /// stayed held past the deadline.
    ///
    /// The last step and the waking are one system call, so no kill leaves anyone asleep.
    pub(crate) fn add_one(
        &self,
        target: impl Fn() -> u32,
        deadline: Deadline,
    ) -> io::Result<Option<bool>> {
        let mut guard = None;
        loop {
            let count = self.count.load(SeqCst);
            match target().wrapping_sub(count) {
                0 => return Ok(Some(false)),
                1 if guard.is_some() => break,
                1 => match self.lock.lock(deadline, || true) {
                    None => return Ok(None),
                    held => guard = held,
                },
                _ if self
                    .count
                    .compare_exchange(count, count.wrapping_add(1), SeqCst, SeqCst)
                    .is_ok() =>
                {
                    return Ok(Some(true));
                }
                _ => {}
            }
        }
        futex::change_and_wake_all(&self.count, Change::Increment).map(|()| Some(true))
    }
}
