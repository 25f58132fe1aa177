//! `spawn`, and each way that a worker can end.

use std::io::{Read, Write};
use std::process::Stdio;
use std::time::Duration;

use pickling_queue::worker::SpawnError;
use pickling_queue::{GetError, JoinError, PicklingQueue, Reduced, SpawnBuilder, spawn};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::common::*;

fn quiet() -> SpawnBuilder {
    SpawnBuilder::new().stderr(Stdio::null())
}

#[test]
pub fn a_worker_is_another_process_and_can_have_workers_of_its_own() {
    let worker =
        spawn(20, |n: u32| (std::process::id(), spawn(n + 1, |n| n * 2).unwrap().join().unwrap()))
            .unwrap();
    let pid = worker.pid();
    assert!(pid != std::process::id() && worker.join().unwrap() == (pid, 42));
    assert_eq!(spawn(Some(None::<u8>), Some).unwrap().join().unwrap(), Some(Some(None)));
}

#[test]
fn a_panic_comes_back_with_its_message_and_location() {
    let (worker, line) = (quiet().spawn(7, |n: u8| assert!(n < 7, "job {n} failed")), line!());
    let Err(JoinError::Panicked { message, location, .. }) = worker.unwrap().join() else {
        panic!()
    };
    assert_eq!(message, "job 7 failed");
    assert!(location.starts_with(&format!("{}:{line}:", file!())), "{location}");
}

#[test]
pub fn a_kill_or_an_exit_comes_back_with_its_signal_or_status() {
    let mut worker = spawn((), |()| std::thread::sleep(PATIENCE)).unwrap();
    assert!(
        matches!(worker.join_timeout(Duration::from_millis(5)), Err(JoinError::Timeout))
            && !worker.is_finished()
    );
    worker.kill().unwrap();
    assert_mentions(worker.join_timeout(PATIENCE).unwrap_err(), &["signal 9 (SIGKILL)"]);
    worker.kill().unwrap();
    assert!(matches!(worker.join(), Err(JoinError::Joined)));
    for status in [0, 3] {
        let worker = spawn(status, |status| -> u8 { std::process::exit(status) }).unwrap();
        assert!(matches!(worker.join(), Err(JoinError::Exited { code, .. }) if code == status));
    }
}

#[test]
fn a_child_that_dies_before_it_starts_is_an_error_and_lets_go_of_its_arguments() {
    alone(|| {
        // The loader finds this in place of the C library, and gives up.
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("libc.so.6"), "not a library").unwrap();
        let (sender, receiver) = PicklingQueue::<u8>::new().unwrap().split();
        let before = receiver.stats().bytes_in_use;
        let worker = quiet()
            .env("LD_LIBRARY_PATH", folder.path())
            .spawn((sender, filled(1, 10 * MIB)), drop)
            .unwrap();
        assert!(matches!(receiver.recv(), Err(GetError::SenderDied)));
        assert!(matches!(worker.join(), Err(JoinError::Exited { code: 127, .. })));
        assert_eq!(receiver.stats().bytes_in_use, before);
        assert!(matches!(quiet().current_dir("/nowhere").spawn((), drop), Err(SpawnError::Io(_))));
    });
}

#[test]
fn arguments_and_results_that_cannot_travel_are_errors() {
    #[derive(Serialize, Deserialize, Debug)]
    struct OneWay(#[serde(skip_serializing)] u8, u8);

    assert!(matches!(spawn(Reduced(0u8), drop), Err(SpawnError::Arguments(_))));
    assert_mentions(
        spawn((), |()| Reduced(0u8)).unwrap().join().unwrap_err(),
        &["send its result", "no reducer for `u8`"],
    );
    assert_mentions(
        spawn(OneWay(0, 0), |way| way.0).unwrap().join().unwrap_err(),
        &["read its arguments", "OneWay"],
    );
    assert_mentions(
        spawn((), |()| OneWay(0, 0)).unwrap().join().unwrap_err(),
        &["read the worker's result", "OneWay"],
    );
}

#[test]
fn the_builder_sets_the_environment_the_streams_and_the_reducers() {
    let builder = SpawnBuilder::new()
        .env_clear()
        .env("WORD", "cat")
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let worker =
        builder.reducers::<Patterns>().spawn(Reduced(Regex::new("c.t").unwrap()), |pattern| {
            let line = std::io::read_to_string(std::io::stdin()).unwrap();
            print!(
                "{line} {} {:?}",
                std::env::var("WORD").unwrap(),
                std::env::current_dir().unwrap()
            );
            assert!(std::env::var_os("PATH").is_none());
            pattern
        });
    let (mut worker, mut printed) = (worker.unwrap(), String::new());
    worker.stdin.as_mut().unwrap().write_all(b"a").unwrap();
    let mut stdout = worker.stdout.take().unwrap();
    assert!(worker.join().unwrap().is_match("cut"));
    stdout.read_to_string(&mut printed).unwrap();
    assert_eq!(printed, "a cat \"/\"");
}

#[test]
pub fn workers_end_with_their_parent_whether_idle_or_busy() {
    let pids = PicklingQueue::<u32>::new().unwrap();
    let parent = spawn(pids.clone(), |pids| {
        for busy in [false, true] {
            let work = |(pids, busy): (PicklingQueue<u32>, bool)| {
                pids.put(std::process::id()).unwrap();
                loop {
                    if !busy {
                        std::thread::sleep(PATIENCE);
                    }
                }
            };
            spawn::<_, ()>((pids.clone(), busy), work).unwrap();
        }
        std::thread::sleep(PATIENCE);
    });
    let children = [pids.get().unwrap(), pids.get().unwrap()];
    assert!(!children.into_iter().any(has_ended));
    parent.unwrap().kill().unwrap();
    eventually("both are gone", || children.into_iter().all(has_ended));
}

#[test]
pub fn a_worker_outlives_the_thread_that_spawned_it_and_its_handle() {
    let (jobs, answers) =
        (PicklingQueue::<u8>::new().unwrap(), PicklingQueue::<u8>::new().unwrap());
    let queues = (jobs.clone(), answers.clone());
    let start =
        || spawn(queues, |(jobs, answers)| answers.put(jobs.get().unwrap() + 1).unwrap()).unwrap();
    let pid = std::thread::spawn(|| start().pid()).join().unwrap();
    wait_until_asleep(pid);
    jobs.put(1).unwrap();
    assert_eq!(answers.get_timeout(PATIENCE).unwrap(), 2);
    eventually("it is reaped", || !std::fs::exists(format!("/proc/{pid}")).unwrap());
}

#[test]
fn a_program_that_a_worker_runs_is_not_taken_for_a_worker() {
    let list =
        |()| std::process::Command::new("/proc/self/exe").arg("--list").output().unwrap().stdout;
    let listed = spawn((), list).unwrap().join().unwrap();
    assert_mentions(String::from_utf8(listed).unwrap(), &["is_not_taken_for_a_worker: test"]);
}
