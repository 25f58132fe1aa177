//! What a waiting reader costs, and how soon a kill is got over.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::time::{ClockId, clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use pickling_queue::{PutError, Reduced, Transport, spawn};

use crate::messages::channel;

const MESSAGES: u64 = 150;

fn cpu_micros(clock: ClockId) -> f64 {
    Duration::from(clock_gettime(clock).unwrap()).as_secs_f64() * 1e6
}

fn cpu_for_each(mut receive: impl FnMut() -> u64) -> f64 {
    assert_eq!(receive(), 0);
    let start = cpu_micros(ClockId::CLOCK_THREAD_CPUTIME_ID);
    (1..=MESSAGES).for_each(|number| assert_eq!(receive(), number));
    (cpu_micros(ClockId::CLOCK_THREAD_CPUTIME_ID) - start) / MESSAGES as f64
}

fn every_five_milliseconds(mut send: impl FnMut(u64)) {
    for number in 0..=MESSAGES {
        sleep(Duration::from_millis(5));
        send(number);
    }
}

pub fn trickle() -> f64 {
    let (sender, receiver) = channel::<u64>(Transport::Ring, 1024);
    let worker = spawn(receiver, |receiver| cpu_for_each(|| receiver.recv().unwrap()));
    every_five_milliseconds(|number| sender.send(number).unwrap());
    worker.unwrap().join().unwrap()
}

/// A reader that must also notice a timeout or a hang-up has to `poll` before it reads.
pub fn bare_trickle(polling: bool) -> f64 {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let worker = spawn((Reduced(OwnedFd::from(reader)), polling), |(fd, polling)| {
        let (mut pipe, mut bytes) = (File::from(fd.0), [0; 8]);
        cpu_for_each(|| {
            if polling {
                poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
                    .unwrap();
            }
            pipe.read_exact(&mut bytes).unwrap();
            u64::from_le_bytes(bytes)
        })
    });
    every_five_milliseconds(|number| writer.write_all(&number.to_le_bytes()).unwrap());
    worker.unwrap().join().unwrap()
}

pub fn idle() -> f64 {
    let (sender, receiver) = channel::<u64>(Transport::Ring, 1024);
    let worker =
        spawn(receiver, |receiver| receiver.iter().map(Result::unwrap).sum::<u64>()).unwrap();
    sender.send(7).unwrap();
    sleep(Duration::from_millis(100));
    let clock = clock_getcpuclockid(Pid::from_raw(worker.pid() as i32)).unwrap();
    let start = cpu_micros(clock);
    sleep(Duration::from_secs(1));
    let used = cpu_micros(clock) - start;
    drop(sender);
    assert_eq!(worker.join().unwrap(), 7);
    used
}

pub fn recovery() -> f64 {
    (0..10).map(|_| one_recovery()).fold(0.0, f64::max)
}

/// Milliseconds from the kill of a writer that holds the lock until a waiting writer is through.
fn one_recovery() -> f64 {
    let queue =
        pickling_queue::PicklingQueue::<u64>::builder().transport(Transport::Ring).build().unwrap();
    let victim =
        spawn(queue.clone(), |queue| while queue.put(1).is_ok() && queue.get().is_ok() {}).unwrap();
    let pid = Pid::from_raw(victim.pid() as i32);
    // Stops it again and again, until it is caught with the lock.
    loop {
        sleep(Duration::from_millis(1));
        kill(pid, Signal::SIGSTOP).unwrap();
        waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
        if matches!(queue.put_timeout(1, Duration::from_millis(1)), Err(PutError::Busy)) {
            break;
        }
        kill(pid, Signal::SIGCONT).unwrap();
    }
    let delay = thread::scope(|scope| {
        let survivor = scope.spawn(|| queue.put(2).map(|()| Instant::now()).unwrap());
        sleep(Duration::from_millis(5));
        let killed = Instant::now();
        victim.kill().unwrap();
        survivor.join().unwrap() - killed
    });
    assert!(victim.join().is_err() && queue.stats().recoveries > 0);
    delay.as_secs_f64() * 1e3
}
