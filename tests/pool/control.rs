//! Holding jobs back, ending them, and Ctrl-C.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;
use pickling_queue::channel::Unsent;
use pickling_queue::{Cause, PicklingQueue, Pool, PutError, worker_index};

use crate::common::{PATIENCE, assert_mentions, kill_worker};
use crate::two;

type Gate = PicklingQueue<u32>;

/// A pool whose jobs put their worker's id on the first queue, and then wait on the second.
pub fn gated(builder: pickling_queue::pool::PoolBuilder) -> (Pool<u32, u32>, Gate, Gate) {
    let (started, gate) = (Gate::new().unwrap(), Gate::new().unwrap());
    let pool = builder.build_with((started.clone(), gate.clone()), Ok, |(started, gate), job| {
        started.put(std::process::id()).unwrap();
        job + gate.get().unwrap()
    });
    (pool.unwrap(), started, gate)
}

#[test]
fn a_full_pool_gives_the_job_back() {
    let (pool, _, gate) = gated(two().backlog(1));
    let first = pool.try_submit(1).unwrap();
    assert!(matches!(pool.try_submit(2), Err(Unsent { value: 2, error: PutError::Full, .. })));
    gate.put(10).unwrap();
    assert_eq!(first.wait().unwrap(), 11);
    let second = pool.try_submit(2).unwrap();
    second.cancel();
    assert_eq!(second.wait().unwrap_err().number(), 1);
}

#[test]
fn a_job_is_cancelled_while_someone_waits_for_it() {
    let (pool, started, _gate) = gated(two());
    let job = pool.submit(1);
    let (canceller, waiter) = (job.canceller(), std::thread::spawn(move || job.wait()));
    started.get().unwrap();
    canceller.cancel();
    assert!(matches!(waiter.join().unwrap().unwrap_err().cause(), Cause::Cancelled));
    drop(pool);
    canceller.cancel();
}

#[test]
fn one_job_has_a_timeout_of_its_own_even_once_it_runs() {
    const BRIEF: Duration = Duration::from_millis(50);
    let (pool, started, gate) = gated(two());
    let (hasty, patient) = (pool.submit(1), pool.submit(2));
    assert_ne!(started.get().unwrap(), started.get().unwrap());
    assert!(matches!(
        hasty.with_timeout(BRIEF).wait().unwrap_err().cause(),
        Cause::TimedOut(BRIEF)
    ));
    // The worker that is being killed may still take one.
    gate.put_many([10, 10]).unwrap();
    assert_eq!(patient.wait().unwrap(), 12);
}

#[test]
#[allow(unsafe_code)]
fn ctrl_c_lets_a_job_finish_and_never_runs_it_again() {
    // A shell starts its background jobs with this signal ignored, and workers would inherit that.
    // SAFETY: it installs no handler.
    unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }.unwrap();
    for ignores in [true, false] {
        let builder = if ignores { two() } else { two().spawn_with(|it| it.ignore_ctrl_c(false)) };
        let (pool, started, gate) = gated(builder.retries(5));
        let job = pool.submit(1);
        kill(Pid::from_raw(started.get().unwrap() as i32), Signal::SIGINT).unwrap();
        if ignores {
            gate.put(10).unwrap();
            assert_eq!(job.wait().unwrap(), 11);
        } else {
            assert_mentions(job.wait().unwrap_err(), &["SIGINT", "try 1 of 1"]);
        }
        pool.join().unwrap();
        assert!(started.is_empty());
    }
}

#[test]
fn workers_have_names_and_indices_which_their_replacements_keep() {
    let named = two().spawn_with(|process| process.name("a-long-décoder-name"));
    let pool = named.build(|()| (worker_index(), std::process::id())).unwrap();
    let name = |pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap();
    for _ in 0..2 {
        pool.wait_ready(PATIENCE).unwrap();
        let names = BTreeSet::from_iter(pool.pids().into_iter().map(name));
        assert_eq!(names, ["a-long-décod:0\n".to_string(), "a-long-décod:1\n".into()].into());
        let (index, pid) = pool.submit(()).wait().unwrap();
        assert!(name(pid).ends_with(&format!(":{}\n", index.unwrap())));
        kill_worker(pid);
        crate::common::eventually("it is replaced", || {
            pool.pids().len() == 2 && !pool.pids().contains(&pid)
        });
    }
    assert_eq!(worker_index(), None);
}
