//! One job, to and from a pickle. Each codec reads what it wrote.

use std::hint::black_box;
use std::time::Instant;

use pickling_queue::pickle;

use crate::job::Job;

fn nanoseconds<T: PartialEq>(count: u32, work: impl Fn() -> T) -> f64 {
    let expected = work();
    let start = Instant::now();
    for _ in 0..count {
        black_box(work());
    }
    let each = start.elapsed().as_secs_f64() * 1e9 / f64::from(count);
    assert!(work() == expected);
    each
}

fn decoding(count: u32, bytes: &[u8], decode: impl Fn(&[u8]) -> Job) -> f64 {
    assert_eq!(decode(bytes), Job::new(123_456));
    nanoseconds(count, || decode(black_box(bytes)))
}

fn peer_pickle(job: &Job) -> Vec<u8> {
    serde_pickle::to_vec(job, Default::default()).unwrap()
}

pub fn decode() -> f64 {
    let bytes = pickle::to_vec(&Job::new(123_456)).unwrap();
    decoding(1_000_000, &bytes, |bytes| pickle::from_slice(bytes).unwrap())
}

pub fn peer_decode() -> f64 {
    let bytes = peer_pickle(&Job::new(123_456));
    decoding(200_000, &bytes, |bytes| serde_pickle::from_slice(bytes, Default::default()).unwrap())
}

pub fn encode() -> f64 {
    let job = Job::new(123_456);
    nanoseconds(2_000_000, || pickle::to_vec(black_box(&job)).unwrap())
}

pub fn peer_encode() -> f64 {
    let job = Job::new(123_456);
    nanoseconds(2_000_000, || peer_pickle(black_box(&job)))
}
