//! The thread that collects a pool's results, enforces its timeout and replaces its workers.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Cause;
use super::board::Tag;
use super::framing::Tagged;
use super::serve::{FAILED, Failure, Served};
use super::table::{Job, Shared, Stage};
use crate::pickle::ReducerSet;
use crate::process::panics::{Panic, catch};
use crate::process::{JoinError, JoinHandle, SpawnError};
use crate::queue::{GetError, PicklingQueue, Receiver};
use crate::sys::time::Deadline;

/// How often a supervisor that is busy with results looks at its workers.
const ROUNDS_EVERY: Duration = Duration::from_millis(1);
const RESULTS_AT_ONCE: usize = 256;

/// A seat stays empty once its workers' failures to set up, one after another, add up to this. A
/// kill from outside says little about the next try, so it counts for less.
const STRIKES: u32 = 30;
const KILLED: u32 = 1;
const FAILED_ITSELF: u32 = 10;

pub(super) type Worker<R> = JoinHandle<Served, R>;
pub(super) type Start<R> = Box<dyn FnMut(usize) -> Result<Worker<R>, SpawnError> + Send>;

pub(super) struct Supervisor<J, O, R> {
    pub shared: Arc<Shared<J, O, R>>,
    pub jobs: PicklingQueue<(), R>,
    pub results: Receiver<(), R>,
    pub bell: UnixStream,
    pub start: Start<R>,
    pub seats: Vec<Seat<R>>,
    pub retries: u32,
}

pub(super) struct Seat<R> {
    worker: Option<Worker<R>>,
    strikes: u32,
}

impl<R> Seat<R> {
    pub(super) fn new(worker: Worker<R>) -> Self {
        Self { worker: Some(worker), strikes: 0 }
    }
}

impl<J: Serialize, O: DeserializeOwned, R: ReducerSet> Supervisor<J, O, R> {
    pub(super) fn run(mut self) {
        let mut is_closing = false;
        while self.workers().next().is_some() {
            while (&self.bell).read(&mut [0; 64]).is_ok_and(|read| read > 0) {}
            let (stage, is_idle, doomed) = {
                let mut table = self.shared.table.lock();
                (table.stage, table.unfinished() == 0, std::mem::take(&mut table.doomed))
            };
            if stage == Stage::Dropped {
                return;
            }
            doomed.into_iter().for_each(|seat| self.kill(seat));
            if stage == Stage::Draining && is_idle && !is_closing {
                self.jobs.shutdown();
                is_closing = true;
            }
            let next_look = if is_idle { Deadline::Never } else { self.enforce_timeout() };
            if !self.replace_the_dead(is_closing) {
                self.collect_until_due(next_look, stage);
            }
        }
    }

    fn workers(&self) -> impl Iterator<Item = &Worker<R>> {
        self.seats.iter().filter_map(|seat| seat.worker.as_ref())
    }

    fn kill(&self, seat: usize) {
        // It fails only for a process that this one may not signal, which is none of its workers.
        let _ = self.seats[seat].worker.as_ref().map(JoinHandle::kill);
    }

    /// Collects results, and returns when it is time to look at the workers again.
    fn collect_until_due(&self, next_look: Deadline, stage: Stage) {
        let began = Instant::now();
        loop {
            if self.results.is_empty() {
                let others = self.workers().map(JoinHandle::end_fd).chain([self.bell.as_fd()]);
                self.results.wait_with(others, next_look);
            }
            if self.collect() == 0 || stage != Stage::Running || began.elapsed() >= ROUNDS_EVERY {
                return;
            }
        }
    }

