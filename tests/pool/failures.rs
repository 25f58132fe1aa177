//! Every way that a job can fail, at every stage.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pickling_queue::{Cause, JoinError, PicklingQueue, Tensor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::common::*;
use crate::two;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Fault {
    Error,
    Panic,
    Exit,
    Kill,
    Hang,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Stage {
    Decoding,
    Running,
    Encoding,
}

type Trap = Option<(Fault, Stage)>;

fn spring(trap: Trap, now: Stage) -> Result<(), &'static str> {
    match trap.filter(|&(_, stage)| stage == now).map(|(fault, _)| fault) {
        None => Ok(()),
        Some(Fault::Error) => Err("the trap's error"),
        Some(Fault::Panic) => panic!("the trap's panic"),
        Some(Fault::Exit) => std::process::exit(0),
        Some(Fault::Kill) => kill_self(),
        Some(Fault::Hang) => hang(),
    }
}

#[derive(Debug, PartialEq, Serialize)]
struct Job(u32, Trap);

impl<'de> Deserialize<'de> for Job {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (number, trap) = Deserialize::deserialize(deserializer)?;
        spring(trap, Stage::Decoding).map_err(de::Error::custom)?;
        Ok(Self(number, trap))
    }
}

#[derive(Debug, Deserialize)]
struct Output(Result<u32, String>, Trap);

impl Serialize for Output {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        spring(self.1, Stage::Encoding).map_err(ser::Error::custom)?;
        (&self.0, self.1).serialize(serializer)
    }
}

fn work(Job(number, trap): Job) -> Output {
    Output(spring(trap, Stage::Running).map(|()| number).map_err(Into::into), trap)
}

/// Job 7 of 20 fails. The other 19 must be kept. Returns whether it failed with a result.
fn fail_job_seven(fault: Fault, stage: Stage) -> bool {
    // Long enough that no sound job meets it, however busy the machine.
    let limit = if fault == Fault::Hang { Duration::from_secs(3) } else { PATIENCE };
    let pool = two().retries(2).timeout(limit).build(work).unwrap();
    let trap = Some((fault, stage));
    let mut outcomes: Vec<_> = pool.map((0..20).map(|n| Job(n, trap.filter(|_| n == 7)))).collect();
    let seventh = outcomes.remove(7);
    let kept = outcomes.into_iter().map(|outcome| outcome.unwrap().0.unwrap());
    assert!(kept.eq((0..20).filter(|&n| n != 7)));
    eventually("the pool is whole", || pool.pids().iter().filter(|&&p| !has_ended(p)).count() == 2);
    assert_eq!(pool.submit(Job(20, None)).wait().unwrap().0, Ok(20));

    let error = match seventh {
        Ok(output) => return output.0.is_err(),
        Err(error) => error,
    };
    assert_eq!((error.number(), error.job()), (7, &Job(7, trap)));
    let text = error.to_string();
    assert_mentions(&text, &[&format!("job 7 failed in process {}", error.pid().unwrap())]);
    match (fault, stage, error.cause()) {
        (Fault::Error, Stage::Decoding, Cause::Job(why))
        | (Fault::Error, Stage::Encoding, Cause::Result(why)) => {
            assert_mentions(why, &["trap's error"])
        }
        (Fault::Panic, _, Cause::Panicked { .. }) => {
            assert_mentions(text, &["trap's panic", file!()])
        }
        (Fault::Exit, _, Cause::Died { last: JoinError::Exited { code: 0, .. }, tries: 3, .. }) => {
        }
        (
            Fault::Kill,
            _,
            Cause::Died { last: JoinError::Killed { signal: 9, .. }, tries: 3, .. },
        ) => {
            assert_mentions(text, &["SIGKILL"]);
        }
        (Fault::Hang, _, Cause::TimedOut(after)) => assert_eq!(*after, limit),
        other => panic!("{other:?}"),
    }
    false
}

#[test]
fn each_fault_at_each_stage_fails_its_own_job_and_no_other() {
    std::thread::scope(|scope| {
        for stage in [Stage::Decoding, Stage::Running, Stage::Encoding] {
            for fault in [Fault::Error, Fault::Panic, Fault::Exit, Fault::Kill, Fault::Hang] {
                scope.spawn(move || {
                    // A function's own error is a result like any other.
                    let is_a_result = (fault, stage) == (Fault::Error, Stage::Running);
                    assert_eq!(fail_job_seven(fault, stage), is_a_result, "{fault:?} {stage:?}");
                });
            }
        }
    });
}

