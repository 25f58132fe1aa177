//! Tiny jobs through two workers, one job to a message, with every result checked in order.

use std::collections::VecDeque;

use pickling_queue::Pool;

use crate::messages::seconds_each;

pub fn tiny_jobs() -> f64 {
    let pool = Pool::builder().workers(2).build(|job: u64| job * 2).unwrap();
    let mut results = pool.map(0..);
    1e-3 / seconds_each(500_000, |job| assert_eq!(results.next().unwrap().unwrap(), job * 2))
}

pub fn procspawn_jobs() -> f64 {
    // As many as our own pool has ahead.
    const AHEAD: u64 = 512;
    let pool = procspawn::Pool::new(2).unwrap();
    let submit = |job: u64| pool.spawn(job, |job| job * 2);
    let mut handles: VecDeque<_> = (0..AHEAD).map(submit).collect();
    let each = seconds_each(5000, |job| {
        assert_eq!(handles.pop_front().unwrap().join().unwrap(), job * 2);
        handles.push_back(submit(job + AHEAD));
    });
    handles.into_iter().for_each(|handle| drop(handle.join()));
    pool.shutdown();
    1e-3 / each
}