    /// Hands on the results that are there, and counts them.
    fn collect(&self) -> usize {
        let mut messages = match Tagged::receive(&self.results, RESULTS_AT_ONCE, Deadline::Now) {
            Ok(messages) => messages,
            Err(GetError::Empty | GetError::Busy) => return 0,
            Err(_) => {
                // This process is out of descriptors or address space, which may pass.
                std::thread::sleep(ROUNDS_EVERY);
                return 0;
            }
        };
        let (mut outcomes, mut heaviest) = (Vec::new(), 0);
        while let (weight, Some(tag)) = (messages.weight(), messages.next_tag()) {
            heaviest = heaviest.max(weight);
            outcomes.push((Tag(tag & !FAILED), decode::<O, R>(&mut messages, tag & FAILED != 0)));
        }

        let (count, mut table) = (outcomes.len(), self.shared.table.lock());
        self.shared.weigh(&mut table, heaviest, count as u32);
        let take = |(tag, outcome): (Tag, Result<O, Cause>)| {
            let seat = outcome.is_err().then(|| self.shared.board.holder(tag)).flatten();
            (table.remove(tag), seat.and_then(|seat| table.pids[seat]), outcome)
        };
        let finished: Vec<_> = outcomes.into_iter().map(take).collect();
        drop(table);
        self.shared.room.notify_all();
        for (job, pid, outcome) in finished {
            match (job, outcome) {
                (Some(job), Ok(output)) => job.succeed(output),
                (Some(job), Err(cause)) => job.fail(pid, cause),
                (None, _) => {} // It was cancelled, or ran out of time.
            }
        }
        count
    }

    /// Kills the workers whose jobs are overdue, and says when the next may be.
    fn enforce_timeout(&self) -> Deadline {
        let Some(timeout) = self.shared.timeout else { return Deadline::Never };
        let mut soonest = timeout;
        for seat in 0..self.seats.len() {
            let Some((tag, spent)) = self.shared.board.work(seat) else { continue };
            if spent < timeout {
                soonest = soonest.min(timeout - spent);
            } else if self.shared.board.doom(seat, tag) {
                self.kill(seat);
                let mut table = self.shared.table.lock();
                // Otherwise it was stopped just before its claim, and the job is not to blame.
                let is_running = self.shared.board.holder(tag) == Some(seat);
                let (job, pid) = (is_running.then(|| table.remove(tag)), table.pids[seat]);
                drop(table);
                self.shared.room.notify_all();
                job.flatten().into_iter().for_each(|job| job.fail(pid, Cause::TimedOut(timeout)));
            }
        }
        Deadline::after(soonest)
    }

    /// Says whether there were any.
    fn replace_the_dead(&mut self, is_closing: bool) -> bool {
        let mut found = false;
        for seat in 0..self.seats.len() {
            let Some(worker) = self.seats[seat].worker.take_if(|worker| worker.is_finished())
            else {
                continue;
            };
            found = true;
            let (pid, end) = (worker.pid(), worker.join());
            // Whatever it finished is among these.
            let mut left = self.results.len();
            while left > 0 && self.shared.table.lock().stage != Stage::Dropped {
                left = left.saturating_sub(self.collect());
            }
            let why = match &end {
                Ok(served) => served.clone().err().unwrap_or_default(),
                Err(error) => error.to_string(),
            };
            let strikes = match &end {
                Err(JoinError::Killed { signal: libc::SIGKILL | libc::SIGTERM, .. }) => KILLED,
                _ => FAILED_ITSELF,
            };
            let was_ready = self.recover(seat, pid, end);
            let seat_strikes = &mut self.seats[seat].strikes;
            *seat_strikes = if was_ready { 0 } else { *seat_strikes + strikes };
            if !is_closing {
                self.refill(seat, why);
            }
        }
        found
    }

