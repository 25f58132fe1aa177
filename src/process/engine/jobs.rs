//! The unfinished jobs, which a pool's users and its supervisor share.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::watchdog::Watchdog;
use super::{Board, Tag, Tagged};
use crate::queue::{PutError, RawQueue};
use crate::sys::time::Deadline;

/// The bytes of jobs and results that a backlog of more than the least may hold.
const BACKLOG_BYTES: u64 = 1 << 20;

/// What a driver keeps of a job until it is finished.
pub(crate) trait Job {
    /// The job's message once more, after a worker has died with the first.
    fn encode_again(&self, queue: &RawQueue) -> Result<Tagged, String>;
}

/// What a job is allowed.
#[derive(Clone, Copy, Debug)]
pub struct JobLimits {
    /// How often it is started again after its worker's death at any one place in it.
    pub retries: u32,
    /// How long each try may take, from when a worker claims it.
    pub timeout: Option<Duration>,
    /// Whether passing the timeout counts as a death. Otherwise it fails the job.
    pub retries_timeouts: bool,
}

/// A job that has ended without a result.
#[derive(Debug)]
pub struct Failed<J> {
    /// What the driver has kept of it.
    pub job: J,
    /// The worker that had it, if one did.
    pub pid: Option<u32>,
    /// The cause.
    pub why: Why,
}

/// Why a job has no result.
#[derive(Debug)]
pub enum Why {
    /// The pool was stopped, or the job was killed.
    Cancelled,
    /// Its worker was killed, having spent this long on it.
    TimedOut(Duration),
    /// The job's message could not be put on the queue.
    Unsent(String),
    /// Workers keep failing to set up, and this is how the last one did.
    NoWorkers(String),
}

/// What a job does if the backlog is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfFull {
    Wait,
    /// The caller sees to it that the board has a slot for it. It is given back only if a lock
    /// stays taken until this deadline.
    GoOn(Deadline),
    /// The job is given back. So it is too if a lock stays taken until this deadline.
    Refuse(Deadline),
}

