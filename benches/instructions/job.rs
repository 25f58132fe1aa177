//! The work whose instructions are counted. iceoryx2's program includes this file too.

use std::hint::black_box;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub const PATH: &str = "images/train/n0144/000123.jpg";
pub const INDICES: [u32; 8] = [3, 141, 5_926, 53, 58_979, 323_846, 2, 6_433];

/// How many jobs are sent before they are all received.
const BURST: u64 = 500;

#[derive(Serialize, Deserialize)]
pub struct Job {
    id: u64,
    path: String,
    indices: Vec<u32>,
    scale: f32,
}

impl Job {
    /// The compiler is kept from seeing what is in it.
    pub fn new(id: u64) -> Self {
        black_box(Self { id, path: PATH.into(), indices: INDICES.into(), scale: 0.5 })
    }

    /// Returns the id.
    pub fn check(&self) -> u64 {
        assert!(self.path == PATH && self.indices == INDICES && self.scale == 0.5);
        self.id
    }
}

/// Passes `count` jobs by their ids, on one thread, and prints the nanoseconds for each.
pub fn pass(count: u64, mut send: impl FnMut(u64), mut receive: impl FnMut() -> u64) {
    let start = Instant::now();
    for first in (0..count).step_by(BURST as usize) {
        (first..first + BURST).for_each(&mut send);
        (first..first + BURST).for_each(|id| assert_eq!(receive(), id));
    }
    println!("{}", start.elapsed().as_secs_f64() * 1e9 / count as f64);
}
