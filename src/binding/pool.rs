//! The parent's side of a pool whose workers Python starts, and whose messages Python pickles.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{HeldBlock, Message, Messages};
use crate::process::engine::{
    self, BACKLOG, Death, Ending, Event, Failed, IfFull, JobLimits, Jobs, Stage, Supervisor, Tag,
    Tagged, Unsubmitted, Why,
};
use crate::queue::{Envelope, MessageBatch, PutError, RawQueue};
use crate::shm::MemoryError;
use crate::sys::time::Deadline;
use crate::sys::{poll, process};

/// The most jobs that the engine may have at once. The caller keeps any others back.
const SLOTS: usize = 1 << 16;

/// The most that it should have for each worker, if they are light. While another thread runs, the
/// driver gets the GIL once in five milliseconds, and the workers must not run out of jobs meanwhile.
const LIGHT_JOBS: usize = 1 << 13;

/// A cancelled job's message stays on the queue until a worker comes to it, or until such messages may
/// hold this many bytes.
const MOST_STALE: usize = 1 << 16;

/// The caller's number for a job, and its message. The worker gets a copy, and must not write to
/// its blocks, so that another try starts from the same values.
pub struct KeptJob {
    /// What the caller knows the job by.
    pub number: u64,
    message: Kept,
}

enum Kept {
    /// Thousands of these may be under way, so each takes as little as it can.
    Pickle(Box<[u8]>),
    Whole(Box<MessageBatch>),
}

impl Kept {
    fn copy_of(batch: &MessageBatch) -> Result<Self, PutError> {
        if batch.leases.is_empty() && batch.descriptors.is_empty() {
            return Ok(Self::Pickle(batch.bytes[batch.start..].into()));
        }
        let mut copy = Box::default();
        batch.copy_to(&mut copy).map(|()| Self::Whole(copy))
    }

    fn into_batch(self, batch: &mut MessageBatch) {
        match self {
            Self::Pickle(pickle) => add_pickle(batch, &pickle),
            Self::Whole(whole) => *batch = *whole,
        }
    }
}

fn add_pickle(batch: &mut MessageBatch, pickle: &[u8]) {
    let (len, weight) = (pickle.len(), pickle.len() as u64);
    batch.envelopes.push_back(Envelope { len, weight, given: true, ..Envelope::default() });
    batch.bytes.extend_from_slice(pickle);
}

impl engine::Job for KeptJob {
    fn encode_again(&self, _: &RawQueue) -> Result<Tagged, String> {
        let mut copy = MessageBatch::borrow();
        match &self.message {
            Kept::Pickle(pickle) => add_pickle(copy.get(), pickle),
            Kept::Whole(whole) => whole.copy_to(copy.get()).map_err(|error| error.to_string())?,
        }
        Ok(Tagged::around(copy))
    }
}

/// A worker, which Python has started and will reap.
pub struct Worker {
    pid: u32,
    /// Readable once it has ended.
    end: OwnedFd,
}

impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.end.as_fd()
    }
}

impl engine::Worker for Worker {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn kill(&self) {
        // Once it has ended, Python may have reaped it, and the id may be another's.
        if !poll::is_ready_by(self.as_fd(), Deadline::Now) {
            let _ = process::kill_by_pid(self.pid);
        }
    }
}

/// What a message from a worker is.
#[derive(Debug)]
pub enum Arrival {
    /// The result of the job with this number.
    Result(u64),
    /// A [notice](super::Seat::notify) about the job with this number, or about a set-up.
    Notice(Option<u64>),
}

/// A pool. One thread drives it, and any may use its jobs, which it knows by their tags.
pub struct Pool {
    jobs: Arc<Jobs<KeptJob>>,
    supervisor: Mutex<Supervisor<KeptJob, Worker>>,
    stale_bytes: AtomicUsize,
}

