//! The small job that the benchmarks send, iceoryx2's among them.

use std::hint::black_box;

use serde::{Deserialize, Serialize};

pub const PATH: &str = "images/train/n0144/000123.jpg";
pub const INDICES: [u32; 8] = [3, 141, 5_926, 53, 58_979, 323_846, 2, 6_433];

#[derive(Serialize, Deserialize, PartialEq, Debug)]
pub struct Job {
    pub id: u64,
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