#[test]
fn a_job_runs_once_more_for_each_retry_and_no_more() {
    for (retries, succeeds) in [(0, false), (1, false), (2, true), (5, true)] {
        let starts = PicklingQueue::<()>::new().unwrap();
        let pool = two().retries(retries).build(|starts: PicklingQueue<()>| {
            starts.put(()).unwrap();
            if starts.len() < 3 {
                kill_self()
            }
        });
        assert_eq!(pool.unwrap().submit(starts.clone()).wait().is_ok(), succeeds);
        assert_eq!(starts.len(), retries.min(2) as usize + 1);
    }
}

#[test]
fn all_the_work_is_finished_under_a_storm_of_kills() {
    alone(|| {
        let (probe, calm) = (PicklingQueue::<()>::new().unwrap(), AtomicBool::new(false));
        let before = (probe.stats().bytes_in_use, open_descriptors());
        let pool = two().workers(3).retries(u32::MAX).build(|(number, data): (u64, Tensor)| {
            (number, filled(data.as_slice::<u8>().unwrap()[0], data.len()))
        });
        let pool = pool.unwrap();
        let job = |number: u64| {
            (number, filled(number as u8, if number.is_multiple_of(512) { 20_000 } else { 1 }))
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..300 {
                    std::thread::sleep(Duration::from_micros(rand::random_range(0..8000)));
                    let pids = pool.pids();
                    pids.get(rand::random_range(0..3))
                        .into_iter()
                        .for_each(|&pid| kill_worker(pid));
                }
                calm.store(true, Relaxed);
            });
            let jobs = (0..).take_while(|_| !calm.load(Relaxed)).map(job);
            let count = pool
                .map(jobs)
                .zip(0..)
                .inspect(|(got, n)| assert_eq!(got.as_ref().unwrap(), &job(*n)));
            assert!(count.count() > 300);
        });
        drop(pool);
        assert_eq!((probe.stats().bytes_in_use, open_descriptors()), before);
    });
}

#[test]
fn a_kill_repeats_no_job_but_the_one_that_was_running() {
    let starts = PicklingQueue::<u32>::new().unwrap();
    let note = |starts: &mut PicklingQueue<u32>, job: u32| starts.put(job).unwrap();
    let pool = two().retries(u32::MAX).build_with(starts.clone(), Ok, note).unwrap();
    let mut kills = 0;
    for (outcome, number) in pool.map(0..40_000).zip(0..) {
        outcome.unwrap();
        if number % 1000 == 0 {
            pool.pids().first().into_iter().for_each(|&pid| kill_worker(pid));
            kills += 1;
        }
    }
    assert!((40_000..=40_000 + kills).contains(&starts.len()), "{}", starts.len());
}

#[test]
fn a_job_or_a_result_that_the_parent_cannot_handle_is_that_jobs_error() {
    #[derive(Debug, Serialize)]
    struct Touchy(u8);

    impl<'de> Deserialize<'de> for Touchy {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            match u8::deserialize(deserializer)? {
                1 => Err(de::Error::custom("not one")),
                2 => std::panic::resume_unwind(Box::new("not two")),
                other => Ok(Self(other)),
            }
        }
    }

    let pool = two().backlog(8).build(Touchy).unwrap();
    let outcomes =
        pool.map(0..8).map(|outcome| outcome.map(|got| got.0).map_err(|e| e.to_string()));
    let (good, bad): (Vec<_>, Vec<_>) = outcomes.partition(Result::is_ok);
    assert_eq!(good, [0, 3, 4, 5, 6, 7].map(Ok));
    assert_mentions(format!("{bad:?}"), &["job 1", "not one", "job 2", "not two"]);

    let pool = two().build(|_: Output| ()).unwrap();
    let error =
        pool.submit(Output(Ok(5), Some((Fault::Error, Stage::Encoding)))).wait().unwrap_err();
    assert!(matches!(error.cause(), Cause::Job(_)) && error.pid().is_none());
    assert_eq!(error.into_job().0, Ok(5));
}

