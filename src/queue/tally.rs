//! A count that rises towards a target, and wakes all who wait when it gets there.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Zeroable;

use super::PutError;
use crate::sys::futex::{self, Change};
use crate::sys::mutex::RobustMutex;
use crate::sys::time::Deadline;

/// It lies in shared memory. The count and the target wrap around, and the target only rises.
#[repr(C)]
#[derive(Zeroable)]
pub struct Tally {
    /// Held for the step that reaches the target, which the kernel takes without comparing.
    lock: RobustMutex,
    count: AtomicU32,
}

impl Tally {
    pub(super) fn init(&mut self) {
        self.lock.init();
    }

    /// The count, which is a futex.
    pub fn word(&self) -> &AtomicU32 {
        &self.count
    }

    /// Adds one, unless the count is at the target. Returns whether it did.
    ///
    /// The last step and the waking are one system call, so no kill leaves anyone asleep.
    pub fn add_one(&self, target: impl Fn() -> u32, deadline: Deadline) -> Result<bool, PutError> {
        let mut guard = None;
        loop {
            let count = self.count.load(SeqCst);
            match target().wrapping_sub(count) {
                0 => return Ok(false),
                1 if guard.is_some() => break,
                1 => guard = Some(self.lock.lock(deadline, || true).ok_or(PutError::Busy)?),
                _ if self
                    .count
                    .compare_exchange(count, count.wrapping_add(1), SeqCst, SeqCst)
                    .is_ok() =>
                {
                    return Ok(true);
                }
                _ => {}
            }
        }
        let added: io::Result<()> = futex::change_and_wake_all(&self.count, Change::Increment);
        added.map(|()| true).map_err(PutError::Io)
    }
}

impl std::fmt::Debug for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tally").field(&self.count).finish()
    }
}
