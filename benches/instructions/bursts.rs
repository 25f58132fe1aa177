//! The loop whose instructions are counted. iceoryx2's program includes this file too.

use std::time::Instant;

/// How many jobs are sent before they are all received.
const BURST: u64 = 500;

/// Passes `count` jobs by their ids, on one thread, and prints the nanoseconds for each.
pub fn pass(count: u64, mut send: impl FnMut(u64), mut receive: impl FnMut() -> u64) {
    let start = Instant::now();
    for first in (0..count).step_by(BURST as usize) {
        (first..first + BURST).for_each(&mut send);
        (first..first + BURST).for_each(|id| assert_eq!(receive(), id));
    }
    println!("{}", start.elapsed().as_secs_f64() * 1e9 / count as f64);
}
