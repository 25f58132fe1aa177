//! One run: some processes write, others read and check every message.

use std::time::Instant;

use pickling_queue::__binding::RawQueue;
use pickling_queue::{PicklingQueue, Tensor, Transport, spawn};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Load {
    Jobs,
    /// Of this many bytes, copied in by the writer and summed by the reader.
    Tensors(usize),
}

impl Load {
    pub fn usual_capacity(self) -> usize {
        if matches!(self, Self::Jobs) { 1024 } else { 32 }
    }

    fn messages(self) -> u64 {
        match self {
            Self::Jobs => 1_120_000,
            Self::Tensors(bytes) => ((6 << 30) / bytes as u64).min(224_000),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub load: Load,
    pub writers: u64,
    pub readers: u64,
    pub capacity: usize,
}

pub struct Outcome {
    /// Messages a second.
    pub rate: f64,
    /// What `Status::lock_counts` counts, for 1,000 messages.
    pub locks: [f64; 4],
}

trait Message: Serialize + DeserializeOwned + 'static {
    fn maker(load: Load) -> impl FnMut(u64) -> Self;
    /// Checks all of it, and gives its number.
    fn number(&self) -> u64;
}

/// An id, a batch's indices and a scale.
type Job = (u64, [u32; 8], f32);

const INDICES: [u32; 8] = [3, 141, 5_926, 53, 58_979, 323_846, 2, 6_433];

impl Message for Job {
    fn maker(_: Load) -> impl FnMut(u64) -> Self {
        |number| (number, INDICES, 0.5)
    }

    fn number(&self) -> u64 {
        assert!(self.1 == INDICES && self.2 == 0.5);
        self.0
    }
}

/// The words 0, 1, 2 and so on. A writer puts each tensor's number in the first.
pub fn source(bytes: usize) -> Vec<u64> {
    (0..bytes as u64 / 8).collect()
}

/// Sums all the words, and gives the number.
pub fn check(words: &[u64]) -> u64 {
    let (len, sum) = (words.len() as u64, words.iter().fold(0u64, |sum, &it| sum.wrapping_add(it)));
    assert_eq!(sum, len * (len - 1) / 2 + words[0]);
    words[0]
}

impl Message for Tensor {
    fn maker(load: Load) -> impl FnMut(u64) -> Self {
        let mut words = source(if let Load::Tensors(bytes) = load { bytes } else { 8 });
        move |number| {
            words[0] = number;
            Self::from_slice(&words, &[words.len()]).unwrap()
        }
    }

    fn number(&self) -> u64 {
        check(self.as_slice().unwrap())
    }
}

pub fn run(shape: Shape) -> Outcome {
    if matches!(shape.load, Load::Jobs) {
        run_with::<Job>(shape)
    } else {
        run_with::<Tensor>(shape)
    }
}

fn run_with<M: Message>(Shape { load, writers, readers, capacity }: Shape) -> Outcome {
    let name = format!("crowds-{}", std::process::id());
    let builder = PicklingQueue::<M>::builder().transport(Transport::Ring).capacity(capacity);
    let queue = builder.create(&name).unwrap();
    let counter = RawQueue::open(&name, &mut || true).unwrap();
    let (ready, go) = (PicklingQueue::<()>::new().unwrap(), PicklingQueue::<()>::new().unwrap());
    let each = load.messages() / writers;

    let writers = Vec::from_iter((0..writers).map(|_| {
        let args = (queue.clone(), ready.clone(), go.clone(), load, each);
        let write =
            |(queue, ready, go, load, each): (PicklingQueue<M>, Signal, Signal, Load, u64)| {
                let mut make = M::maker(load);
                ready.put(()).unwrap();
                go.get().unwrap();
                (0..each).for_each(|number| queue.put(make(number)).unwrap());
                ready.put(()).unwrap();
            };
        spawn(args, write).unwrap()
    }));
    let readers = Vec::from_iter((0..readers).map(|_| {
        let read = |(queue, ready): (PicklingQueue<M>, Signal)| {
            ready.put(()).unwrap();
            let sum: u64 = std::iter::from_fn(|| queue.get().ok().map(|it| it.number())).sum();
            ready.put(()).unwrap();
            sum
        };
        spawn((queue.clone(), ready.clone()), read).unwrap()
    }));
    let hear_from = |count: usize| (0..count).for_each(|_| ready.get().unwrap());

    hear_from(writers.len() + readers.len());
    let (before, start) = (counter.status().lock_counts(), Instant::now());
    go.put_many(writers.iter().map(drop)).unwrap();
    hear_from(writers.len());
    queue.shutdown().unwrap();
    hear_from(readers.len());
    let (seconds, after) = (start.elapsed().as_secs_f64(), counter.status().lock_counts());

    let total = each * writers.len() as u64;
    let sum: u64 = readers.into_iter().map(|reader| reader.join().unwrap()).sum();
    assert_eq!(sum, total * (each - 1) / 2);
    writers.into_iter().for_each(|writer| writer.join().unwrap());
    let locks = [0, 1, 2, 3].map(|lock| (after[lock] - before[lock]) as f64 * 1e3 / total as f64);
    Outcome { rate: total as f64 / seconds, locks }
}

type Signal = PicklingQueue<()>;
