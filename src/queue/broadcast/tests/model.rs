//! The protocol and the slots, under every interleaving and weak ordering that loom can find.
//!
//! Only the operating system is modelled, and a nap lasts until a scenario ends it. So a lost ring
//! shows as a deadlock, and a missing `Release` or `Acquire` as a wrong value.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::sync::atomic::{AtomicBool, AtomicU64};
use loom::sync::{Condvar, Mutex};
use loom::thread::{self, JoinHandle};

use crate::queue::batch::Envelope;
use crate::queue::broadcast::protocol::{Control, Host, Protocol, SubscriberPlace, Turn};
use crate::queue::broadcast::slots::Slot;
use crate::queue::broadcast::wait::{Awaited, SleepHost, Sleeper, Wait};
use crate::queue::host::{Bell, Stop};
use crate::shm::Ledger;
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// The tokens of a process that lives, and of one that a scenario may kill.
const SURVIVOR: u64 = 1;
const VICTIM: u64 = 2;

#[derive(Default)]
struct Kernel {
    rings: [u64; 2],
    /// Whether the clock has ended all naps so far.
    has_time_passed: bool,
}

/// It keeps one message, in one of two slots.
#[derive(Default)]
struct Model {
    ledger: Ledger<AtomicU64>,
    control: Control<AtomicU64, Mutex<()>>,
    places: [SubscriberPlace<AtomicU64>; 2],
    slots: [[AtomicU64; 3]; 2],
    is_victim_dead: AtomicBool,
    kernel: Mutex<Kernel>,
    changed: Condvar,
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

    fn places(&self) -> &[SubscriberPlace<AtomicU64>] {
        &self.places
    }

    fn slot_count(&self) -> u64 {
        self.slots.len() as u64
    }

    fn has_died(&self, token: u64) -> bool {
        token == VICTIM && self.is_victim_dead.load(SeqCst)
    }

    fn ring(&self, bell: Bell) -> Result<(), Stop> {
        self.kernel.lock().unwrap().rings[bell as usize] += 1;
        self.changed.notify_all();
        Ok(())
    }
}

impl SleepHost for Model {
    /// How many rings there had been when it began to listen.
    type Listener = u64;

    fn listen(&self, bell: Bell) -> u64 {
        self.kernel.lock().unwrap().rings[bell as usize]
    }

    fn sleep(&self, bell: Bell, Sleeper { listener: rings, until, .. }: Sleeper<Self>) -> Woken {
        let mut kernel = self.kernel.lock().unwrap();
        while kernel.rings[bell as usize] == rings {
            if kernel.has_time_passed && until != Deadline::Never {
                return Woken::Deadline;
            }
            kernel = self.changed.wait(kernel).unwrap();
        }
        Woken::Ready
    }

    fn is_hung_up(&self) -> Result<bool, Stop> {
        Ok(false)
    }
}

impl Model {
    /// The value is both the weight and the body, so a torn message can be told.
    fn write(&self, number: u64, value: u64) {
        let envelope = Envelope { len: 8, weight: value, ..Envelope::default() };
        Slot(&self.slots[number as usize % 2]).write(envelope, &value.to_le_bytes());
    }

    fn put(&self, value: u64) -> Result<(), Stop> {
        loop {
            if let Some(mut writing) = self.try_begin_put(Deadline::Never)? {
                self.write(writing.tail.number, value);
                return writing.commit(SURVIVOR, value);
            }
            Wait::new(self, Awaited::Room, Deadline::Never).until_ready()?;
        }
    }

    /// A value, and how many were skipped for it.
    fn get(&self, place: usize) -> Result<(u64, u64), Stop> {
        loop {
            let Some(turn) = self.turn(&self.places[place])? else {
                Wait::new(self, Awaited::Message(place), Deadline::Never).until_ready()?;
                continue;
            };
            let mut body = Vec::new();
            let value = Slot(&self.slots[turn.number as usize % 2]).read(&mut body).weight;
            if self.is_intact(&self.places[place], turn) {
                // A real subscriber takes the blocks that the slot names before it finishes.
                assert_eq!(body, value.to_le_bytes());
                if self.finish(&self.places[place], turn) {
                    return Ok((value, turn.skipped));
                }
            }
        }
    }

    fn subscribe(&self, token: u64) -> usize {
        self.join(token, Deadline::Never).unwrap().unwrap()
    }

    /// Has the kernel notice the victim's death, and then ends all naps.
    fn kill_victim(&self) {
        self.is_victim_dead.store(true, SeqCst);
        self.kernel.lock().unwrap().has_time_passed = true;
        self.changed.notify_all();
    }

    fn spawn<T: 'static>(self: &Rc<Self>, work: fn(&Self) -> T) -> JoinHandle<T> {
        let model = self.clone();
        thread::spawn(move || work(&model))
    }
}

/// Explores `scenario` with up to this many involuntary switches between threads.
fn check(overwrite: bool, preemptions: usize, scenario: fn(Rc<Model>)) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(preemptions);
    checker.check(move || {
        let model = Model::default();
        model.control.capacity.store(1, Relaxed);
        model.control.overwrites.store(overwrite.into(), Relaxed);
        scenario(Rc::new(model));
    });
}

