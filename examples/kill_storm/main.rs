//! Kills and stops the users of a queue, a broadcast and a pipeline at random. It checks the promises.
//!
//! `cargo run --release --example kill_storm [KILLS] [SEED]`

mod broadcast;
mod message;
mod pipeline;
mod queue;

use std::error::Error;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use pickling_queue::{JoinError, JoinHandle, SharedTensor, Transport};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::queue::{CONSUMERS, PRODUCERS};

type Outcome<T> = Result<T, Box<dyn Error>>;

/// A channel that takes longer than this to move is stuck.
const PATIENCE: Duration = Duration::from_secs(20);

#[allow(unsafe_code)]
fn atomics<A>(tensor: &SharedTensor, first: *mut A) -> &[A] {
    // SAFETY: these tensors are only ever accessed as atomics of their elements' size.
    unsafe { std::slice::from_raw_parts(first, tensor.len()) }
}

fn signal(pid: u32, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// Any other end than our kill is a failed check in the worker.
fn kill(worker: JoinHandle<()>) -> Outcome<()> {
    worker.kill()?;
    match worker.join() {
        Err(JoinError::Killed { signal: 9, .. }) => Ok(()),
        other => Err(format!("a worker ended by itself: {other:?}").into()),
    }
}

fn main() -> Outcome<()> {
    pickling_queue::init();
    let argument = |index| std::env::args().nth(index).map(|text| text.parse::<u64>()).transpose();
    let (kills, seed) = (argument(1)?.unwrap_or(10_000), argument(2)?.unwrap_or_else(rand::random));
    println!("seed {seed}");
    let mut random = StdRng::seed_from_u64(seed);
    for transport in [Transport::Pipe, Transport::Ring] {
        queue::storm(transport, kills as usize, PRODUCERS + CONSUMERS, &mut random)?;
        // With no consumer killed, there is no excuse for the loss of a single message.
        queue::storm(transport, kills as usize / 4, PRODUCERS, &mut random)?;
    }
    for overwrite in [false, true] {
        broadcast::storm(overwrite, kills as usize / 2, &mut random)?;
    }
    pipeline::storm(kills as usize / 2, &mut random)?;
    println!("none stuck, torn, repeated or lost beyond the promise");
    Ok(())
}
