//! Watching a pool's workers and the clock, on behalf of a driver's thread.

use std::collections::VecDeque;
use std::io::Read;
use std::mem::replace;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::board::SETTING_UP;
use super::setups::{FailedSetups, LONGEST_WAIT};
use super::{Board, Failed, Job, Jobs, Stage, Tag, Tagged, Why};
use crate::queue::{GetError, RawQueue};
use crate::shm::MemoryError;
use crate::sys::time::Deadline;
use crate::sys::{marks, poll};

/// How often a supervisor that is busy with results looks at its workers.
const ROUNDS_EVERY: Duration = Duration::from_millis(1);
const RESULTS_AT_ONCE: usize = 4096;

/// A worker's process. Its descriptor becomes readable when it ends.
pub(crate) trait Worker: AsFd {
    fn pid(&self) -> u32;
    /// Kills it, unless it has ended.
    fn kill(&self);
}

/// Kills a seat's worker, with the programs that its unfinished job or set-up has started. Those must
/// not run on, least of all beside the next try.
fn kill_with_programs(worker: &impl Worker, board: &Board, seat: usize, has_job: bool) {
    worker.kill();
    if let Some(mark) = board.mark(seat).filter(|_| has_job || !board.is_ready(seat)) {
        marks::kill_marked(mark);
    }
}

/// Kills a worker that is leaving its seat, with the programs of whatever job it has claimed.
fn retire<J>(worker: &impl Worker, jobs: &Jobs<J>, seat: usize) {
    kill_with_programs(worker, &jobs.board, seat, jobs.at_seat(seat, |_| ()).is_some());
}

/// What the driver must deal with before it asks for the next.
#[allow(missing_debug_implementations, reason = "only the binding sees it")]
pub enum Event<J, W> {
    /// Start a worker for this seat, and tell `Supervisor::started`.
    Start(usize),
    /// Take these apart, and give them to `Jobs::finish`.
    Results(Tagged),
    /// Find out how this seat's worker ended, and tell `Supervisor::ended`.
    Ended(usize, W),
    /// A job will have no result.
    Failed(Failed<J>),
    /// `Jobs::wake_supervisor` was called, or a wait with a deadline has ended.
    Woken,
}

/// How a worker ended.
pub(crate) struct Ending {
    /// In words, for jobs that fail because no worker can be set up.
    pub why: String,
    /// Whether something outside it sent it `SIGKILL` or `SIGTERM`.
    pub was_killed: bool,
    /// Whether its job would end another worker in the same way.
    pub is_final: bool,
}

/// A worker has died with a job.
#[derive(Debug)]
pub struct Death<J> {
    /// The job, if that was its last try.
    pub lost: Option<J>,
    /// Where in the job the worker was.
    pub place: Option<u64>,
    /// How many have died there.
    pub tries: u32,
    /// The timeout that it was killed for passing.
    pub timeout: Option<Duration>,
}

enum Occupant<W> {
    None,
    /// The driver is starting a worker, or looking into one that has ended.
    WithDriver,
    Running(W),
    /// The worker has ended. Its results are among the first `sent` on their queue.
    Ended {
        worker: W,
        sent: u64,
    },
}

struct SeatState<W> {
    occupant: Occupant<W>,
    failures: FailedSetups,
    /// The timeout that its worker has been killed for passing.
    timed_out: Option<Duration>,
}

pub(crate) struct Supervisor<J, W> {
    jobs: Arc<Jobs<J>>,
    results: RawQueue,
    bell: UnixStream,
    seats: Vec<SeatState<W>>,
    events: VecDeque<Event<J, W>>,
    /// When it last looked at the workers, unless it is to do so at once.
    last_round: Option<Instant>,
    next_round: Deadline,
    /// Until when new jobs fail at once, since the last ones found no worker.
    outage_ends: Option<Instant>,
    is_draining: bool,
    /// Whether the workers have been told to exit.
    is_closing: bool,
    /// For the set-ups that are [timed](super::Seat::time_set_up).
    pub setup_timeout: Option<Duration>,
}

