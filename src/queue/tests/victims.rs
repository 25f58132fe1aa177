//! Watching and signalling the processes of a crash test.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;

use crate::{JoinError, JoinHandle};

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub(crate) fn expect_kill(mut victim: JoinHandle<()>) {
    let end = victim.join_timeout(PATIENCE);
    assert!(
        matches!(end, Err(JoinError::Killed { signal: 9 })),
        "the point was not reached: {end:?}"
    );
}

#[track_caller]
pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "the survivors are stuck");
        thread::sleep(Duration::from_micros(200));
    }
}

pub(crate) fn is_asleep<O>(worker: &JoinHandle<O>) -> bool {
    let calls = [libc::SYS_ppoll, libc::SYS_epoll_pwait].map(|call| format!("{call} "));
    std::fs::read_to_string(format!("/proc/{}/syscall", worker.pid()))
        .is_ok_and(|now| calls.iter().any(|call| now.starts_with(call)))
}

pub(crate) fn asleep<O>(worker: JoinHandle<O>) -> JoinHandle<O> {
    eventually(|| is_asleep(&worker));
    worker
}

pub(crate) fn signal<O>(worker: &JoinHandle<O>, signal: Signal) {
    kill(Pid::from_raw(worker.pid() as i32), signal).unwrap();
}

pub(crate) fn await_stop<O>(worker: &JoinHandle<O>) {
    waitpid(Pid::from_raw(worker.pid() as i32), Some(WaitPidFlag::WUNTRACED)).unwrap();
}

/// Unlike a join, it leaves the arena alone, and the process to be reaped.
pub(crate) fn await_death<O>(worker: &JoinHandle<O>) {
    let pid = Pid::from_raw(worker.pid() as i32);
    waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
}
