//! The table, under every interleaving and weak ordering that loom can find. A byte of its space is a
//! cell, so a read that is not ordered after the write fails the model.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use crate::data::cache::table::{Space, Table};
use crate::shm::MemoryError;

/// A record of one part with one byte.
const RECORD: u64 = 17;

struct Model {
    entries: [AtomicU64; 2],
    used: AtomicU64,
    /// Each cell is only there to be watched, since the value beside it needs no `unsafe`.
    bytes: Vec<(UnsafeCell<()>, std::cell::Cell<u8>)>,
}

impl Space for Model {
    fn provide(&self, _: Range<u64>) -> bool {
        true
    }

    fn write(&self, at: u64, bytes: &[u8]) {
        for ((watched, value), &byte) in self.bytes[at as usize..].iter().zip(bytes) {
            watched.with_mut(|_| value.set(byte));
        }
    }

    fn read(&self, at: u64, out: &mut [u8]) -> Result<(), MemoryError> {
        for ((watched, value), byte) in self.bytes[at as usize..].iter().zip(out) {
            *byte = watched.with(|_| value.get());
        }
        Ok(())
    }
}

impl Model {
    fn with_room_for(records: u64) -> Rc<Self> {
        let bytes = (0..records * RECORD).map(|_| Default::default()).collect();
        Rc::new(Self { entries: Default::default(), used: AtomicU64::new(0), bytes })
    }

    fn table(&self) -> Table<'_, AtomicU64, Self> {
        let budget = self.bytes.len() as u64;
        Table { entries: &self.entries, used: &self.used, budget, space: self }
    }

    fn get(&self, index: usize) -> Option<u8> {
        let (parts, mut byte) = (self.table().find(index).unwrap()?, [0]);
        self.read(parts[0].start, &mut byte).unwrap();
        Some(byte[0])
    }
}

/// Two writers insert these samples, while a reader looks for both. Returns how many were kept.
fn race(model: &Rc<Model>, indices: [usize; 2]) -> usize {
    let writers = indices.map(|index| {
        let model = model.clone();
        thread::spawn(move || model.table().insert(index, &[&[100 + index as u8]]))
    });
    for index in 0..2 {
        assert!(model.get(index).is_none_or(|byte| byte == 100 + index as u8));
    }
    let kept = writers.into_iter().map(|writer| usize::from(writer.join().unwrap())).sum();
    assert_eq!((0..2).filter_map(|index| model.get(index)).count(), kept);
    assert_eq!(model.used.load(Relaxed), kept as u64 * RECORD);
    kept
}

#[test]
fn a_reader_gets_a_whole_sample_or_none() {
    loom::model(|| assert_eq!(race(&Model::with_room_for(2), [0, 1]), 2));
}

#[test]
fn a_sample_that_two_writers_have_is_kept_once() {
    loom::model(|| assert_eq!(race(&Model::with_room_for(2), [1, 1]), 1));
}

#[test]
fn two_writers_do_not_pass_the_budget_together() {
    loom::model(|| assert_eq!(race(&Model::with_room_for(1), [0, 1]), 1));
}
