//! The unfinished jobs, which the pool's users and its supervisor share.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;

use super::board::{Board, Tag};
use super::framing::Tagged;
use super::{Cause, JobError};
use crate::pickle::ReducerSet;
use crate::queue::Sender;

/// A job's number, and how it ended.
pub(crate) type Finished<J, O> = (u64, Result<O, JobError<J>>);
pub(crate) type Reply<J, O> = crossbeam_channel::Sender<Finished<J, O>>;

pub(super) const ANSWERED: &str = "a pool answers every job, even as it is dropped";

/// The bytes of jobs and results that a backlog of more than the least may hold.
const BACKLOG_BYTES: u64 = 1 << 20;

pub(super) struct Shared<J, O, R> {
    pub table: Mutex<Table<J, O>>,
    /// Signalled when jobs finish.
    pub room: Condvar,
    pub board: Board,
    pub jobs: Sender<(), R>,
    pub timeout: Option<Duration>,
    /// A byte written here wakes the supervisor.
    bell: UnixStream,
    /// The least and the most that the backlog may be.
    limits: (usize, usize),
    backlog: AtomicUsize,
    submitted: AtomicU64,
}

pub(super) struct Table<J, O> {
    slots: Vec<Option<Job<J, O>>>,
    free: Vec<usize>,
    serial: u64,
    /// The weight of the heaviest job or result of late.
    heaviest: u64,
    pub stage: Stage,
    /// For each seat, its worker.
    pub pids: Vec<Option<u32>>,
    /// The seats whose workers are to be killed.
    pub doomed: Vec<usize>,
    /// Why there are no workers, once there are none for good.
    pub broken: Option<String>,
}

pub(super) struct Job<J, O> {
    pub job: J,
    pub tag: Tag,
    pub tries: u32,
    /// No more messages than this were on the queue before it.
    pub after: u64,
    number: u64,
    reply: Reply<J, O>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Running,
    /// The jobs are finished, and then the workers exit.
    Draining,
    Dropped,
}

impl<J, O> Job<J, O> {
    pub(super) fn succeed(self, output: O) {
        // Nobody may want it any more.
        let _ = self.reply.send((self.number, Ok(output)));
    }

    pub(super) fn fail(self, pid: Option<u32>, cause: Cause) {
        fail(self.job, self.number, &self.reply, pid, cause);
    }
}

fn fail<J, O>(job: J, number: u64, reply: &Reply<J, O>, pid: Option<u32>, cause: Cause) {
    let _ = reply.send((number, Err(JobError::new(job, number, pid, cause))));
}

impl<J, O> Table<J, O> {
    pub(super) fn unfinished(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(super) fn jobs(&self) -> impl Iterator<Item = &Job<J, O>> {
        self.slots.iter().flatten()
    }

    pub(super) fn get_mut(&mut self, tag: Tag) -> Option<&mut Job<J, O>> {
        self.slots.get_mut(tag.slot())?.as_mut().filter(|job| job.tag == tag)
    }

    /// Takes a job out, unless it has finished already.
    pub(super) fn remove(&mut self, tag: Tag) -> Option<Job<J, O>> {
        let job = self.slots.get_mut(tag.slot())?.take_if(|job| job.tag == tag)?;
        self.free.push(tag.slot());
        Some(job)
    }

    pub(super) fn remove_all(&mut self) -> Vec<Job<J, O>> {
        self.free.clear();
        self.slots.drain(..).flatten().collect()
    }
}

impl<J, O, R> Shared<J, O, R> {
    pub(super) fn new(
        (board, seats): (Board, usize),
        jobs: Sender<(), R>,
        bell: UnixStream,
        limits: (usize, usize),
        timeout: Option<Duration>,
    ) -> Self {
        let table = Mutex::new(Table {
            slots: Vec::new(),
            free: Vec::new(),
            serial: 0,
            heaviest: BACKLOG_BYTES,
            stage: Stage::Running,
            pids: vec![None; seats],
            doomed: Vec::new(),
            broken: None,
        });
        let (room, backlog, submitted) = (Condvar::new(), limits.0.into(), 0.into());
        Self { table, room, board, jobs, timeout, bell, limits, backlog, submitted }
    }

    pub(super) fn next_number(&self) -> u64 {
        self.submitted.fetch_add(1, Relaxed)
    }