    /// Deals with the jobs that a dead worker had or may have had. Says whether it had set up.
    fn recover(&self, seat: usize, pid: u32, end: Result<Served, JoinError>) -> bool {
        let (board, mut table) = (&self.shared.board, self.shared.table.lock());
        let was_ready = board.vacate(seat);
        table.pids[seat] = None;
        table.doomed.retain(|&doomed| doomed != seat);

        let mut failed: Vec<(Job<J, O>, Cause)> = Vec::new();
        let held = table.jobs().map(|job| job.tag).find(|&tag| board.holder(tag) == Some(seat));
        if let Some(job) = held.and_then(|tag| table.get_mut(tag)) {
            job.tries += 1;
            let (tag, tries) = (job.tag, job.tries);
            let cause = match end {
                Err(JoinError::Panicked { message, location }) => {
                    Some(Cause::Panicked { message, location })
                }
                Err(last) => (tries > self.retries).then_some(Cause::Died { last, tries }),
                Ok(served) => Some(Cause::Result(served.err().unwrap_or_default())),
            };
            match cause {
                Some(cause) => failed.extend(table.remove(tag).map(|job| (job, cause))),
                None => board.offer(tag),
            }
        }

        // Each job that has left the queue and is not claimed: it may have died with the worker.
        let taken = self.shared.jobs.raw().status().taken();
        let in_doubt =
            table.jobs().filter(|job| job.after < taken && board.holder(job.tag).is_none());
        for tag in in_doubt.map(|job| job.tag).collect::<Vec<_>>() {
            let Some(job) = table.get_mut(tag) else { continue };
            job.after = self.shared.jobs.raw().status().sent();
            let send =
                || Tagged::encode(&job.job, &self.shared.jobs)?.send(tag.0, &self.shared.jobs);
            let sent = catch(|| send().map_err(|error| error.to_string()));
            if let Err(why) = sent.unwrap_or_else(|panic| Err(panic.message))
                && board.retract(tag)
            {
                failed.extend(table.remove(tag).map(|job| (job, Cause::Job(why))));
            }
        }
        drop(table);
        self.shared.room.notify_all();
        failed.into_iter().for_each(|(job, cause)| job.fail(Some(pid), cause));
        was_ready
    }

    /// Starts a worker for an empty seat. `why` is how the last one ended.
    fn refill(&mut self, seat: usize, mut why: String) {
        while self.seats[seat].strikes < STRIKES {
            match (self.start)(seat) {
                Ok(worker) => {
                    self.shared.table.lock().pids[seat] = Some(worker.pid());
                    self.seats[seat].worker = Some(worker);
                    return;
                }
                Err(error) => {
                    // The machine is out of something, which may pass.
                    std::thread::sleep(10 * ROUNDS_EVERY);
                    self.seats[seat].strikes += KILLED;
                    why = error.to_string();
                }
            }
        }
        if self.workers().next().is_none() {
            self.shared.table.lock().broken = Some(why);
        }
    }
}

fn decode<O: DeserializeOwned, R: ReducerSet>(
    messages: &mut Tagged,
    is_failure: bool,
) -> Result<O, Cause> {
    let panicked = |Panic { message, location }| Cause::Panicked { message, location };
    let undecodable = |error: GetError| Cause::Result(error.to_string());
    if !is_failure {
        let output = catch(|| messages.decode::<O, R>());
        return output.map_err(|panic| Cause::Result(panic.message))?.map_err(undecodable);
    }
    Err(match messages.decode::<Failure, R>().map_err(undecodable)? {
        Failure::Job(why) => Cause::Job(why),
        Failure::Panicked(panic) => panicked(panic),
        Failure::Result(why) => Cause::Result(why),
    })
}

/// However the thread ends, no worker is left and no job goes unanswered.
impl<J, O, R> Drop for Supervisor<J, O, R> {
    fn drop(&mut self) {
        let workers: Vec<_> = self.seats.drain(..).filter_map(|seat| seat.worker).collect();
        workers.iter().for_each(|worker| drop(worker.kill()));
        workers.into_iter().for_each(JoinHandle::reap);

        let mut table = self.shared.table.lock();
        let (jobs, broken) = (table.remove_all(), table.broken.clone());
        table.pids.fill(None);
        table.broken.get_or_insert_with(|| "the pool's thread has ended".into());
        drop(table);
        self.shared.room.notify_all();
        for job in jobs {
            job.fail(None, broken.clone().map_or(Cause::Cancelled, Cause::Setup));
        }
    }
}
