//! How a pool, a set-up and a job's programs end.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pickling_queue::pool::ShutdownError;
use pickling_queue::{Cause, JoinError, PicklingQueue, Pool, spawn};

use crate::common::{PATIENCE, assert_mentions, eventually, hang, has_ended, kill_worker};
use crate::control::gated;
use crate::two;

const BRIEF: Duration = Duration::from_millis(50);

/// A state that aborts as it is dropped if its last job was 1. After 2 it panics, and after 3 it hangs.
struct Fragile(u8);

impl Drop for Fragile {
    fn drop(&mut self) {
        match self.0 {
            1 => std::process::abort(),
            2 => panic!("cannot flush"),
            3 => hang(),
            _ => {}
        }
    }
}

#[test]
fn join_reports_a_worker_that_crashed_as_it_dropped_its_state() {
    let run = |jobs_per_worker, jobs: &[u8]| {
        let builder = two().workers(1).jobs_per_worker(jobs_per_worker);
        let pool = builder.build_with((), |()| Ok(Fragile(0)), |state, job| state.0 = job).unwrap();
        pool.map(jobs.to_vec()).for_each(Result::unwrap);
        pool.join()
    };
    run(9, &[1, 0]).unwrap();
    assert_mentions(run(9, &[0, 1]).unwrap_err(), &["dropping its state", "SIGABRT"]);
    // This worker was replaced before the end.
    let ShutdownError::Crashed { cause, .. } = run(1, &[2, 0, 0]).unwrap_err() else { panic!() };
    assert!(matches!(&*cause, JoinError::Panicked { message, .. } if message == "cannot flush"));
}

#[test]
fn a_worker_that_hangs_as_it_makes_way_is_killed_and_reported() {
    let builder = two().workers(1).jobs_per_worker(1).setup_timeout(10 * BRIEF);
    let pool = builder.build_with((), |()| Ok(Fragile(0)), |state, job| state.0 = job).unwrap();
    [3, 0].into_iter().for_each(|job| pool.submit(job).wait().unwrap());
    assert_mentions(pool.join().unwrap_err(), &["dropping its state", "SIGKILL"]);
}

#[test]
fn a_worker_that_was_killed_for_its_job_is_no_error_of_joins() {
    for _ in 0..20 {
        let (pool, started, _gate) = gated(two());
        let (cancelled, killed) = (pool.submit(1), pool.submit(2));
        let pids = [(); 2].map(|()| started.get().unwrap());
        cancelled.cancel();
        pids.into_iter().for_each(kill_worker);
        pool.join().unwrap();
        assert!(killed.wait().is_err());
    }
}

#[test]
fn shutdown_lets_jobs_finish_and_refuses_later_ones_even_those_that_wait() {
    let (pool, started, gate) = gated(two().backlog(1));
    let (first, pool) = (pool.submit(1), Arc::new(pool));
    started.get().unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| pool.submit(2).wait());
        let ending = scope.spawn(|| pool.shutdown(PATIENCE));
        assert!(matches!(waiting.join().unwrap().unwrap_err().cause(), Cause::Cancelled));
        gate.put(10).unwrap();
        ending.join().unwrap().unwrap();
    });
    assert_eq!(first.wait().unwrap(), 11);
    assert_mentions(pool.wait_ready(PATIENCE).unwrap_err(), &["shut down"]);
    assert!(matches!(pool.try_submit(3).unwrap().wait().unwrap_err().cause(), Cause::Cancelled));
}

#[test]
fn shutdown_kills_what_is_left_when_its_time_is_up() {
    let (pool, started, _gate) = gated(two());
    let jobs = [1, 2, 3].map(|job| pool.submit(job));
    let pids = [(); 2].map(|()| started.get().unwrap());
    for _ in 0..2 {
        let error = pool.shutdown(BRIEF).unwrap_err();
        assert!(matches!(error, ShutdownError::TimedOut { timeout: BRIEF, jobs: 3, .. }));
    }
    assert!(pids.into_iter().all(has_ended));
    assert!(
        jobs.into_iter().all(|job| matches!(job.wait().unwrap_err().cause(), Cause::Cancelled))
    );
}