impl Pool {
    /// A pool of empty seats. `jobs` and `results` need both their ends.
    pub fn new(seats: usize, jobs: &RawQueue, results: &RawQueue) -> Result<Self, MemoryError> {
        let each = |jobs: usize| jobs.saturating_mul(seats).min(SLOTS / 2);
        let (queues, backlog) =
            ((jobs.clone(), results.clone()), (each(BACKLOG.0), each(LIGHT_JOBS)));
        let supervisor = Supervisor::new(queues, (seats, SLOTS), backlog)?;
        let jobs = supervisor.jobs().clone();
        Ok(Self { jobs, supervisor: Mutex::new(supervisor), stale_bytes: 0.into() })
    }

    /// What a worker needs for its [`Seat`](super::Seat), besides the two queues.
    pub fn board(&self) -> Result<HeldBlock, MemoryError> {
        self.jobs.board.lease().map(HeldBlock)
    }

    /// How many more jobs it should be given now, going by how heavy they have been of late.
    pub fn room(&self) -> usize {
        self.jobs.backlog().saturating_sub(self.unfinished())
    }

    /// Says how many seats are to have a worker. No worker is ended to bring them down to that.
    pub fn want(&self, workers: usize) {
        self.jobs.want(workers);
    }

    /// The ids of the workers that are set up.
    pub fn ready_workers(&self) -> Vec<u32> {
        let board = &self.jobs.board;
        (0..board.seats()).filter_map(|seat| board.worker(seat)).collect()
    }

    /// How many jobs it has.
    pub fn unfinished(&self) -> usize {
        self.jobs.unfinished()
    }

    /// Sends the one message in `message` as the job `number`, whatever the backlog. If a lock stays
    /// taken until the deadline, the message stays where it is and there is no outcome.
    pub fn submit(
        &self,
        number: u64,
        message: &mut Messages,
        terms: JobLimits,
        deadline: Deadline,
    ) -> Option<Result<u64, Failed<KeptJob>>> {
        let copied = if self.unfinished() < SLOTS {
            Kept::copy_of(message.0.get()).map_err(|error| error.to_string())
        } else {
            Err(format!("{SLOTS} jobs are under way already"))
        };
        let kept = match copied {
            Ok(message) => KeptJob { number, message },
            Err(why) => {
                let job = KeptJob { number, message: Kept::Pickle([].into()) };
                return Some(Err(Failed { job, pid: None, why: Why::Unsent(why) }));
            }
        };
        let tagged = Tagged::around(std::mem::take(message).0);
        match self.jobs.submit(kept, tagged, terms, IfFull::GoOn(deadline)) {
            Ok(tag) => Some(Ok(tag.0)),
            Err(Unsubmitted::Failed(failed)) => Some(Err(failed)),
            Err(Unsubmitted::Refused(kept, _)) => {
                kept.message.into_batch(message.0.get());
                None
            }
        }
    }

    /// Whether a worker has the job, or has died with it, and it is not finished.
    pub fn has_started(&self, tag: u64) -> bool {
        self.jobs.has_started(Tag(tag))
    }

    /// Takes a job back if it has not started, and says whether it did.
    pub fn cancel(&self, tag: u64) -> bool {
        self.jobs.take_back(Tag(tag), true).map(|job| self.count_stale(&job)).is_some()
    }

    /// Takes a job back if it has not finished, and says whether it did. Its worker is killed.
    pub fn kill(&self, tag: u64) -> bool {
        self.jobs.kill(Tag(tag)).map(|failed| self.count_stale(&failed.job)).is_some()
    }

    fn count_stale(&self, job: &KeptJob) {
        let bytes = if let Kept::Pickle(pickle) = &job.message { pickle.len() } else { MOST_STALE };
        self.stale_bytes.fetch_add(bytes, Relaxed);
    }

    /// Frees what the messages of cancelled jobs hold, if that may be much. Returns any other job that
    /// this has cost. No job may be submitted meanwhile.
    pub fn purge(&self) -> Vec<Failed<KeptJob>> {
        if self.stale_bytes.load(Relaxed) < MOST_STALE {
            return Vec::new();
        }
        self.stale_bytes.store(0, Relaxed);
        self.jobs.purge()
    }