#[test]
fn by_default_a_job_whose_worker_dies_is_not_run_again() {
    let starts = PicklingQueue::<()>::new().unwrap();
    let pool = two().build(|starts: PicklingQueue<()>| -> () {
        starts.put(()).unwrap();
        kill_self()
    });
    let error = pool.unwrap().submit(starts.clone()).wait().unwrap_err();
    assert!(matches!(error.cause(), Cause::Died { tries: 1, .. }), "{error}");
    assert_eq!(starts.len(), 1);
}

#[test]
fn a_set_up_that_keeps_failing_fails_the_jobs_with_its_cause() {
    type Setup = fn(()) -> pickling_queue::data::Result<()>;
    let setups: [(Setup, _); 4] = [
        (|()| Err("no licence".into()), "no licence"),
        (|()| panic!("no model"), "no model"),
        (|()| std::process::exit(3), "status 3"),
        (|()| kill_self(), "SIGKILL"),
    ];
    for (setup, words) in setups {
        let pool = two().build_with((), setup, |(), job: u8| job).unwrap();
        for error in pool.map(0..10).map(Result::unwrap_err) {
            assert!(matches!(error.cause(), Cause::Setup(why) if why.contains(words)), "{error}");
        }
    }
}

#[test]
fn a_job_waits_out_set_ups_that_fail_twice() {
    let refusals = PicklingQueue::<()>::new().unwrap();
    refusals.put_many([(); 2]).unwrap();
    let setup = |refusals: PicklingQueue<()>| match refusals.try_get() {
        Ok(()) => Err("no licence".into()),
        Err(_) => Ok(()),
    };
    let pool = two().workers(1).build_with(refusals.clone(), setup, |(), job: u8| job).unwrap();
    assert_eq!(pool.submit(1).wait().unwrap(), 1);
    assert!(refusals.is_empty());
}

#[test]
fn jobs_fail_only_after_three_seconds_of_outage_and_the_pool_then_comes_back() {
    let folder = tempfile::tempdir().unwrap();
    let (licence, began) = (folder.path().join("licence"), Instant::now());
    let setup = |licence: PathBuf| Ok(std::fs::read(licence).map(drop)?);
    let pool = two().workers(1).build_with(licence.clone(), setup, |(), job: u8| job).unwrap();

    assert!(matches!(pool.submit(1).wait().unwrap_err().cause(), Cause::Setup(_)));
    assert!(began.elapsed() >= Duration::from_secs(3));
    std::fs::write(&licence, "").unwrap();
    eventually("jobs succeed again", || pool.submit(2).wait().is_ok());
}

#[test]
fn a_timeout_counts_neither_setting_up_nor_waiting() {
    const LIMIT: Duration = Duration::from_secs(2);
    let slow_setup = |()| {
        std::thread::sleep(LIMIT * 3 / 2);
        Ok(())
    };
    let pool = two().workers(1).timeout(LIMIT).backlog(30);
    let pool = pool.build_with((), slow_setup, |(), ()| std::thread::sleep(LIMIT / 20)).unwrap();
    assert_eq!(pool.map([(); 30]).filter(Result::is_ok).count(), 30);
}

#[test]
fn with_a_timeout_a_worker_that_is_stopped_at_any_moment_holds_up_no_other_job() {
    let pool = two().timeout(Duration::from_secs(1)).build(|job: u32| job).unwrap();
    for stop_at in [1, 500, 3000, 7000] {
        let mut lost = 0;
        for (job, result) in (0..).zip(pool.map(0..20_000)) {
            if job == stop_at {
                // It may be the last round's, which is found only now.
                let _ = kill(Pid::from_raw(pool.pids()[0] as i32), Signal::SIGSTOP);
            }
            match result {
                Ok(number) => assert_eq!(number, job),
                Err(error) if matches!(error.cause(), Cause::TimedOut(_)) => lost += 1,
                Err(error) => panic!("{error}"),
            }
        }
        assert!(lost <= 2, "{lost} jobs were lost");
    }
}

#[test]
fn a_timeout_is_enforced_after_an_idle_spell_with_nobody_waiting() {
    let pool = two().timeout(Duration::from_millis(50)).build(|(): ()| -> () { hang() }).unwrap();
    pool.pids().into_iter().for_each(wait_until_asleep);
    let job = pool.submit(());
    eventually("it is given up", || job.is_finished());
    assert_mentions(job.wait().unwrap_err(), &["did not finish within 50ms"]);
}
