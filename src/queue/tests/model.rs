//! The protocol and the cursors, under every interleaving and weak ordering that loom can find.
//!
//! Only the operating system is modelled. A lost wake-up shows as a deadlock, and a missing
//! `Release` or `Acquire` as a race on a slot or a wrong value.

use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex, MutexGuard};
use loom::thread::{self, JoinHandle};

use crate::queue::protocol::{Bell, Control, Host, Lock, Protocol, Stop};
use crate::shm::{Ledger, Mark, Word};
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

impl Word for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}

impl Lock for Mutex<()> {
    type Guard<'a> = MutexGuard<'a, ()>;

    fn lock(&self, _: Deadline, wanted: impl Fn() -> bool) -> Option<MutexGuard<'_, ()>> {
        self.try_lock().ok().or_else(|| wanted().then(|| self.lock().unwrap()))
    }
}

#[derive(Default)]
struct Descriptor {
    /// Whether it is readable, and whether it is hung up.
    state: Mutex<(bool, bool)>,
    changed: Condvar,
}

/// A log of one slot for each message that may wait, so that slots are reused as a ring's are.
#[derive(Default)]
struct Model {
    ledger: Ledger<AtomicU64>,
    control: Control<AtomicU64, Mutex<()>>,
    bells: [Descriptor; 2],
    slots: Vec<(UnsafeCell<()>, AtomicU64)>,
}

impl Host for Model {
    type Word = AtomicU64;
    type Lock = Mutex<()>;

    fn ledger(&self) -> &Ledger<AtomicU64> {
        &self.ledger
    }

    fn control(&self) -> &Control<AtomicU64, Mutex<()>> {
        &self.control
    }

    fn ring(&self, bell: Bell, _: bool) {
        self.change(bell, |state| state.0 = true);
    }

    fn drain(&self, bell: Bell) {
        self.change(bell, |state| state.0 = false);
    }

    /// Like `poll`, it looks again when woken, and sleeps on if the bell has been drained since.
    fn sleep(&self, bell: Bell, _: Deadline) -> Woken {
        let bell = &self.bells[bell as usize];
        let mut state = bell.state.lock().unwrap();
        while *state == (false, false) {
            state = bell.changed.wait(state).unwrap();
        }
        if state.1 { Woken::HungUp } else { Woken::Ready }
    }

    fn is_hung_up(&self, bell: Bell) -> bool {
        self.bells[bell as usize].state.lock().unwrap().1
    }

    fn spin(&self, _: Bell, _: Deadline, _: impl Fn() -> bool) -> bool {
        false
    }

    fn has_litter(&self) -> bool {
        false
    }
}

/// The mark after `mark`. All its fields follow from its number, so a torn one can be told.
fn next(mark: Mark) -> Mark {
    let number = mark.number + 1;
    Mark { number, position: 3 * number, weight: 5 * number, segment: 7 * number }
}

impl Model {
    fn change(&self, bell: Bell, change: impl FnOnce(&mut (bool, bool))) {
        change(&mut self.bells[bell as usize].state.lock().unwrap());
        self.bells[bell as usize].changed.notify_all();
    }

    fn slot(&self, mark: Mark) -> &(UnsafeCell<()>, AtomicU64) {
        &self.slots[mark.number as usize % self.slots.len()]
    }

    fn put(&self, value: u64) -> Result<(), Stop> {
        let mut writing = self.begin_put(5, Deadline::Never)?;
        let (guard, slot) = self.slot(writing.tail);
        guard.with_mut(|_| slot.store(value, Relaxed));
        writing.commit(next(writing.tail));
        Ok(())
    }

    fn get(&self) -> Result<u64, Stop> {
        let mut reading = self.begin_get(Deadline::Never)?;
        let (guard, slot) = self.slot(reading.head);
        let value = guard.with(|_| slot.load(Relaxed));
        reading.commit(next(reading.head));
        reading.finish(Deadline::Never);
        Ok(value)
    }

    fn spawn<T: 'static>(self: &Rc<Self>, work: fn(&Self) -> T) -> JoinHandle<T> {
        let model = self.clone();
        thread::spawn(move || work(&model))
    }
}

