//! Who has which job, in memory that the parent and all its workers share.
//!
//! ```text
//! | a cache line: the job that the driver waits for |
//! | for each seat, a cache line: its job's tag, when that began, its worker's id, its place in the job,
//!   whether it is leaving, its programs' mark |
//! | for each slot, a word |
//! ```
//!
//! A *seat* is a place for one worker, which a new worker takes over when the last has ended.
//! A job has a *slot* until it is finished, and a *tag*, which names the slot and is never reused.
//! The slot's word holds the tag while the job waits, and names a seat once that has claimed it.
//!
//! 1. **A job runs only after it is claimed**, by compare-and-swap on its word. So the parent may
//!    send a job twice when it cannot tell whether a dead worker had taken it off the queue, and it
//!    cancels a waiting job by clearing the word.
//! 2. **A worker is killed only after it is doomed**, by compare-and-swap on its seat. One that finds
//!    itself doomed takes nothing more. So the kill for one job never hits the next. The watchdog
//!    needs no such step, since the workers that it kills are stopped.
//! 3. **A result that finds no room in the arena waits, unless the driver is waiting for it.** A
//!    loader's loop will let go of earlier batches, but only if it gets the next one.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::shm::{Lease, MemoryError};
use crate::sys::time;
use crate::tensor::{SharedTensor, TensorError};

const SLOT_BITS: u32 = 20;
pub(crate) const MAX_SLOTS: usize = 1 << SLOT_BITS;

pub(super) const CLAIMED: u64 = 1 << 62;
pub(super) const DOOMED: u64 = u64::MAX;

/// In place of a job, at a seat whose worker wants its set-up timed.
pub(super) const SETTING_UP: Tag = Tag(DOOMED - 1);

const SEAT_WORDS: usize = 8;
pub(super) const JOB: usize = 0;
pub(super) const BEGAN: usize = 1;
/// Zero until the worker is set up.
pub(super) const WORKER: usize = 2;
/// One more than the place, or zero for none.
pub(super) const PLACE: usize = 3;
/// One while the worker drops its state.
pub(super) const LEAVING: usize = 4;
pub(super) const MARK: usize = 5;

/// Names one job, among those of all pools. It is never zero, and is below [`CLAIMED`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tag(pub u64);

impl Tag {
    /// What a driver waits for unless it says otherwise.
    pub(crate) const ANY: Self = Self(0);
    /// What a driver waits for while it is busy with other things.
    pub(crate) const NONE: Self = Self(u64::MAX);

    /// What a worker sends a notice under: a message that does not finish its job, if it has one.
    pub(crate) fn for_notice(job: Option<Self>) -> Self {
        Self(CLAIMED | job.map_or(0, |tag| tag.0))
    }

    /// What was given to [`for_notice`](Self::for_notice), if this has come from there.
    #[inline]
    pub(crate) fn of_notice(self) -> Option<Option<Self>> {
        self.0.checked_sub(CLAIMED).map(|tag| (tag != 0).then_some(Self(tag)))
    }

    /// Where a pool starts to count. It is random, so that two pools' jobs do not have the same tag,
    /// and in the lower half, so that later jobs have greater ones.
    pub(super) fn first_serial() -> u64 {
        RandomState::new().hash_one((std::process::id(), time::nanos()))
            % (CLAIMED >> SLOT_BITS >> 1)
    }

    pub(super) fn new(serial: u64, slot: usize) -> Self {
        Self((serial % ((CLAIMED >> SLOT_BITS) - 1) + 1) << SLOT_BITS | slot as u64)
    }