/// Why a job was not sent.
pub(crate) enum Unsubmitted<J> {
    /// The error is `Full` or `Busy`. Another try may succeed.
    Refused(J, PutError),
    Failed(Failed<J>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Running,
    /// New jobs are refused. The old ones are finished, and then the workers exit.
    Draining,
    /// The workers are killed.
    Dropped,
}

pub(crate) struct Jobs<J> {
    /// Every lock of a pool is the standard library's, since a forked child may make a pool of its own.
    /// parking_lot's locks all wait in one table, which a fork can leave locked even for new ones.
    table: Mutex<Table<J>>,
    /// Signalled when jobs finish.
    room: Condvar,
    /// Notified when jobs finish. One task is woken, and it wakes the next if room is left.
    #[cfg(feature = "tokio")]
    pub room_for_tasks: tokio::sync::Notify,
    pub board: Board,
    pub queue: RawQueue,
    /// A byte written here wakes the supervisor.
    bell: UnixStream,
    /// The least and the most that the backlog may be.
    backlog_bounds: (usize, usize),
    backlog: AtomicUsize,
    watchdog: Watchdog,
}

pub(super) struct Table<J> {
    slots: Vec<Option<Entry<J>>>,
    free: Vec<usize>,
    serial: u64,
    /// The weight of the heaviest job or result of late.
    heaviest: u64,
    /// How many threads wait for room.
    waiters: usize,
    /// How many jobs have a timeout.
    timed_jobs: usize,
    /// While any job has a timeout, none is shorter than this.
    timeout_floor: Duration,
    pub stage: Stage,
    /// How many seats are to have a worker. No worker is ended to bring them down to this.
    pub wanted: usize,
    /// For each seat, its worker.
    pub pids: Vec<Option<u32>>,
    /// The seats whose workers are to be killed, and their jobs.
    pub doomed: Vec<(usize, Tag)>,
    /// Why a new job would find no worker, for as long as that is so.
    pub outage: Option<String>,
    /// For each seat that has been given up on, how its last set-up failed.
    pub given_up: Vec<Option<String>>,
}

pub(super) struct Entry<J> {
    pub job: J,
    pub tag: Tag,
    pub limits: JobLimits,
    /// For each worker that has died with it, the place that it was at.
    pub deaths: Vec<Option<u64>>,
    /// No more messages than this were on the queue before it.
    pub after: u64,
}

impl<J> Table<J> {
    pub(super) fn unfinished(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    fn is_full(&self, backlog: usize) -> bool {
        self.unfinished() >= backlog && self.stage == Stage::Running
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry<J>> {
        self.slots.iter().flatten()
    }

    pub(super) fn get_mut(&mut self, tag: Tag) -> Option<&mut Entry<J>> {
        self.slots.get_mut(tag.slot())?.as_mut().filter(|entry| entry.tag == tag)
    }

    pub(super) fn claimed_by(&self, seat: usize, board: &Board) -> Option<&Entry<J>> {
        self.entries().find(|entry| board.holder(entry.tag) == Some(seat))
    }

    /// No job that starts from now on can be overdue sooner than this.
    pub(super) fn shortest_timeout(&self) -> Option<Duration> {
        (self.timed_jobs > 0).then_some(self.timeout_floor)
    }

    /// Takes a job out, unless it has finished already.
    pub(super) fn remove(&mut self, tag: Tag) -> Option<J> {
        let entry = self.slots.get_mut(tag.slot())?.take_if(|entry| entry.tag == tag)?;
        self.free.push(tag.slot());
        self.timed_jobs -= usize::from(entry.limits.timeout.is_some());
        Some(entry.job)
    }

    fn count_timed(&mut self, timeout: Duration) {
        let shortest = self.shortest_timeout().map_or(timeout, |it| it.min(timeout));
        self.timed_jobs += 1;
        self.timeout_floor = shortest;
    }

    fn insert(&mut self, job: J, limits: JobLimits, after: u64) -> Tag {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        limits.timeout.into_iter().for_each(|timeout| self.count_timed(timeout));
        self.serial += 1;
        let tag = Tag::new(self.serial, slot);
        self.slots[slot] = Some(Entry { job, tag, limits, deaths: Vec::new(), after });
        tag
    }
}

impl<J> Jobs<J> {
    pub(super) fn new(
        board: Board,
        (queue, results): (RawQueue, &RawQueue),
        bell: UnixStream,
        backlog_bounds: (usize, usize),
    ) -> Self {
        let table = Mutex::new(Table {
            slots: Vec::new(),
            free: Vec::new(),
            serial: Tag::first_serial(),
            heaviest: BACKLOG_BYTES,
            waiters: 0,
            timed_jobs: 0,
            timeout_floor: Duration::ZERO,
            stage: Stage::Running,
            wanted: board.seats(),
            pids: vec![None; board.seats()],
            doomed: Vec::new(),
            outage: None,
            given_up: vec![None; board.seats()],
        });
        Self {
            table,
            room: Condvar::new(),
            #[cfg(feature = "tokio")]
            room_for_tasks: Default::default(),
            watchdog: Watchdog::new(board.clone(), [&queue, results]),
            board,
            queue,
            bell,
            backlog_bounds,
            backlog: backlog_bounds.0.into(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Table<J>> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Unlocks a table from which jobs have been removed.
    pub(super) fn unlock_with_room(&self, table: MutexGuard<'_, Table<J>>) {
        let has_waiters = table.waiters > 0;
        self.watchdog.count(table.unfinished());
        drop(table);
        if has_waiters {
            self.room.notify_all();
        }
        #[cfg(feature = "tokio")]
        self.room_for_tasks.notify_one();
    }

    pub(crate) fn pids(&self) -> Vec<u32> {
        self.lock().pids.iter().flatten().copied().collect()
    }

    /// Says how many seats are to have a worker. At first, all are.
    pub(crate) fn want(&self, workers: usize) {
        self.lock().wanted = workers;
        self.wake_supervisor();
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.lock().unfinished()
    }

    /// How many jobs should be unfinished at most, given how heavy they have been of late.
    #[inline]
    pub(crate) fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }

    /// Notes a message's weight. One heavy one shortens the backlog at once, and it grows back
    /// over about a hundred light ones.
    fn weigh(&self, table: &mut Table<J>, weight: u64, messages: usize) {
        let faded = (0..messages).fold(table.heaviest, |weight, _| weight - weight / 16);
        let heaviest = weight.max(faded).max(1);
        if heaviest != std::mem::replace(&mut table.heaviest, heaviest) {
            let backlog = (BACKLOG_BYTES / heaviest) as usize;
            let (least, most) = self.backlog_bounds;
            self.backlog.store(backlog.clamp(least, most), Relaxed);
        }
    }

    /// Makes the supervisor give an [`Event::Woken`](super::Event::Woken) soon.
    pub(crate) fn wake_supervisor(&self) {
        // The write fails only if the socket is full, and so readable, or the supervisor is gone.
        let _ = (&self.bell).write(&[0]);
    }

    pub(crate) fn enter(&self, stage: Stage) {
        let mut table = self.lock();
        if table.stage != Stage::Dropped {
            table.stage = stage;
        }
        // Submitters who wait for room are now refused.
        self.unlock_with_room(table);
        self.wake_supervisor();
    }

    /// Whether a new job would have to wait. It never would once the pool is ending.
    pub(crate) fn is_full(&self) -> bool {
        self.lock().is_full(self.backlog())
    }

    /// Sends a job.
    pub(crate) fn submit(
        &self,
        job: J,
        mut message: Tagged,
        limits: JobLimits,
        if_full: IfFull,
    ) -> Result<Tag, Unsubmitted<J>> {
        let failed = |job, why| Err(Unsubmitted::Failed(Failed { job, pid: None, why }));
        let mut table = self.lock();
        self.weigh(&mut table, message.weight(), 0);
        while !matches!(if_full, IfFull::GoOn(_)) && table.is_full(self.backlog()) {
            if if_full != IfFull::Wait {
                return Err(Unsubmitted::Refused(job, PutError::Full));
            }
            table.waiters += 1;
            table = self.room.wait(table).unwrap_or_else(PoisonError::into_inner);
            table.waiters -= 1;
        }
        if table.stage != Stage::Running {
            return failed(job, Why::Cancelled);
        }
        if let Some(why) = table.outage.clone() {
            return failed(job, Why::NoWorkers(why));
        }
        // An idle supervisor does not watch the clock, nor try again to set up a worker.
        let shortest = table.shortest_timeout();
        let tag = table.insert(job, limits, self.queue.status().sent());
        let is_news = shortest != table.shortest_timeout()
            || (table.unfinished() == 1 && table.pids.iter().flatten().count() < table.wanted);
        self.board.offer(tag);
        self.watchdog.count(table.unfinished());
        drop(table);
        if limits.timeout.is_some() {
            self.watchdog.rouse();
        }

        let deadline = match if_full {
            IfFull::Wait => Deadline::Never,
            IfFull::GoOn(deadline) | IfFull::Refuse(deadline) => deadline,
        };
        if let Err(error) = message.send_by(tag, false, &self.queue, deadline)
            && let Some(job) = self.take_back(tag, false)
        {
            return match error {
                PutError::Busy => Err(Unsubmitted::Refused(job, error)),
                _ => failed(job, Why::Unsent(error.to_string())),
            };
        }
        if is_news {
            self.wake_supervisor();
        }
        Ok(tag)
    }

    /// Takes out the jobs that have these results, with the worker of each that has failed. A job
    /// that was cancelled or ran out of time is gone already. `heaviest` is the results' weight.
    pub(crate) fn finish<T>(
        &self,
        results: Vec<(Tag, bool, T)>,
        heaviest: u64,
    ) -> Vec<(Option<J>, Option<u32>, T)> {
        let mut table = self.lock();
        self.weigh(&mut table, heaviest, results.len());
        let take = |(tag, is_failure, result): (Tag, bool, T)| {
            let seat = is_failure.then(|| self.board.holder(tag)).flatten();
            (table.remove(tag), seat.and_then(|seat| table.pids[seat]), result)
        };
        let finished = results.into_iter().map(take).collect();
        self.unlock_with_room(table);
        finished
    }

    /// Gives a job another timeout, unless it has finished.
    pub(crate) fn set_timeout(&self, tag: Tag, timeout: Duration) {
        let mut table = self.lock();
        let Some(entry) = table.get_mut(tag) else { return };
        let had_one = entry.limits.timeout.replace(timeout).is_some();
        table.timed_jobs -= usize::from(had_one);
        table.count_timed(timeout);
        drop(table);
        self.watchdog.rouse();
        self.wake_supervisor();
    }

    /// Whether every seat has a worker that is set up. Fails if one has been given up on.
    pub(crate) fn are_ready(&self) -> Result<bool, String> {
        let table = self.lock();
        if table.stage != Stage::Running {
            return Err("the pool has been shut down".into());
        }
        let unready =
            Vec::from_iter((0..self.board.seats()).filter(|&it| !self.board.is_ready(it)));
        let why = unready.iter().find_map(|&seat| table.given_up[seat].clone());
        why.map_or(Ok(unready.is_empty()), Err)
    }

    /// Whether a worker has the job, or has died with it, and it is not finished.
    pub(crate) fn has_started(&self, tag: Tag) -> bool {
        let mut table = self.lock();
        table
            .get_mut(tag)
            .is_some_and(|it| !it.deaths.is_empty() || self.board.holder(tag).is_some())
    }

    /// Looks at a job, unless it has finished.
    pub(crate) fn look_at<T>(&self, tag: Tag, look: impl FnOnce(&J) -> T) -> Option<T> {
        self.lock().get_mut(tag).map(|entry| look(&entry.job))
    }

    /// Looks at the job that a seat's worker has, or has died with.
    pub(crate) fn at_seat<T>(&self, seat: usize, look: impl FnOnce(&J) -> T) -> Option<T> {
        self.lock().claimed_by(seat, &self.board).map(|entry| look(&entry.job))
    }

    /// Takes a job back unless a worker has it, or has died with it if it must be `unstarted`.
    pub(crate) fn take_back(&self, tag: Tag, unstarted: bool) -> Option<J> {
        let mut table = self.lock();
        let may = (table.get_mut(tag)?.deaths.is_empty() || !unstarted) && self.board.retract(tag);
        let job = may.then(|| table.remove(tag)).flatten();
        self.unlock_with_room(table);
        job
    }

    /// Takes back the jobs that are `wanted`, unless a worker has them.
    pub(crate) fn take_back_all(&self, wanted: impl Fn(&J) -> bool) -> Vec<J> {
        let mut table = self.lock();
        let tags = table.entries().filter(|entry| wanted(&entry.job)).map(|entry| entry.tag);
        let tags = Vec::from_iter(tags.filter(|&tag| self.board.retract(tag)));
        let jobs = tags.into_iter().filter_map(|tag| table.remove(tag)).collect();
        self.unlock_with_room(table);
        jobs
    }

    /// Takes a job back, unless it has finished. A worker that has it is killed.
    pub(crate) fn kill(&self, tag: Tag) -> Option<Failed<J>> {
        let mut table = self.lock();
        let job = table.remove(tag)?;
        let holder = if self.board.retract(tag) { None } else { self.board.holder(tag) };
        let pid = holder.and_then(|seat| table.pids[seat]);
        table.doomed.extend(holder.filter(|&seat| self.board.doom(seat, tag)).map(|it| (it, tag)));
        self.unlock_with_room(table);
        self.wake_supervisor();
        Some(Failed { job, pid, why: Why::Cancelled })
    }
}

impl<J: Job> Jobs<J> {
    /// Empties the queue of the jobs that were taken back, whose messages still hold their memory.
    /// Returns any other job that this has cost. One that is submitted meanwhile may overtake the rest.
    pub(crate) fn purge(&self) -> Vec<Failed<J>> {
        // If a worker has the lock, it is taking messages anyway.
        let _ = Tagged::receive(&self.queue, usize::MAX, Deadline::Now);
        self.resend_unclaimed()
    }

    /// The jobs that have left the queue and are not claimed, in no order.
    pub(super) fn unclaimed(&self) -> Vec<Tag> {
        let taken = self.queue.status().taken();
        let is_in_doubt = |it: &&Entry<J>| it.after < taken && self.board.holder(it.tag).is_none();
        self.lock().entries().filter(is_in_doubt).map(|it| it.tag).collect()
    }

    /// Sends those again, in their order. Returns any that could not be sent.
    pub(super) fn resend_unclaimed(&self) -> Vec<Failed<J>> {
        let mut tags = self.unclaimed();
        tags.sort_unstable_by_key(|tag| tag.0);
        tags.into_iter().filter_map(|tag| self.resend(tag)).collect()
    }

    fn resend(&self, tag: Tag) -> Option<Failed<J>> {
        let message = {
            let mut table = self.lock();
            let entry = table.get_mut(tag)?;
            entry.after = self.queue.status().sent();
            entry.job.encode_again(&self.queue)
        };
        // The table is not held meanwhile, since a stopped worker may have the queue's lock.
        let send = |it: Tagged| it.send(tag, false, &self.queue).map_err(|error| error.to_string());
        let why = Why::Unsent(message.and_then(send).err()?);
        Some(Failed { job: self.take_back(tag, false)?, pid: None, why })
    }
}