impl<J: Job, W: Worker> Supervisor<J, W> {
    /// `jobs` needs both its ends. `backlog` is the least and the most that it may be.
    pub(crate) fn new(
        (jobs, results): (RawQueue, RawQueue),
        (seats, slots): (usize, usize),
        backlog: (usize, usize),
    ) -> Result<Self, MemoryError> {
        let (bell, listener) = UnixStream::pair()?;
        bell.set_nonblocking(true).and_then(|()| listener.set_nonblocking(true))?;
        let board = Board::new(seats, slots)?;
        Ok(Self {
            jobs: Arc::new(Jobs::new(board, (jobs, &results), bell, backlog)),
            results,
            bell: listener,
            seats: (0..seats).map(|_| SeatState::empty()).collect(),
            events: VecDeque::new(),
            last_round: None,
            next_round: Deadline::Never,
            outage_ends: None,
            is_draining: false,
            is_closing: false,
            setup_timeout: None,
        })
    }

    pub(crate) fn jobs(&self) -> &Arc<Jobs<J>> {
        &self.jobs
    }

    /// Waits for something to do. There is nothing once the pool is dropped, or drained and without
    /// workers. [`abandon`](Self::abandon) then follows.
    ///
    /// With a `deadline` it waits only once, and gives [`Event::Woken`] if that brings nothing. So a
    /// signal ends the wait, for a driver that has no thread of its own.
    pub(crate) fn next(&mut self, deadline: Deadline) -> Option<Event<J, W>> {
        let mut has_waited = false;
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            if self.last_round.is_none_or(|last| last.elapsed() >= ROUNDS_EVERY) {
                self.last_round = Some(Instant::now());
                if !self.round() {
                    return None;
                } else if !self.events.is_empty() {
                    continue;
                }
            }
            if self.results.status().waiting() == 0 {
                if replace(&mut has_waited, true) && deadline != Deadline::Never {
                    return Some(Event::Woken);
                }
                let until = self.next_round.remaining().map_or(deadline, |it| deadline.within(it));
                let workers = self.seats.iter().filter_map(SeatState::running).map(W::as_fd);
                self.results.wait_with(workers.chain([self.bell.as_fd()]), until);
            }
            match Tagged::receive(&self.results, RESULTS_AT_ONCE, Deadline::Now) {
                Ok(results) => {
                    self.last_round = self.last_round.filter(|_| !self.is_draining);
                    return Some(Event::Results(results));
                }
                Err(GetError::Empty | GetError::Busy) => {}
                // This process is out of descriptors or address space, which may pass.
                Err(_) => std::thread::sleep(ROUNDS_EVERY),
            }
            self.last_round = None;
        }
    }

    /// Looks at everything but the results. Returns false if the pool is over.
    fn round(&mut self) -> bool {
        if (&self.bell).read(&mut [0; 4096]).is_ok_and(|read| read > 0) {
            self.events.push_back(Event::Woken);
        }
        let (stage, is_idle, wanted, doomed) = {
            let mut table = self.jobs.lock();
            if self.outage_ends.take_if(|end| *end <= Instant::now()).is_some() {
                table.outage = None;
            }
            (table.stage, table.unfinished() == 0, table.wanted, std::mem::take(&mut table.doomed))
        };
        doomed.into_iter().for_each(|(seat, job)| self.kill(seat, job));
        if stage == Stage::Draining && is_idle && !self.is_closing {
            self.is_closing = self.jobs.queue.shutdown(Deadline::Now).is_ok();
        }

        let mut soonest = self.enforce_timeouts();
        let mut look_in = |time: Duration| soonest = Some(soonest.map_or(time, |it| it.min(time)));
        if let Some(end) = self.outage_ends {
            look_in(end.saturating_duration_since(Instant::now()));
        }
        if stage == Stage::Draining && is_idle && !self.is_closing {
            look_in(ROUNDS_EVERY);
        }
        let taken = self.seats.iter().filter(|seat| !seat.is_empty()).count();
        let mut lacking = wanted.saturating_sub(taken);
        for (number, seat) in self.seats.iter_mut().enumerate() {
            // The first empty seats are the ones to fill, even while they wait to be tried again.
            let is_to_fill = seat.is_empty() && lacking > 0;
            lacking -= usize::from(is_to_fill);
            let is_wanted =
                is_to_fill && !self.is_closing && (!is_idle || !seat.failures.is_given_up());
            seat.occupant = match replace(&mut seat.occupant, Occupant::WithDriver) {
                Occupant::Running(worker) if poll::is_ready_by(worker.as_fd(), Deadline::Now) => {
                    look_in(Duration::ZERO);
                    Occupant::Ended { worker, sent: self.results.status().sent() }
                }
                Occupant::Ended { worker, sent } if self.results.status().taken() >= sent => {
                    retire(&worker, &self.jobs, number);
                    self.events.push_back(Event::Ended(number, worker));
                    Occupant::WithDriver
                }
                waits_for_results @ Occupant::Ended { .. } => {
                    look_in(Duration::ZERO);
                    waits_for_results
                }
                Occupant::None if is_wanted && seat.failures.wait().is_zero() => {
                    self.events.push_back(Event::Start(number));
                    Occupant::WithDriver
                }
                Occupant::None if is_wanted => {
                    look_in(seat.failures.wait());
                    Occupant::None
                }
                same => same,
            };
        }
        if !self.events.is_empty() && stage == Stage::Draining {
            look_in(ROUNDS_EVERY);
        }
        self.next_round = soonest.map_or(Deadline::Never, Deadline::after);
        // The result that leaves it idle rings no bell.
        self.is_draining = stage == Stage::Draining;
        stage != Stage::Dropped && !(self.is_closing && self.seats.iter().all(SeatState::is_empty))
    }

    fn kill(&self, seat: usize, job: Tag) {
        if let Occupant::Running(worker) | Occupant::Ended { worker, .. } =
            &self.seats[seat].occupant
        {
            kill_with_programs(worker, &self.jobs.board, seat, job != SETTING_UP);
        }
    }

    /// Kills the workers whose jobs are overdue, and says how soon the next may be.
    fn enforce_timeouts(&mut self) -> Option<Duration> {
        let (board, mut table) = (&self.jobs.board, self.jobs.lock());
        let for_set_up = self.setup_timeout.or(table.shortest_timeout())?;
        // No clock that starts from now on can run out sooner than this.
        let mut soonest = table.shortest_timeout().map_or(for_set_up, |it| it.min(for_set_up));
        for seat in 0..self.seats.len() {
            // A set-up's clock may have been started for a worker that then could not be.
            let work = board.work(seat).filter(|_| self.seats[seat].has_worker());
            let Some((tag, spent)) = work else { continue };
            let limits = table.get_mut(tag).map(|entry| entry.limits);
            let for_set_up = (tag == SETTING_UP).then_some(for_set_up);
            let Some(timeout) = limits.and_then(|it| it.timeout).or(for_set_up) else { continue };
            if spent < timeout {
                soonest = soonest.min(timeout - spent);
            } else if board.doom(seat, tag) {
                self.kill(seat, tag);
                self.seats[seat].timed_out = Some(timeout);
                if limits.is_none_or(|it| it.retries_timeouts) {
                    continue;
                }
                // A worker with no claim was stopped just before its claim, and the job is not to blame.
                let job = (board.holder(tag) == Some(seat)).then(|| table.remove(tag)).flatten();
                let (pid, why) = (table.pids[seat], Why::TimedOut(timeout));
                self.events.extend(job.map(|job| Event::Failed(Failed { job, pid, why })));
            }
        }
        self.jobs.unlock_with_room(table);
        Some(soonest)
    }

    /// Answers an [`Event::Start`], or fills a seat before the first event.
    pub(crate) fn started(&mut self, seat: usize, worker: Result<W, String>) {
        match worker {
            Ok(worker) => {
                self.jobs.lock().pids[seat] = Some(worker.pid());
                self.seats[seat].occupant = Occupant::Running(worker);
            }
            Err(why) => self.setup_failed(seat, Ending { why, was_killed: false, is_final: false }),
        }
    }

    /// Answers an [`Event::Ended`]. Returns what that has done to its job, if it had one.
    pub(crate) fn ended(&mut self, seat: usize, mut ending: Ending) -> Option<Death<J>> {
        let (board, mut table) = (&self.jobs.board, self.jobs.lock());
        let (place, timeout) = (board.place(seat), self.seats[seat].timed_out.take());
        let was_ready = board.vacate(seat);
        table.pids[seat] = None;
        table.given_up[seat].take_if(|_| was_ready);
        table.doomed.retain(|&(doomed, _)| doomed != seat);

        let held = table.claimed_by(seat, board).map(|entry| entry.tag);
        let mut death = None;
        if let Some(entry) = held.and_then(|tag| table.get_mut(tag)) {
            entry.deaths.push(place);
            let tries = entry.deaths.iter().filter(|&&it| it == place).count() as u32;
            let (tag, is_last) = (entry.tag, ending.is_final || tries > entry.limits.retries);
            if !is_last {
                board.offer(tag);
            }
            let lost = is_last.then(|| table.remove(tag)).flatten();
            death = Some(Death { lost, place, tries, timeout });
        }

        self.jobs.unlock_with_room(table);
        // The worker may also have died between taking a job and claiming it. A lone worker is to get
        // such a job, or another try, before the later ones, since it may be reading a stream.
        let goes_first = self.seats.len() == 1 && !self.jobs.unclaimed().is_empty();
        let unsent = if goes_first { self.jobs.purge() } else { self.jobs.resend_unclaimed() };
        self.events.extend(unsent.into_iter().map(Event::Failed));

        if let Some(timeout) = timeout {
            let why = format!("it timed out after {} seconds", timeout.as_secs_f64());
            ending = Ending { why, was_killed: false, ..ending };
        }
        if was_ready {
            self.seats[seat] = SeatState::empty();
            self.last_round = None;
        } else {
            self.setup_failed(seat, ending);
        }
        death
    }

    /// Fails the jobs that wait, if there is no hope of a worker for them.
    fn setup_failed(&mut self, seat: usize, Ending { why, was_killed, .. }: Ending) {
        self.seats[seat].occupant = Occupant::None;
        self.seats[seat].failures.add(was_killed);
        self.last_round = None;
        if self.seats[seat].failures.is_given_up() {
            self.jobs.lock().given_up[seat] = Some(why.clone());
        }
        let is_hopeless = |(number, seat): (usize, &SeatState<W>)| {
            seat.failures.is_given_up() && !self.jobs.board.is_ready(number)
        };
        if self.seats.iter().enumerate().all(is_hopeless) {
            self.jobs.lock().outage = Some(why.clone());
            self.outage_ends = Some(Instant::now() + LONGEST_WAIT);
            let fail = |job| Failed { job, pid: None, why: Why::NoWorkers(why.clone()) };
            let waiting = self.jobs.take_back_all(|_| true);
            self.events.extend(waiting.into_iter().map(fail).map(Event::Failed));
        }
    }

    /// Kills the workers. Returns them, to be reaped, and all the jobs that have not been answered.
    pub(crate) fn abandon(&mut self) -> (Vec<W>, Vec<Failed<J>>) {
        let (mut workers, mut failed) = (Vec::new(), Vec::new());
        let doomed = std::mem::take(&mut self.jobs.lock().doomed);
        doomed.into_iter().for_each(|(seat, job)| self.kill(seat, job));
        for (number, seat) in self.seats.drain(..).enumerate() {
            if let Occupant::Running(worker) | Occupant::Ended { worker, .. } = seat.occupant {
                retire(&worker, &self.jobs, number);
                workers.push(worker);
            }
        }
        for event in self.events.drain(..) {
            match event {
                Event::Ended(_, worker) => workers.push(worker),
                Event::Failed(one) => failed.push(one),
                _ => {}
            }
        }
        let mut table = self.jobs.lock();
        let tags = Vec::from_iter(table.entries().map(|entry| entry.tag));
        let jobs = tags.into_iter().filter_map(|tag| table.remove(tag));
        failed.extend(jobs.map(|job| Failed { job, pid: None, why: Why::Cancelled }));
        table.pids.fill(None);
        table.outage = Some("the pool has ended".into());
        self.jobs.unlock_with_room(table);
        (workers, failed)
    }
}

impl<W> SeatState<W> {
    fn empty() -> Self {
        Self { occupant: Occupant::None, failures: FailedSetups::default(), timed_out: None }
    }

    fn is_empty(&self) -> bool {
        matches!(self.occupant, Occupant::None)
    }

    fn has_worker(&self) -> bool {
        matches!(self.occupant, Occupant::Running(_) | Occupant::Ended { .. })
    }

    fn running(&self) -> Option<&W> {
        if let Occupant::Running(worker) = &self.occupant { Some(worker) } else { None }
    }
}