    pub(super) fn pids(&self) -> Vec<u32> {
        self.table.lock().pids.iter().flatten().copied().collect()
    }

    /// How many jobs may be unfinished.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }

    /// Notes a message's weight. One heavy one shortens the backlog at once, and it grows back
    /// over about a hundred light ones.
    pub(super) fn weigh(&self, table: &mut Table<J, O>, weight: u64, messages: u32) {
        let faded = (0..messages).fold(table.heaviest, |weight, _| weight - weight / 16);
        let heaviest = weight.max(faded).max(1);
        if heaviest != std::mem::replace(&mut table.heaviest, heaviest) {
            let backlog = (BACKLOG_BYTES / heaviest) as usize;
            self.backlog.store(backlog.clamp(self.limits.0, self.limits.1), Relaxed);
        }
    }

    fn wake_supervisor(&self) {
        // It fails only if the socket is full, and so readable, or the supervisor is gone.
        let _ = (&self.bell).write(&[0]);
    }

    pub(super) fn enter(&self, stage: Stage) {
        self.table.lock().stage = stage;
        self.wake_supervisor();
    }

    /// Fails a job that has been taken out of `table`. No user's code runs under the lock.
    fn fail_outside(
        &self,
        table: MutexGuard<'_, Table<J, O>>,
        jobs: Vec<Job<J, O>>,
        pid: Option<u32>,
    ) {
        drop(table);
        self.room.notify_all();
        jobs.into_iter().for_each(|job| job.fail(pid, Cause::Cancelled));
    }

    pub(super) fn cancel(&self, tag: Tag) {
        let mut table = self.table.lock();
        let Some(job) = table.remove(tag) else { return };
        let holder = if self.board.retract(tag) { None } else { self.board.holder(tag) };
        let pid = holder.and_then(|seat| table.pids[seat]);
        table.doomed.extend(holder.filter(|&seat| self.board.doom(seat, tag)));
        self.fail_outside(table, vec![job], pid);
        self.wake_supervisor();
    }

    /// Cancels the jobs for `reply` that have not started.
    pub(super) fn withdraw(&self, reply: &Reply<J, O>) {
        let mut table = self.table.lock();
        let theirs = table.jobs().filter(|job| job.reply.same_channel(reply));
        let tags: Vec<Tag> =
            theirs.map(|job| job.tag).filter(|&tag| self.board.retract(tag)).collect();
        let jobs = tags.into_iter().filter_map(|tag| table.remove(tag)).collect();
        self.fail_outside(table, jobs, None);
    }
}

impl<J: Serialize, O, R: ReducerSet> Shared<J, O, R> {
    /// Waits for room, and sends the job. It has no tag if it has failed already.
    pub(super) fn submit(&self, job: J, number: u64, reply: Reply<J, O>) -> Option<Tag> {
        let mut message = match Tagged::encode(&job, &self.jobs) {
            Ok(message) => message,
            Err(error) => {
                fail(job, number, &reply, None, Cause::Job(error.to_string()));
                return None;
            }
        };
        let mut table = self.table.lock();
        self.weigh(&mut table, message.weight(), 0);
        self.room.wait_while(&mut table, |table| table.unfinished() >= self.backlog());
        if let Some(why) = table.broken.clone() {
            drop(table);
            fail(job, number, &reply, None, Cause::Setup(why));
            return None;
        }

        let was_idle = table.unfinished() == 0;
        let slot = table.free.pop().unwrap_or_else(|| {
            table.slots.push(None);
            table.slots.len() - 1
        });
        table.serial += 1;
        let (tag, after) = (Tag::new(table.serial, slot), self.jobs.raw().status().sent());
        table.slots[slot] = Some(Job { job, tag, tries: 0, after, number, reply });
        self.board.offer(tag);
        drop(table);

        if let Err(error) = message.send(tag.0, &self.jobs) {
            let job = self.board.retract(tag).then(|| self.table.lock().remove(tag)).flatten();
            self.room.notify_all();
            job.into_iter().for_each(|job| job.fail(None, Cause::Job(error.to_string())));
        }
        // An idle supervisor does not watch the clock.
        if was_idle && self.timeout.is_some() {
            self.wake_supervisor();
        }
        Some(tag)
    }
}
