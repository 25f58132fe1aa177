//! A Python worker's side of a [`Pool`](super::Pool).

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use super::{HeldBlock, Messages};
use crate::process::engine::{self, Board, Places, Tag, Tagged, own_job};
use crate::queue::{PutError, RawQueue};
use crate::sys::poll::{self, Woken};
use crate::sys::process;
use crate::sys::time::Deadline;

/// One worker's place in a pool.
pub struct Seat {
    seat: engine::Seat,
}

impl Seat {
    /// Takes seat `number` of `seats`. Nothing if `board` is not such a pool's.
    pub fn take(board: HeldBlock, seats: usize, number: usize, jobs: Option<u64>) -> Option<Self> {
        let board = Board::on(board.0, seats).filter(|_| number < seats)?;
        Some(Self { seat: engine::Seat::new(board, number, jobs) })
    }

    /// Puts the rest of the set-up under the timeout of the jobs that wait for it.
    pub fn time_set_up(&self) {
        self.seat.time_set_up();
    }

    /// Tells the parent that this worker is set up.
    pub fn declare_ready(&mut self) {
        self.seat.declare_ready();
    }

    /// Gives the job its whole timeout again.
    #[inline]
    pub fn restart_clock(&self) {
        self.seat.restart_clock();
    }

    /// What the worker says its place in each job by.
    pub fn places(&self) -> Places {
        self.seat.places()
    }

    /// For a result that has found no room. Waits a little, or returns false if no room will come.
    pub fn wait_for_room(&self) -> bool {
        own_job().is_some_and(|own| self.seat.wait_for_room(own))
    }

    /// Claims the job in `message`, which has come from the pool's queue, and gives its message back
    /// without the tag. Nothing if it was cancelled. Either way, [`release`](Self::release) follows.
    #[inline]
    pub fn claim(&mut self, message: Messages) -> Option<Messages> {
        let mut message = Tagged::received(message.0);
        message.next_tag().filter(|&(tag, _)| self.seat.claim(tag))?;
        Some(Messages(message.into_batch()))
    }

    /// Sends the claimed job's result, or why it has none.
    #[inline]
    pub fn reply(
        &self,
        results: &RawQueue,
        message: Messages,
        is_failure: bool,
    ) -> Result<(), PutError> {
        let tag = own_job().expect("a job was claimed");
        Tagged::around(message.0).send(tag, is_failure, results)
    }

    /// Sends a message that finishes no job. It is about the claimed one, or else about the set-up.
    pub fn notify(
        &self,
        results: &RawQueue,
        message: Messages,
        is_failure: bool,
    ) -> Result<(), PutError> {
        Tagged::around(message.0).send(Tag::for_notice(own_job()), is_failure, results)
    }

    /// Says whether the worker is to take another job.
    #[inline]
    pub fn release(&mut self) -> bool {
        self.seat.release()
    }
}

/// Kills this process, and what its job has started, when the process `parent` ends. `sentinel` is a
/// pipe whose other end that holds, which serves where there are no pidfds.
pub fn end_with_parent(parent: u32, sentinel: OwnedFd) -> io::Result<()> {
    engine::forget_own_job();
    let pidfd = process::pidfd(parent).ok();
    let watch = move || {
        let both = || pidfd.iter().chain([&sentinel]).map(AsFd::as_fd);
        while poll::wait(both(), Deadline::Never) == Woken::Signal {}
        engine::kill_programs_of_job();
        process::die();
    };
    process::spawn_with_signals_blocked("parent watch", watch).map(drop)
}
