//! The protocol and the cursors, under every interleaving and weak ordering that loom can find.
//!
//! Only the operating system is modelled. A lost wake-up shows as a deadlock, and a missing
//! `Release` or `Acquire` as a race on a slot or a wrong value.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex, MutexGuard};
use loom::thread::{self, JoinHandle};

use crate::queue::host::{Alarm, Bell, Control, Host, Lock, Stop};
use crate::queue::protocol::Protocol;
use crate::queue::wait::{Awaited, Blocking, Next, SleepHost, Wait, WakeRule};
use crate::shm::{Ledger, Mark};
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

impl Lock for Mutex<()> {
    type Guard<'a> = MutexGuard<'a, ()>;

    fn lock(&self, _: Deadline, wanted: impl Fn() -> bool) -> Option<MutexGuard<'_, ()>> {
        self.try_lock().ok().or_else(|| wanted().then(|| self.lock().unwrap()))
    }
}

#[derive(Default)]
struct Descriptor {
    state: Mutex<Kernel>,
    changed: Condvar,
}

/// What the kernel knows of a bell, and of the alarm beside it.
#[derive(Default)]
struct Kernel {
    is_readable: bool,
    is_hung_up: bool,
    rings: u64,
    /// Those who sleep in turn and have not been woken, by number.
    in_line: VecDeque<u64>,
    last_number: u64,
    is_alarm_set: bool,
    has_alarm_gone_off: bool,
}

/// A log of one slot for each message that may wait, so that slots are reused as a ring's are.
#[derive(Default)]
struct Model {
    ledger: Ledger<AtomicU64>,
    control: Control<AtomicU64, Mutex<()>>,
    places: [AtomicU64; 4],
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

    fn places(&self) -> &[AtomicU64] {
        &self.places
    }

    fn own_token(&self) -> Option<u64> {
        Some(1)
    }

    fn is_alive(&self, _: u64) -> bool {
        true
    }

    fn ring(&self, bell: Bell, _: bool) -> Result<(), Stop> {
        self.change(bell, |state| {
            state.is_readable = true;
            state.rings += 1;
            state.in_line.pop_front();
        });
        Ok(())
    }

    fn ring_again(&self) -> Result<(), Stop> {
        self.ring(Bell::Message, false)
    }

    fn drain(&self, bell: Bell) -> Result<(), Stop> {
        self.change(bell, |state| state.is_readable = false);
        Ok(())
    }

    /// An alarm that is set goes off only when a scenario lets the time pass.
    fn set_alarm(&self, alarm: Alarm) -> Result<(), Stop> {
        self.change(Bell::Message, |state| {
            (state.is_alarm_set, state.has_alarm_gone_off) =
                (alarm != Alarm::Off, alarm == Alarm::Now);
        });
        Ok(())
    }

    fn is_hung_up(&self, bell: Bell) -> bool {
        self.kernel(bell).is_hung_up
    }
}

impl SleepHost for Model {
    /// How it listens, and how many rings there had been when it began to.
    type Listener = (WakeRule, u64);

    fn listen(&self, bell: Bell, rule: WakeRule) -> (WakeRule, u64) {
        (rule, if rule == WakeRule::ForNextRing { self.kernel(bell).rings } else { 0 })
    }

    /// Like the kernel, it looks again when woken, and sleeps on if the bell has been drained since.
    fn sleep(&self, bell: Bell, (rule, rings): (WakeRule, u64), _: Deadline) -> Woken {
        let mut state = self.kernel(bell);
        state.last_number += 1;
        let number = state.last_number;
        let woken = loop {
            let is_in_line = state.in_line.contains(&number);
            let hears = match rule {
                WakeRule::WithAll => state.is_readable,
                WakeRule::InTurn => state.has_alarm_gone_off || (state.is_readable && !is_in_line),
                WakeRule::ForNextRing => state.rings != rings,
            };
            if hears || state.is_hung_up {
                break if state.is_hung_up { Woken::HungUp } else { Woken::Ready };
            }
            if rule == WakeRule::InTurn && !is_in_line {
                state.in_line.push_back(number);
            }
            state = self.bells[bell as usize].changed.wait(state).unwrap();
        };
        state.in_line.retain(|&other| other != number);
        woken
    }

    fn spin(&self, _: Bell, _: Deadline, _: impl Fn() -> bool) -> bool {
        false
    }
}

/// The mark after a message of `weight`. Its other fields follow from its number, so a torn one can
/// be told.
fn next(mark: Mark, weight: u64) -> Mark {
    let number = mark.number + 1;
    Mark { number, position: 3 * number, weight: mark.weight + weight, segment: 7 * number as u32 }
}

