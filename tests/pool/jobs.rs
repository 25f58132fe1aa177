//! Submitting, mapping and cancelling.

use std::cell::Cell;
use std::fs::File;
use std::time::Duration;

use pickling_queue::{Cause, PicklingQueue, Pool, Reduced, Tensor};
use regex::Regex;

use crate::common::*;
use crate::two;

type Gate = PicklingQueue<()>;

/// A pool whose job 0 says that it has begun, and then waits for the gate.
fn gated(workers: usize, backlog: usize) -> (Pool<u32, u32>, Gate, PicklingQueue<u32>) {
    let (gate, begun) = (Gate::new().unwrap(), PicklingQueue::new().unwrap());
    let work = |(gate, begun): &mut (Gate, PicklingQueue<u32>), job| {
        begun.put(job).unwrap();
        if job == 0 {
            gate.get().unwrap();
        }
        job
    };
    let pool = two().workers(workers).backlog(backlog);
    (pool.build_with((gate.clone(), begun.clone()), Ok, work).unwrap(), gate, begun)
}

#[test]
fn a_map_keeps_its_order_and_an_unordered_one_does_not_wait_for_it() {
    let (pool, gate, begun) = gated(2, 5);
    let mut unordered = pool.map_unordered(0..5).map(Result::unwrap);
    assert_eq!(unordered.size_hint(), (5, Some(5)));
    assert!(unordered.by_ref().take(4).eq(1..5));
    gate.put(()).unwrap();
    assert!(unordered.eq([0]));

    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the others are done", || begun.len() == 10);
            gate.put(()).unwrap();
        });
        assert!(pool.map(0..5).map(Result::unwrap).eq(0..5));
    });
}

#[test]
fn a_map_is_lazy_and_stays_within_its_backlog() {
    let (pool, taken) = (two().backlog(6).build(|job: u64| job).unwrap(), Cell::new(0));
    let mut results = pool.map((0..).inspect(|_| taken.set(taken.get() + 1)));
    assert_eq!(taken.get(), 0);
    for number in 0..500 {
        assert_eq!((results.next().unwrap().unwrap(), taken.get()), (number, number + 6));
    }
}

#[test]
fn the_default_backlog_is_long_only_for_light_jobs_and_results() {
    let pool = two().build(|(_, len): (Tensor, usize)| filled(1, len)).unwrap();
    let lead = |job: usize, result: usize| {
        let taken = Cell::new(0);
        let jobs =
            std::iter::repeat((filled(1, job), result)).inspect(|_| taken.set(taken.get() + 1));
        assert_eq!(pool.map(jobs).take(600).filter(Result::is_ok).count(), 600);
        taken.get() - 599
    };
    assert_eq!([lead(1, MIB), lead(1, 1), lead(MIB, 1)], [4, 512, 4]);
}

#[test]
fn submitting_waits_while_the_backlog_is_full() {
    let (pool, gate, begun) = gated(1, 2);
    let first = [pool.submit(0), pool.submit(1)];
    std::thread::scope(|scope| {
        let third = scope.spawn(|| pool.submit(2));
        assert_eq!(begun.get().unwrap(), 0);
        std::thread::sleep(Duration::from_millis(50));
        assert!(!third.is_finished());
        gate.put(()).unwrap();
        assert_eq!(third.join().unwrap().wait().unwrap(), 2);
    });
    assert_eq!(first.map(|job| job.wait().unwrap()), [0, 1]);
}

#[test]
fn a_cancelled_job_never_starts_or_else_loses_its_worker() {
    let (pool, _gate, begun) = gated(1, 4);
    let [running, waiting, last] = [0, 1, 2].map(|job| pool.submit(job));
    assert_eq!(begun.get().unwrap(), 0);
    let (worker, running) = (pool.pids()[0], running.wait_timeout(Duration::ZERO).unwrap_err());
    waiting.cancel();
    running.cancel();
    for (job, pid) in [(waiting, None), (running, Some(worker))] {
        let error = job.wait().unwrap_err();
        assert!(matches!(error.cause(), Cause::Cancelled) && error.pid() == pid);
    }
    eventually("the last is done", || last.is_finished());
    last.cancel();
    assert_eq!((last.wait().unwrap(), begun.get().unwrap(), begun.len()), (2, 2, 0));
    assert!(is_gone(worker));
}

#[test]
fn cancelling_at_any_moment_harms_no_other_job() {
    let pool = two().build(|job: u32| job).unwrap();
    for number in 0..1500 {
        let [victim, bystander] = [0, number].map(|job| pool.submit(job));
        (0..number * 4).for_each(|_| std::hint::spin_loop());
        victim.cancel();
        assert_eq!(bystander.wait().unwrap(), number);
    }
}

#[test]
fn dropping_a_map_cancels_the_jobs_that_have_not_started() {
    let (pool, gate, begun) = gated(1, 10);
    let mut results = pool.map([7, 0, 1, 2, 3]);
    assert_eq!(results.next().unwrap().unwrap(), 7);
    eventually("job 0 runs", || begun.len() == 2);
    drop(results);
    gate.put(()).unwrap();
    assert_eq!((pool.submit(9).wait().unwrap(), begun.len()), (9, 3));
}

#[test]
fn threads_share_a_pool_and_each_gets_its_own_results() {
    let pool = two().build(|job: u32| job + 1).unwrap();
    std::thread::scope(|scope| {
        for first in [0, 10_000, 20_000, 30_000] {
            let results = pool.map(first..first + 5000).map(Result::unwrap);
            scope.spawn(move || assert!(results.eq(first + 1..first + 5001)));
        }
    });
}

#[test]
fn jobs_may_hold_reduced_values_and_more_files_than_a_queue_holds() {
    let _turn = turn_with_descriptors();
    type Job = (Reduced<Regex>, Reduced<File>);
    let pool =
        two().reducers::<Patterns>().build(|(pattern, _): Job| pattern.is_match("cat")).unwrap();
    let pattern = Regex::new("c.t").unwrap();
    let job = |_| (Reduced(pattern.clone()), Reduced(File::open("/dev/null").unwrap()));
    assert!(pool.map((0..1000).map(job)).all(Result::unwrap));
}