#[test]
fn a_set_up_that_hangs_is_killed_and_tried_again() {
    let hangs = PicklingQueue::<()>::new().unwrap();
    let build = |timeout| {
        let setup =
            |hangs: PicklingQueue<()>| if hangs.try_get().is_ok() { hang() } else { Ok(()) };
        let work = |(): &mut (), time| std::thread::sleep(time);
        two().workers(1).setup_timeout(timeout).build_with(hangs.clone(), setup, work).unwrap()
    };
    // A job is not held to the set-up's time.
    hangs.put(()).unwrap();
    build(10 * BRIEF).submit(12 * BRIEF).wait().unwrap();
    assert!(hangs.is_empty());
    hangs.put_many([(); 999]).unwrap();
    assert_mentions(build(BRIEF).submit(BRIEF).wait().unwrap_err(), &["timed out after 0.05"]);
}

#[test]
fn a_dropped_handle_cancels_its_job_only_if_told_to() {
    let (pool, started, gate) = gated(two());
    drop(pool.submit(1));
    let spared = started.get().unwrap();
    let job = pool.submit(2).cancel_on_drop();
    let killed = started.get().unwrap();
    drop(job);
    eventually("its worker is killed", || has_ended(killed));
    gate.put_many([10, 10]).unwrap();
    assert_eq!(pool.submit(3).cancel_on_drop().wait().unwrap(), 13);
    assert!(!has_ended(spared));
}

/// Starts a program that detaches itself, says its id, and then hangs if told to.
fn start_program(pids: &mut PicklingQueue<u32>, hangs: bool) {
    let script = "setsid sleep 600 >/dev/null 2>&1 & printf $!";
    let said = Command::new("sh").args(["-c", script]).output().unwrap().stdout;
    pids.put(String::from_utf8(said).unwrap().parse::<u32>().unwrap()).unwrap();
    if hangs {
        hang();
    }
}

fn starting_programs(pids: PicklingQueue<u32>) -> Pool<bool, ()> {
    two().workers(1).build_with(pids, Ok, start_program).unwrap()
}

#[test]
fn a_set_ups_programs_end_with_it_unless_it_has_succeeded() {
    let pids = PicklingQueue::<u32>::new().unwrap();
    let build = |hangs| {
        let setup = |(mut pids, hangs)| {
            start_program(&mut pids, hangs);
            Ok(())
        };
        let builder = two().workers(1).setup_timeout(if hangs { 10 * BRIEF } else { PATIENCE });
        builder.build_with((pids.clone(), hangs), setup, |(), ()| ()).unwrap()
    };
    build(false).wait_ready(PATIENCE).unwrap();
    let (spared, pool) = (pids.get().unwrap(), build(true));
    let first = pids.get().unwrap();
    eventually("the timeout ends it", || has_ended(first));
    let (_job, second) = (pool.submit(()), pids.get().unwrap());
    drop(pool);
    eventually("dropping the pool ends it", || has_ended(second));
    assert!(!has_ended(spared));
    kill_worker(spared);
}

#[test]
fn ending_a_job_ends_its_programs_and_no_others() {
    let pids = PicklingQueue::<u32>::new().unwrap();
    for way in ["timeout", "cancel", "death", "drop"] {
        let pool = starting_programs(pids.clone());
        let (_, job) = (pool.submit(false), pool.submit(true));
        let [earlier, program] = [(); 2].map(|()| pids.get().unwrap());
        match way {
            "timeout" => drop(job.with_timeout(BRIEF)),
            "cancel" => job.cancel(),
            "death" => kill_worker(pool.pids()[0]),
            _ => drop(pool),
        }
        eventually(way, || has_ended(program));
        assert!(!has_ended(earlier));
        kill_worker(earlier);
    }

    let parent = spawn(pids.clone(), |pids| drop(starting_programs(pids).submit(true).wait()));
    let program = pids.get().unwrap();
    parent.unwrap().kill().unwrap();
    eventually("it ends with the pool's process", || has_ended(program));
}

#[test]
fn workers_outlast_sigterm_unless_told_not_to() {
    for ignores in [true, false] {
        let builder = if ignores { two() } else { two().spawn_with(|it| it.ignore_sigterm(false)) };
        let (pool, started, gate) = gated(builder);
        let job = pool.submit(1);
        kill(Pid::from_raw(started.get().unwrap() as i32), Signal::SIGTERM).unwrap();
        gate.put(10).unwrap();
        pool.join().unwrap();
        assert_eq!(job.wait().ok(), ignores.then_some(11));
    }
}