    pub(super) fn slot(self) -> usize {
        self.0 as usize % MAX_SLOTS
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Board {
    words: SharedTensor,
    seats: usize,
}

impl Board {
    pub(super) fn new(seats: usize, slots: usize) -> Result<Self, MemoryError> {
        match SharedTensor::zeros::<u64>(&[(1 + seats) * SEAT_WORDS + slots]) {
            Ok(words) => Ok(Self { words, seats }),
            Err(TensorError::Memory(error)) => Err(error),
            Err(other) => Err(MemoryError::Incompatible(other.to_string())),
        }
    }

    /// The board's memory, for a worker that is not sent it through serde.
    pub(crate) fn lease(&self) -> Result<Lease, MemoryError> {
        self.words.lease().expect("a shared tensor of ours lies in the arena").duplicate()
    }

    /// The board whose [`lease`](Self::lease) this is.
    pub(crate) fn on(lease: Lease, seats: usize) -> Option<Self> {
        let words = SharedTensor::of_words(lease)?;
        (words.len() > seats.checked_add(1)?.checked_mul(SEAT_WORDS)?)
            .then_some(Self { words, seats })
    }

    pub(crate) fn seats(&self) -> usize {
        self.seats
    }

    #[inline]
    pub(super) fn seat(&self, seat: usize, field: usize) -> &AtomicU64 {
        &self.words.atomics()[(1 + seat) * SEAT_WORDS + field]
    }

    #[inline]
    pub(super) fn word(&self, tag: Tag) -> &AtomicU64 {
        &self.words.atomics()[(1 + self.seats) * SEAT_WORDS + tag.slot()]
    }

    pub(super) fn awaited(&self) -> &AtomicU64 {
        &self.words.atomics()[0]
    }

    /// What the programs of a seat's job or set-up are [marked](crate::sys::marks) with.
    pub(super) fn mark(&self, seat: usize) -> Option<u64> {
        Some(self.seat(seat, MARK).load(Acquire)).filter(|&mark| mark != 0)
    }

    /// Says which job the driver waits for.
    pub(crate) fn wait_for(&self, tag: Tag) {
        self.awaited().store(tag.0, Release);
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

    /// A seat's job, and how long it has had it.
    pub(super) fn work(&self, seat: usize) -> Option<(Tag, Duration)> {
        let tag = self.seat(seat, JOB).load(Acquire);
        // Read second, so it belongs to that job or a later one, and errs on the short side.
        let began = Duration::from_nanos(self.seat(seat, BEGAN).load(Relaxed));
        (tag != 0 && tag != DOOMED).then(|| (Tag(tag), time::now().saturating_sub(began)))
    }

    /// Where in its job a seat's worker last said that it was.
    pub(super) fn place(&self, seat: usize) -> Option<u64> {
        self.seat(seat, PLACE).load(Acquire).checked_sub(1)
    }

    /// Marks a seat's worker for killing, if it still has this job.
    pub(super) fn doom(&self, seat: usize, tag: Tag) -> bool {
        self.seat(seat, JOB).compare_exchange(tag.0, DOOMED, AcqRel, Acquire).is_ok()
    }

    /// Clears a dead worker's seat, and says whether that had finished setting up.
    pub(super) fn vacate(&self, seat: usize) -> bool {
        self.seat(seat, JOB).store(0, Release);
        self.seat(seat, LEAVING).store(0, Release);
        self.seat(seat, MARK).store(0, Release);
        self.seat(seat, WORKER).swap(0, AcqRel) != 0
    }

    /// Whether a seat's worker had finished its jobs, and begun to drop its state.
    pub(crate) fn is_leaving(&self, seat: usize) -> bool {
        self.seat(seat, LEAVING).load(Acquire) != 0
    }

    /// Whether a seat's worker has finished setting up.
    pub(super) fn is_ready(&self, seat: usize) -> bool {
        self.worker(seat).is_some()
    }

    /// The id of a seat's worker, once that has finished setting up.
    pub(crate) fn worker(&self, seat: usize) -> Option<u32> {
        Some(self.seat(seat, WORKER).load(Acquire) as u32).filter(|&pid| pid != 0)
    }

    /// Makes the job at a seat seem to have begun with the clock.
    pub(super) fn make_overdue(&self, seat: usize) {
        self.seat(seat, BEGAN).store(0, Release);
    }
}
