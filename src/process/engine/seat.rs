//! A worker's side of the [board](super::board).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::board::{
    BEGAN, Board, CLAIMED, DOOMED, JOB, LEAVING, MARK, PLACE, SETTING_UP, Tag, WORKER,
};
use crate::sys::marks::{self, Marker};
use crate::sys::time;

const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(10);

/// In nanoseconds. Starting a program takes several times as long.
const TOO_SHORT_FOR_A_PROGRAM: u64 = 10_000;

/// What this process marks its programs with.
static OWN_MARK: AtomicU64 = AtomicU64::new(0);
/// The tag of the job that this process has claimed, or that of its set-up, or zero.
static OWN_JOB: AtomicU64 = AtomicU64::new(0);

pub(crate) fn own_job() -> Option<Tag> {
    Some(Tag(OWN_JOB.load(Relaxed))).filter(|tag| tag.0 != 0)
}

/// For a worker that may have been forked inside another pool's job.
pub(crate) fn forget_own_job() {
    OWN_JOB.store(0, Relaxed);
}

/// Kills the programs that this worker's job has started, as the worker is about to die.
pub(crate) fn kill_programs_of_job() {
    if own_job().is_some() {
        marks::kill_marked(OWN_MARK.load(Relaxed));
    }
}

/// Says where in its job a worker is. Each place has retries of its own.
#[allow(missing_debug_implementations, reason = "only the Python package has one")]
pub struct Places {
    board: Board,
    seat: usize,
}

impl Places {
    /// Says that the worker is at this place, or at none.
    #[inline]
    pub fn set(&self, place: Option<u64>) {
        self.board.seat(self.seat, PLACE).store(place.map_or(0, |it| it + 1), Release);
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Seat {
    pub board: Board,
    pub number: usize,
    /// How many more jobs it runs before it makes way for a new worker.
    pub jobs_left: u64,
    #[serde(skip)]
    marker: Option<Marker>,
    /// When it last tried to claim a job.
    last_claim: u64,
}

impl Seat {
    pub(crate) fn new(board: Board, number: usize, jobs: Option<u64>) -> Self {
        Self {
            board,
            number,
            jobs_left: jobs.unwrap_or(u64::MAX).max(1),
            marker: None,
            last_claim: 0,
        }
    }

    /// Has the programs that are started from now on killed if the set-up does not succeed.
    pub(crate) fn begin_set_up(&mut self) {
        self.marker = Marker::new();
        let tag = Tag::new(Tag::first_serial(), 0);
        self.mark_with(tag);
        OWN_JOB.store(tag.0, Relaxed);
    }

    fn mark_with(&self, tag: Tag) {
        self.marker.inspect(|marker| marker.set(tag.0));
        OWN_MARK.store(tag.0, Relaxed);
        self.board.seat(self.number, MARK).store(tag.0, Release);
    }

    pub(crate) fn declare_ready(&mut self) {
        self.marker = Marker::new();
        self.board.seat(self.number, WORKER).store(std::process::id().into(), Release);
    }

    /// Puts the rest of the set-up under the timeout for that, or else the shortest of the jobs that
    /// wait for it. [`release`](Self::release) ends that.
    pub(crate) fn time_set_up(&self) {
        self.restart_clock();
        self.board.seat(self.number, JOB).store(SETTING_UP.0, Release);
    }

    /// Gives the job its whole timeout again, for a step that should not count towards the next.
    #[inline]
    pub(crate) fn restart_clock(&self) {
        self.board.seat(self.number, BEGAN).store(time::nanos(), Relaxed);
    }

    pub(crate) fn places(&self) -> Places {
        Places { board: self.board.clone(), seat: self.number }
    }

    /// For a result that has found no room. Waits a little, off the job's clock, or returns false at
    /// once if the driver waits for this job, or for one that no worker is free to begin.
    pub(crate) fn wait_for_room(&self, own: Tag) -> bool {
        let awaited = Tag(self.board.awaited().load(Acquire));
        let is_unclaimed = || self.board.word(awaited).load(Acquire) == awaited.0;
        if awaited == Tag::ANY || awaited == own || (awaited != Tag::NONE && is_unclaimed()) {
            return false;
        }
        self.restart_clock();
        std::thread::sleep(LOOK_FOR_ROOM_EVERY);
        self.restart_clock();
        true
    }

    /// Says whether the job is now this worker's to run. Either way, [`release`](Self::release) follows.
    #[inline]
    pub(crate) fn claim(&mut self, tag: Tag) -> bool {
        let now = time::nanos();
        // A new mark costs as much as a tiny job. It comes before the job can be seen, and so killed.
        if now - std::mem::replace(&mut self.last_claim, now) > TOO_SHORT_FOR_A_PROGRAM {
            self.mark_with(tag);
        }
        // Any job may be given a timeout, even once it has started.
        self.board.seat(self.number, BEGAN).store(now, Relaxed);
        self.board.seat(self.number, PLACE).store(0, Release);
        let (board, seat) = (&self.board, self.number);
        board.seat(seat, JOB).store(tag.0, Release);
        let claim = board.word(tag).compare_exchange(tag.0, CLAIMED + seat as u64, AcqRel, Acquire);
        if claim.is_ok() {
            self.jobs_left -= 1;
            OWN_JOB.store(tag.0, Relaxed);
        }
        claim.is_ok()
    }

    /// Says whether the worker is to take another job.
    #[inline]
    pub(crate) fn release(&self) -> bool {
        OWN_JOB.store(0, Relaxed);
        let is_doomed = self.board.seat(self.number, JOB).swap(0, AcqRel) == DOOMED;
        if !is_doomed && self.jobs_left == 0 {
            self.declare_leaving();
        }
        !is_doomed && self.jobs_left > 0
    }

    /// Says that all that is left is to drop its state, and that nobody is about to kill it.
    pub(crate) fn declare_leaving(&self) {
        self.board.seat(self.number, LEAVING).store(1, Release);
    }
}
