//! Killing a worker that is stopped where it holds up the others, once jobs have timeouts.
//!
//! A job's timeout covers a worker that is stopped inside it. But one may also be stopped with a
//! lock, or with a job that it has taken and not claimed, or just as it was woken for one. The
//! supervisor cannot see to those, since its driver may be waiting for the same lock. So the watchdog
//! has a thread of its own, which waits for no lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use super::Board;
use crate::queue::RawQueue;
use crate::sys::process;

/// A worker is killed if two looks in a row find it in the way. A profiler stops one for less.
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub(super) struct Watchdog {
    watched: Arc<Watched>,
    /// Declared last, so it drops last: the thread then wakes to find nothing left to watch.
    thread: WokenOnDrop,
}

struct WokenOnDrop(OnceLock<Option<Thread>>);

struct Watched {
    board: Board,
    queues: [RawQueue; 2],
    /// How many jobs are unfinished.
    unfinished: AtomicUsize,
}

impl Watchdog {
    pub(super) fn new(board: Board, queues: [&RawQueue; 2]) -> Self {
        let queues = queues.map(|queue| queue.with_ends(false, false));
        let watched = Watched { board, queues, unfinished: 0.into() };
        Self { watched: watched.into(), thread: WokenOnDrop(OnceLock::new()) }
    }

    /// Tells the watchdog how many jobs are unfinished, since it may not wait for their table.
    #[inline]
    pub(super) fn count(&self, unfinished: usize) {
        self.watched.unfinished.store(unfinished, Relaxed);
    }

    /// Makes it watch until the pool is next idle. The first call starts its thread.
    pub(super) fn rouse(&self) {
        let start = || {
            let watched = Arc::downgrade(&self.watched);
            // Without a thread, timeouts still end the jobs that workers have claimed.
            let started =
                process::spawn_with_signals_blocked("pool watchdog", move || watch(&watched));
            started.ok().map(|handle| handle.thread().clone())
        };
        self.thread.0.get_or_init(start).iter().for_each(Thread::unpark);
    }
}

impl Drop for WokenOnDrop {
    fn drop(&mut self) {
        self.0.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

fn watch(watched: &Weak<Watched>) {
    let mut suspects = Vec::new();
    while let Some(is_idle) = watched.upgrade().map(|it| it.look(&mut suspects)) {
        if is_idle {
            thread::park();
        }
        thread::sleep(LOOK_EVERY);
    }
}

impl Watched {
    /// Kills those of the last look's `suspects` that are still in the way. Says whether all is idle.
    fn look(&self, suspects: &mut Vec<(usize, u32)>) -> bool {
        let found = self.stopped_in_the_way();
        for &(seat, pid) in found.iter().filter(|it| suspects.contains(it)) {
            self.board.make_overdue(seat);
            let _ = process::kill_by_pid(pid);
        }
        *suspects = found;
        suspects.is_empty() && self.unfinished.load(Relaxed) == 0
    }

    /// The seats and the ids of such workers.
    fn stopped_in_the_way(&self) -> Vec<(usize, u32)> {
        let seats = 0..self.board.seats();
        let is_idle = |seat: usize| self.board.work(seat).is_none();
        let busy = seats.clone().filter(|&seat| !is_idle(seat)).count();
        let jobs_wait = self.unfinished.load(Relaxed) > busy;
        let holders = Vec::from_iter(self.queues.iter().flat_map(|it| it.status().lock_holders()));
        let is_in_the_way = |&(seat, pid): &(usize, u32)| {
            (jobs_wait && is_idle(seat) && process::is_stopped(pid, pid))
                || holders.iter().any(|&thread| process::is_stopped(pid, thread))
        };
        seats.filter_map(|it| Some((it, self.board.worker(it)?))).filter(is_in_the_way).collect()
    }
}