/// Explores `scenario` with up to this many involuntary switches between threads.
fn check(capacity: u64, preemptions: usize, scenario: fn(Rc<Model>)) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(preemptions);
    checker.check(move || {
        let slots = (0..capacity).map(|_| Default::default()).collect();
        let model = Model { slots, ..Model::default() };
        model.control.capacity.store(capacity, Relaxed);
        model.control.capacity_bytes.store(u64::MAX, Relaxed);
        scenario(Rc::new(model));
    });
}

#[test]
fn messages_pass_in_order_through_one_slot() {
    check(1, 3, |queue| {
        let writer = queue.spawn(|queue| [queue.put(1), queue.put(2)]);
        assert_eq!([queue.get(), queue.get()], [Ok(1), Ok(2)]);
        assert_eq!(writer.join().unwrap(), [Ok(()); 2]);
    });
}

#[test]
fn no_reader_sleeps_through_a_message() {
    check(2, 2, |queue| {
        let readers = [queue.spawn(Model::get), queue.spawn(Model::get)];
        assert_eq!([queue.put(1), queue.put(2)], [Ok(()); 2]);
        assert_eq!(readers.map(|reader| reader.join().unwrap().unwrap()).iter().sum::<u64>(), 3);
    });
}

#[test]
fn no_writer_sleeps_through_room() {
    check(1, 2, |queue| {
        let writers = [queue.spawn(|queue| queue.put(1)), queue.spawn(|queue| queue.put(2))];
        assert_eq!(queue.get().unwrap() + queue.get().unwrap(), 3);
        assert_eq!(writers.map(|writer| writer.join().unwrap()), [Ok(()); 2]);
    });
}

#[test]
fn a_peer_that_dies_before_its_commit_strands_nobody() {
    check(1, 2, |queue| {
        let writer = queue.spawn(|queue| {
            drop(queue.begin_put(5, Deadline::Never));
            queue.put(1).and_then(|()| queue.put(2))
        });
        drop(queue.begin_get(Deadline::Never));
        assert_eq!([queue.get(), queue.get()], [Ok(1), Ok(2)]);
        writer.join().unwrap().unwrap();
    });
}

#[test]
fn shutdown_wakes_everyone_and_hides_no_message() {
    check(1, 2, |queue| {
        let (writer, reader) = (queue.spawn(|queue| queue.put(1)), queue.spawn(Model::get));
        queue.shut_down();
        assert_eq!(reader.join().unwrap(), writer.join().unwrap().map(|()| 1));
    });
    check(1, 3, |queue| {
        let reader = queue.spawn(Model::get);
        queue.put(1).unwrap();
        queue.shut_down();
        // Held, so that the reader cannot learn of the message by passing through the lock.
        let held = queue.control.read.lock.lock();
        thread::yield_now();
        drop(held);
        assert_eq!(reader.join().unwrap(), Ok(1));
    });
    check(1, 3, |queue| {
        let writer = queue.spawn(|queue| queue.put(1).and_then(|()| queue.put(2)));
        queue.shut_down();
        assert_eq!(writer.join().unwrap(), Err(Stop::Shutdown));
    });
}

#[test]
fn disconnection_is_reported_only_after_the_last_message() {
    check(1, 3, |queue| {
        let writer = queue.spawn(|queue| {
            queue.put(1).unwrap();
            queue.change(Bell::Message, |state| state.1 = true);
        });
        assert_eq!([queue.get(), queue.get()], [Ok(1), Err(Stop::Disconnected)]);
        writer.join().unwrap();
    });
}

#[test]
fn a_watched_descriptor_is_readable_exactly_when_a_message_is_left() {
    check(2, 3, |queue| {
        queue.watch();
        let writer = queue.spawn(|queue| queue.put(1).and_then(|()| queue.put(2)));
        assert_eq!(queue.get(), Ok(1));
        writer.join().unwrap().unwrap();
        let is_readable = || queue.bells[Bell::Message as usize].state.lock().unwrap().0;
        assert!(is_readable() && queue.get() == Ok(2) && !is_readable());
    });
}

#[test]
fn a_snapshot_of_a_moving_cursor_is_never_torn() {
    check(1, 4, |queue| {
        let watcher = queue.spawn(|queue| queue.ledger.tail.snapshot());
        let mut marks = vec![Mark::default()];
        for number in 0..3 {
            marks.push(next(marks[number]));
            queue.ledger.tail.set(marks[number + 1]);
        }
        assert!(marks.contains(&watcher.join().unwrap()));
    });
}
