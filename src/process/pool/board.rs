//! Who has which job, in memory that the parent and all its workers share.
//!
//! ```text
//! | for each seat, a cache line: its job's tag, when that began, whether it is set up | for each slot: a word |
//! ```
//!
//! A job has a *slot* until it is finished, and a *tag*, which names the slot and is never reused.
//! The slot's word holds the tag while the job waits, and names a seat once that has claimed it.
//!
//! 1. **A job runs only after it is claimed**, by compare-and-swap on its word. So the parent may
//!    send a job twice when it cannot tell whether a dead worker had taken it off the queue, and it
//!    cancels a waiting job by clearing the word.
//! 2. **A worker is killed only after it is doomed**, by compare-and-swap on its seat. One that finds
//!    itself doomed takes nothing more. So the kill for one job never hits the next.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sys::time;
use crate::tensor::{SharedTensor, TensorError};

const SLOT_BITS: u32 = 20;
pub(super) const MAX_SLOTS: usize = 1 << SLOT_BITS;

const CLAIMED: u64 = 1 << 62;
const DOOMED: u64 = u64::MAX;

const SEAT_WORDS: usize = 8;
const JOB: usize = 0;
const BEGAN: usize = 1;
const READY: usize = 2;

/// Never zero, and below [`CLAIMED`]. Its highest bit is free for a result to use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tag(pub u64);

impl Tag {
    pub(super) fn new(serial: u64, slot: usize) -> Self {
        Self((serial % ((CLAIMED >> SLOT_BITS) - 1) + 1) << SLOT_BITS | slot as u64)
    }

    pub(super) fn slot(self) -> usize {
        self.0 as usize % MAX_SLOTS
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Board {
    words: SharedTensor,
    seats: usize,
}

impl Board {
    pub(super) fn new(seats: usize, slots: usize) -> Result<Self, TensorError> {
        Ok(Self { words: SharedTensor::zeros::<u64>(&[seats * SEAT_WORDS + slots])?, seats })
    }

    #[inline]
    fn seat(&self, seat: usize, field: usize) -> &AtomicU64 {
        &self.words.atomics()[seat * SEAT_WORDS + field]
    }

    #[inline]
    fn word(&self, tag: Tag) -> &AtomicU64 {
        &self.words.atomics()[self.seats * SEAT_WORDS + tag.slot()]
    }

    /// Lets a job be claimed, for the first time or after its worker's death.
    #[inline]
    pub(super) fn offer(&self, tag: Tag) {
        self.word(tag).store(tag.0, Release);
    }

    /// Takes a job back, unless it has been claimed.
    pub(super) fn retract(&self, tag: Tag) -> bool {
        self.word(tag).compare_exchange(tag.0, 0, AcqRel, Acquire).is_ok()
    }

    /// The seat that has claimed an unfinished job.
    pub(super) fn holder(&self, tag: Tag) -> Option<usize> {
        self.word(tag).load(Acquire).checked_sub(CLAIMED).map(|seat| seat as usize)
    }

    /// A seat's job, and how long it has had it if that is [timed](Self::claim).
    pub(super) fn work(&self, seat: usize) -> Option<(Tag, Duration)> {
        let tag = self.seat(seat, JOB).load(Acquire);
        // Read second, so it belongs to that job or a later one, and errs on the short side.
        let began = Duration::from_nanos(self.seat(seat, BEGAN).load(Relaxed));
        (tag != 0 && tag != DOOMED).then(|| (Tag(tag), time::now().saturating_sub(began)))
    }

    /// Marks a seat's worker for killing, if it still has this job.
    pub(super) fn doom(&self, seat: usize, tag: Tag) -> bool {
        self.seat(seat, JOB).compare_exchange(tag.0, DOOMED, AcqRel, Acquire).is_ok()
    }

    /// Clears a dead worker's seat, and says whether that had finished setting up.
    pub(super) fn vacate(&self, seat: usize) -> bool {
        self.seat(seat, JOB).store(0, Release);
        self.seat(seat, READY).swap(0, AcqRel) != 0
    }

    pub(super) fn declare_ready(&self, seat: usize) {
        self.seat(seat, READY).store(1, Release);
    }

    /// Says whether the job is now this seat's to run. Either way, [`release`](Self::release) follows.
    #[inline]
    pub(super) fn claim(&self, seat: usize, tag: Tag, is_timed: bool) -> bool {
        if is_timed {
            self.seat(seat, BEGAN).store(time::now().as_nanos() as u64, Relaxed);
        }
        self.seat(seat, JOB).store(tag.0, Release);
        self.word(tag).compare_exchange(tag.0, CLAIMED + seat as u64, AcqRel, Acquire).is_ok()
    }

    /// Says whether the worker may go on.
    #[inline]
    pub(super) fn release(&self, seat: usize) -> bool {
        self.seat(seat, JOB).swap(0, AcqRel) != DOOMED
    }
}