impl Model {
    fn kernel(&self, bell: Bell) -> MutexGuard<'_, Kernel> {
        self.bells[bell as usize].state.lock().unwrap()
    }

    fn change(&self, bell: Bell, change: impl FnOnce(&mut Kernel)) {
        change(&mut self.kernel(bell));
        self.bells[bell as usize].changed.notify_all();
    }

    /// Makes every reader sleep in turn, as if two others had been stopped in their sleep.
    fn crowd(&self) {
        self.places[..2].iter().for_each(|place| place.store(2, Relaxed));
        self.control.places_used.store(2, Relaxed);
    }

    fn slot(&self, mark: Mark) -> &(UnsafeCell<()>, AtomicU64) {
        &self.slots[mark.number as usize % self.slots.len()]
    }

    /// A message weighs as much as its value.
    fn put(&self, value: u64) -> Result<(), Stop> {
        let mut writing = self.begin_put(value, Deadline::Never)?;
        let (guard, slot) = self.slot(writing.tail);
        guard.with_mut(|_| slot.store(value, Relaxed));
        writing.commit(next(writing.tail, value));
        Ok(())
    }

    fn get(&self) -> Result<u64, Stop> {
        let mut reading = self.begin_get(Deadline::Never)?;
        let (guard, slot) = self.slot(reading.head);
        let value = guard.with(|_| slot.load(Relaxed));
        reading.commit(next(reading.head, value));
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
fn a_small_writer_does_not_sleep_through_room_that_a_large_one_cannot_use() {
    check(3, 2, |queue| {
        queue.control.capacity_bytes.store(10, Relaxed);
        assert_eq!([queue.put(5), queue.put(5)], [Ok(()); 2]);
        let (small, large) = (queue.spawn(|queue| queue.put(2)), queue.spawn(|queue| queue.put(9)));
        assert_eq!(queue.get(), Ok(5));
        // No further get comes to its rescue.
        small.join().unwrap().unwrap();
        queue.shut_down(Deadline::Never).unwrap();
        assert_eq!(large.join().unwrap(), Err(Stop::Shutdown));
    });
}

#[test]
fn each_message_wakes_a_reader_of_a_crowd_without_the_alarms_delay() {
    check(2, 2, |queue| {
        queue.crowd();
        let readers = [queue.spawn(Model::get), queue.spawn(Model::get)];
        assert_eq!([queue.put(1), queue.put(2)], [Ok(()); 2]);
        assert_eq!(readers.map(|reader| reader.join().unwrap().unwrap()).iter().sum::<u64>(), 3);
        assert!(!queue.kernel(Bell::Message).is_alarm_set);
    });
}

#[test]
fn the_alarm_passes_on_a_message_whose_reader_dies_once_woken() {
    check(1, 2, |queue| {
        queue.crowd();
        let victim = queue.spawn(|queue| {
            let mut wait = Wait::new(queue, Awaited::Message, Deadline::Never);
            if let Ok(Next::Sleep(sleeper)) = wait.prepare(None) {
                queue.sleep(Bell::Message, sleeper.listener, Deadline::Never);
                std::mem::forget(sleeper);
            }
        });
        let survivor = queue.spawn(Model::get);
        queue.put(1).unwrap();
        queue.change(Bell::Message, |state| state.has_alarm_gone_off |= state.is_alarm_set);
        assert_eq!(survivor.join().unwrap(), Ok(1));
        queue.shut_down(Deadline::Never).unwrap();
        victim.join().unwrap();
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
        queue.shut_down(Deadline::Never).unwrap();
        assert_eq!(reader.join().unwrap(), writer.join().unwrap().map(|()| 1));
    });
    check(1, 3, |queue| {
        let reader = queue.spawn(Model::get);
        queue.put(1).unwrap();
        queue.shut_down(Deadline::Never).unwrap();
        // Held, so that the reader cannot learn of the message by passing through the lock.
        let held = queue.control.read.lock.lock();
        thread::yield_now();
        drop(held);
        assert_eq!(reader.join().unwrap(), Ok(1));
    });
    check(1, 3, |queue| {
        let writer = queue.spawn(|queue| queue.put(1).and_then(|()| queue.put(2)));
        queue.shut_down(Deadline::Never).unwrap();
        assert_eq!(writer.join().unwrap(), Err(Stop::Shutdown));
    });
}

#[test]
fn disconnection_is_reported_only_after_the_last_message() {
    check(1, 3, |queue| {
        let writer = queue.spawn(|queue| {
            queue.put(1).unwrap();
            queue.change(Bell::Message, |state| state.is_hung_up = true);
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
        let is_readable = || queue.kernel(Bell::Message).is_readable;
        assert!(is_readable() && queue.get() == Ok(2) && !is_readable());
    });
}

#[test]
fn a_snapshot_of_a_moving_cursor_is_never_torn() {
    check(1, 4, |queue| {
        let watcher = queue.spawn(|queue| queue.ledger.tail.snapshot());
        let mut marks = vec![Mark::default()];
        for number in 0..3 {
            marks.push(next(marks[number], 5));
            queue.ledger.tail.set(marks[number + 1]);
        }
        assert!(marks.contains(&watcher.join().unwrap()));
    });
}