    /// Says which job the driver waits for. With no tag it is any, as it is at first.
    pub fn wait_for(&self, tag: Option<u64>) {
        self.jobs.board.wait_for(tag.map_or(Tag::ANY, Tag));
    }

    /// Says that the driver waits for no job, so results may wait for room.
    pub fn stop_waiting(&self) {
        self.jobs.board.wait_for(Tag::NONE);
    }

    /// How the last set-up failed, if some seat has been given up on.
    pub fn failed_set_up(&self) -> Option<String> {
        self.jobs.are_ready().err()
    }

    /// Makes the driver get a [`Event::Woken`].
    pub fn wake(&self) {
        self.jobs.wake_supervisor();
    }

    /// Lets the workers exit once all jobs are finished. No job may be submitted afterwards.
    pub fn drain(&self) {
        self.jobs.enter(Stage::Draining);
    }

    /// Ends the events at once.
    pub fn stop(&self) {
        self.jobs.enter(Stage::Dropped);
    }

    fn supervisor(&self) -> MutexGuard<'_, Supervisor<KeptJob, Worker>> {
        self.supervisor.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for something to do. After the last event, call [`abandon`](Self::abandon).
    ///
    /// With a `deadline`, a signal or the deadline ends the wait as [`Event::Woken`].
    pub fn next(&self, deadline: Deadline) -> Option<Event<KeptJob, Worker>> {
        self.supervisor().next(deadline)
    }

    /// Gives each message to `take`, with whether it is a failure. Returns what that made of them.
    /// The notices come first, so that none follows its job's result.
    pub fn finish<T>(
        &self,
        mut messages: Tagged,
        mut take: impl FnMut(Message<'_>, bool) -> T,
    ) -> impl DoubleEndedIterator<Item = (Arrival, T)> {
        let (mut notices, mut results, mut heaviest) = (Vec::new(), Vec::new(), 0);
        while let (weight, Some((tag, is_failure))) = (messages.weight(), messages.next_tag()) {
            heaviest = heaviest.max(weight);
            let taken = Message::pop_from(messages.batch()).map(|it| take(it, is_failure));
            match tag.of_notice() {
                None => results.extend(taken.map(|result| (tag, false, result))),
                Some(None) => notices.extend(taken.map(|it| (Arrival::Notice(None), it))),
                Some(Some(job)) => {
                    let arrival = self.jobs.look_at(job, |it| Arrival::Notice(Some(it.number)));
                    notices.extend(arrival.zip(taken));
                }
            }
        }
        let finished = self.jobs.finish(results, heaviest).into_iter();
        let results = finished.filter_map(|(job, _, it)| Some((Arrival::Result(job?.number), it)));
        notices.into_iter().chain(results)
    }

    /// Gives a seat its worker's id and a descriptor that becomes readable when that ends. Or else
    /// says why none could be started.
    pub fn started(&self, seat: usize, worker: Result<(u32, OwnedFd), String>) {
        let watch = |(pid, end)| Worker { pid, end: process::pidfd(pid).unwrap_or(end) };
        self.supervisor().started(seat, worker.map(watch));
    }

    /// Says how a worker ended, and by which `signal` if any. Returns the number of the job that it
    /// had, and what has become of that.
    pub fn ended(
        &self,
        seat: usize,
        why: String,
        signal: Option<i32>,
    ) -> Option<(u64, Death<KeptJob>)> {
        let number = self.jobs.at_seat(seat, |job| job.number);
        let was_killed = matches!(signal, Some(libc::SIGKILL | libc::SIGTERM));
        // Whoever pressed Ctrl-C does not want the job to start again.
        let is_final = signal == Some(libc::SIGINT);
        number.zip(self.supervisor().ended(seat, Ending { why, was_killed, is_final }))
    }

    /// Kills the workers that are left, and returns the jobs that have not been answered.
    pub fn abandon(&self) -> Vec<Failed<KeptJob>> {
        self.supervisor().abandon().1
    }
}
