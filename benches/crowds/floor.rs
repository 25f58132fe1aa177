//! What the processor's cache alone makes of a longer backlog.

use std::hint::black_box;
use std::time::Instant;

use crate::stream::{check, source};

/// Buffers a second that two threads get through, with `backlog` between them. Each fills all of
/// its own, and then sums them.
pub fn rate(bytes: usize, backlog: usize) -> f64 {
    const EACH: usize = 1700;
    let work = || {
        let words = source(bytes);
        let mut buffers = vec![source(bytes); backlog / 2];
        let start = Instant::now();
        for _ in 0..EACH / buffers.len() {
            buffers.iter_mut().for_each(|buffer| buffer.copy_from_slice(black_box(&words)));
            buffers.iter().for_each(|buffer| assert_eq!(check(black_box(buffer)), 0));
        }
        EACH as f64 / start.elapsed().as_secs_f64()
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(work);
        work() + other.join().unwrap()
    })
}
