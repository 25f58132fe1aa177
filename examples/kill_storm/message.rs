//! A message that shows whether it has been torn.

use pickling_queue::{Receiver, Tensor};
use rand::Rng;
use rand::rngs::StdRng;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Message {
    pub producer: usize,
    pub number: usize,
    pub checksum: u64,
    pub body: Body,
}

/// One of each way that a message can travel.
#[derive(Serialize, Deserialize)]
pub enum Body {
    Inline(String),
    Spilled(String),
    Tensors(Vec<Tensor>),
    Attached(String, Receiver<()>),
}

impl Body {
    /// It may hold `queue`, if there is one.
    pub fn random(random: &mut StdRng, queue: Option<&Receiver<()>>) -> Self {
        let letter = random.random_range('a'..='z').to_string();
        let tensor = |random: &mut StdRng| {
            let len = random.random_range(1..200_000);
            Tensor::from_slice(&vec![random.random::<u8>(); len], &[len]).unwrap()
        };
        match random.random_range(0..100) {
            0..60 => Self::Inline(letter.repeat(random.random_range(0..150))),
            60..80 => Self::Inline(letter.repeat(random.random_range(150..16_000))),
            80..85 => Self::Spilled(letter.repeat(random.random_range(17_000..200_000))),
            85..97 => {
                Self::Tensors((0..random.random_range(1..4)).map(|_| tensor(random)).collect())
            }
            _ => {
                queue.map_or(Self::Inline(letter.clone()), |it| Self::Attached(letter, it.clone()))
            }
        }
    }

    pub fn checksum(&self) -> u64 {
        let add = |sum: u64, bytes: &[u8]| {
            let total: u64 = bytes.iter().map(|&byte| u64::from(byte)).sum();
            sum.wrapping_mul(31).wrapping_add(total << 20 | bytes.len() as u64)
        };
        match self {
            Self::Inline(text) | Self::Spilled(text) => add(0, text.as_bytes()),
            Self::Attached(text, queue) => add(queue.len() as u64, text.as_bytes()),
            Self::Tensors(tensors) => tensors.iter().map(|t| t.as_bytes().unwrap()).fold(0, add),
        }
    }
}