#[test]
fn messages_pass_in_order_and_neither_side_sleeps_through_the_other() {
    check(false, 3, |it| {
        it.subscribe(SURVIVOR);
        let publisher = it.spawn(|it| [it.put(1), it.put(2)]);
        assert_eq!([it.get(0), it.get(0)], [Ok((1, 0)), Ok((2, 0))]);
        assert_eq!(publisher.join().unwrap(), [Ok(()); 2]);
    });
}

#[test]
fn a_put_waits_for_both_subscribers_and_wakes_both() {
    check(false, 1, |it| {
        assert_eq!((it.subscribe(SURVIVOR), it.subscribe(SURVIVOR), it.put(1)), (0, 1, Ok(())));
        let subscribers =
            [it.spawn(|it| [it.get(0), it.get(0)]), it.spawn(|it| [it.get(1), it.get(1)])];
        it.put(2).unwrap();
        assert_eq!(subscribers.map(|one| one.join().unwrap()), [[Ok((1, 0)), Ok((2, 0))]; 2]);
    });
}

#[test]
fn a_slot_that_is_overwritten_under_a_subscriber_is_read_again() {
    check(true, 3, |it| {
        it.subscribe(SURVIVOR);
        it.put(1).unwrap();
        let subscriber = it.spawn(|it| it.get(0));
        assert_eq!([it.put(2), it.put(3)], [Ok(()); 2]);
        let (value, skipped) = subscriber.join().unwrap().unwrap();
        assert_eq!(value, skipped + 1);
    });
}

#[test]
fn a_subscriber_that_joins_during_puts_skips_nothing_after_its_first() {
    check(false, 3, |it| {
        it.put(1).unwrap();
        let publisher = it.spawn(|it| it.put(2));
        let place = it.subscribe(SURVIVOR);
        thread::yield_now();
        let first = it.get(place).unwrap();
        assert!(first == (2, 0) || first == (1, 0) && it.get(place) == Ok((2, 0)));
        publisher.join().unwrap().unwrap();
    });
}

#[test]
fn threads_that_share_a_subscriber_get_a_message_each() {
    check(false, 2, |it| {
        it.subscribe(SURVIVOR);
        it.put(1).unwrap();
        let threads = [it.spawn(|it| it.get(0)), it.spawn(|it| it.get(0))];
        it.put(2).unwrap();
        assert_eq!(threads.map(|one| one.join().unwrap().unwrap().0).iter().sum::<u64>(), 3);
    });
}

#[test]
fn a_slot_that_another_thread_of_its_subscriber_has_freed_is_not_trusted() {
    check(false, 2, |it| {
        it.subscribe(SURVIVOR);
        it.put(1).unwrap();
        let slow = it.spawn(|it| it.get(0).unwrap().0);
        // This thread takes the message unless the other has, and then publishes round the ring.
        let place = &it.places[0];
        let is_first = it.turn(place).unwrap().is_some_and(|turn| it.finish(place, turn));
        it.put(2).unwrap();
        let is_second = it.finish(place, Turn { number: 1, skipped: 0 });
        it.put(3).unwrap();
        let expected = if is_first { 2 + u64::from(is_second) } else { 1 };
        assert_eq!(slow.join().unwrap(), expected);
    });
}

#[test]
fn a_message_that_only_another_thread_has_seen_published_is_whole() {
    check(false, 2, |it| {
        it.subscribe(SURVIVOR);
        let reader = it.spawn(|it| it.get(0));
        it.put(1).unwrap();
        it.turn(&it.places[0]).unwrap();
        assert_eq!(reader.join().unwrap(), Ok((1, 0)));
    });
}

#[test]
fn a_subscriber_that_leaves_or_dies_lets_the_publisher_go_on() {
    check(false, 4, |it| {
        assert_eq!((it.subscribe(SURVIVOR), it.put(1)), (0, Ok(())));
        let publisher = it.spawn(|it| it.put(2));
        it.leave(&it.places[0]);
        publisher.join().unwrap().unwrap();
    });
    check(false, 4, |it| {
        assert_eq!((it.subscribe(VICTIM), it.put(1)), (0, Ok(())));
        let publisher = it.spawn(|it| it.put(2));
        it.kill_victim();
        publisher.join().unwrap().unwrap();
    });
}

#[test]
fn nobody_sleeps_through_a_message_whose_publisher_is_killed_as_it_commits() {
    check(false, 4, |it| {
        it.subscribe(SURVIVOR);
        let subscriber = it.spawn(|it| it.get(0));
        let tail = crate::shm::Mark { number: 1, ..it.ledger.tail.get() };
        it.write(0, 7);
        it.signal_put(VICTIM).unwrap();
        it.ledger.tail.set(tail);
        it.kill_victim();
        assert_eq!(subscriber.join().unwrap(), Ok((7, 0)));
    });
}

#[test]
fn a_shutdown_wakes_both_sides_and_loses_nothing() {
    check(false, 2, |it| {
        assert_eq!((it.subscribe(SURVIVOR), it.subscribe(SURVIVOR), it.put(1)), (0, 1, Ok(())));
        let (publisher, subscriber) =
            (it.spawn(|it| it.put(2)), it.spawn(|it| [it.get(0), it.get(0)]));
        it.shut_down(SURVIVOR, Deadline::Never).unwrap();
        assert_eq!(publisher.join().unwrap(), Err(Stop::Shutdown));
        assert_eq!(subscriber.join().unwrap(), [Ok((1, 0)), Err(Stop::Shutdown)]);
    });
}
