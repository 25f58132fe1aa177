//! A real process is killed or stopped at each crash point, and the survivors are checked.

use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGCONT, SIGKILL, SIGSTOP};
use serde::{Deserialize, Serialize};

use crate::queue::tests::one_at_a_time;
use crate::queue::tests::victims::{
    PATIENCE, asleep, await_stop, eventually, expect_kill, is_asleep, signal,
};
use crate::sys::crash;
use crate::{Broadcast, GetError, JoinHandle, PicklingQueue, PutError, Tensor, spawn};

/// What a victim is doing when it dies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Act {
    Put,
    Shutdown,
    /// Subscribing, reading three messages, and leaving.
    Read,
}

/// The points of a put, in order. At the last two, the message is published.
#[rustfmt::skip]
const PUT: &[&str] = &[
    "allocate: bit set", "broadcast: locked", "put: block claimed", "broadcast: slot half written",
    "broadcast: signalled", "broadcast: rung", "cursor: spare copy written",
    "broadcast: committed", "broadcast: head moved",
];
const SHUTDOWN: &[&str] = &["broadcast: signalled", "broadcast: rung", "broadcast: committed"];
#[rustfmt::skip]
const READ: &[&str] = &[
    "subscribe: place filled", "subscribe: joined", "subscriber: slot copied", "allocate: bit set",
    "subscriber: about to ring", "wait: about to sleep", "wait: woken", "unsubscribe: moved on",
];

pub(in crate::queue) fn crash_points() -> impl Iterator<Item = &'static str> {
    [PUT, SHUTDOWN, READ].concat().into_iter()
}

/// Too long for its slot, and with two blocks besides.
#[derive(Serialize, Deserialize)]
struct Message(u8, String, [Tensor; 2]);

impl Message {
    fn new(number: u8) -> Self {
        let tensor = || Tensor::from_slice(&[number; 20_000], &[20_000]).unwrap();
        Self(number, number.to_string().repeat(600), [tensor(), tensor()])
    }

    fn check(self) -> u8 {
        let Self(number, text, tensors) = self;
        assert_eq!(text, number.to_string().repeat(600));
        assert!(tensors.iter().all(|tensor| tensor.as_bytes().unwrap() == [number; 20_000]));
        number
    }
}

const AT_STAKE: u8 = 100;

fn victim(broadcast: &Broadcast<Message>, act: Act, point: &str, signal: Signal) -> JoinHandle<()> {
    let work = |(broadcast, act, point, signal): (Broadcast<Message>, Act, String, i32)| {
        let message = Message::new(AT_STAKE);
        crash::arm(point, signal.try_into().unwrap());
        match act {
            Act::Put => broadcast.put(message).unwrap(),
            Act::Shutdown => broadcast.shutdown().unwrap(),
            Act::Read => {
                let subscriber = broadcast.subscribe().unwrap();
                // It goes on once a publisher sleeps for it, and so must be woken.
                nix::sys::signal::raise(SIGSTOP).unwrap();
                assert_eq!([0; 3].map(|_| subscriber.get().unwrap().check()), [0, 1, 2]);
            }
        }
    };
    spawn((broadcast.clone(), act, point.to_string(), signal as i32), work).unwrap()
}

/// A subscriber that sleeps, having read what is there, and returns all that it got in the end.
fn witness(broadcast: &Broadcast<Message>) -> JoinHandle<Vec<u8>> {
    let read_all = |broadcast: Broadcast<Message>| {
        let subscriber = broadcast.subscribe().unwrap();
        drop(broadcast);
        let got = subscriber.iter().filter(|got| !matches!(got, Err(GetError::Disconnected)));
        Vec::from_iter(got.map(|message| message.unwrap().check()))
    };
    let witness = spawn(broadcast.clone(), read_all).unwrap();
    broadcast.wait_for_subscribers(1, PATIENCE).unwrap();
    asleep(witness)
}

/// Runs `test` on a broadcast that is full with message 0, and checks that nothing is left after it.
fn each(points: &[&str], overwrite: bool, test: impl Fn(Broadcast<Message>, &str)) {
    let _turn = one_at_a_time();
    let observer = PicklingQueue::<()>::new().unwrap();
    let at_start = observer.stats().bytes_in_use;
    for point in points {
        eprintln!("{point}");
        let broadcast = Broadcast::builder(1).overwrite(overwrite).build().unwrap();
        broadcast.put(Message::new(0)).unwrap();
        test(broadcast, point);
        let stats = observer.stats();
        assert_eq!((stats.bytes_in_use, stats.processes), (at_start, 1));
    }
}

#[test]
fn a_killed_publisher_tears_nothing_and_leaves_nobody_asleep_on_a_message() {
    each(PUT, false, |broadcast, point| {
        let mut witness = witness(&broadcast);
        expect_kill(victim(&broadcast, Act::Put, point, SIGKILL));
        let mut expected = vec![0];
        expected.extend(PUT[PUT.len() - 2..].contains(&point).then_some(AT_STAKE));
        // The first of these has room only if the witness has woken by itself.
        for number in 1..4 {
            broadcast.put_timeout(Message::new(number), PATIENCE).unwrap();
            expected.push(number);
        }
        let kept = crate::stats().unwrap().queues.into_iter().find(|it| it.id == broadcast.id());
        assert_eq!(kept.unwrap().messages, 1);
        drop(broadcast);
        assert_eq!(witness.join_timeout(PATIENCE).unwrap(), expected);
    });
}

#[test]
fn a_shutdown_that_is_cut_short_happens_for_all_or_for_none() {
    each(SHUTDOWN, false, |broadcast, point| {
        let mut witness = witness(&broadcast);
        expect_kill(victim(&broadcast, Act::Shutdown, point, SIGKILL));
        if point == "broadcast: committed" {
            assert_eq!(witness.join_timeout(PATIENCE).unwrap(), [0]);
            assert!(matches!(broadcast.put(Message::new(1)), Err(PutError::Shutdown)));
        } else {
            broadcast.put_timeout(Message::new(1), PATIENCE).unwrap();
            drop(broadcast);
            assert_eq!(witness.join_timeout(PATIENCE).unwrap(), [0, 1]);
        }
    });
}

#[test]
fn a_killed_subscriber_holds_up_nobody_and_pins_nothing() {
    each(READ, false, |broadcast, point| {
        let mut witness = witness(&broadcast);
        let reader = victim(&broadcast, Act::Read, point, SIGKILL);
        let put = |(broadcast, number): (Broadcast<Message>, u8)| {
            broadcast.put(Message::new(number)).unwrap();
        };
        if point.starts_with("subscribe:") {
            expect_kill(reader);
            put((broadcast.clone(), 1));
            put((broadcast.clone(), 2));
        } else {
            await_stop(&reader);
            let mut publisher = asleep(spawn((broadcast.clone(), 1), put).unwrap());
            signal(&reader, SIGCONT);
            publisher.join_timeout(PATIENCE).unwrap();
            if point.starts_with("wait:") {
                eventually(|| broadcast.subscribers() == 1 || is_asleep(&reader));
            }
            put((broadcast.clone(), 2));
            expect_kill(reader);
        }
        broadcast.put_timeout(Message::new(3), PATIENCE).unwrap();
        assert_eq!(broadcast.subscribers(), 1);
        drop(broadcast);
        assert_eq!(witness.join_timeout(PATIENCE).unwrap(), [0, 1, 2, 3]);
    });
}

#[test]
fn a_stopped_subscriber_does_not_delay_a_put_that_overwrites_and_reads_nothing_stale() {
    let points = ["subscriber: slot copied", "allocate: bit set", "wait: about to sleep"];
    each(&points, true, |broadcast, point| {
        let work = |(broadcast, point): (Broadcast<Message>, String)| {
            let subscriber = broadcast.subscribe().unwrap();
            crash::arm(point, SIGSTOP);
            let numbers = subscriber.iter().map(|message| message.unwrap().check());
            (numbers.last(), subscriber.missed())
        };
        let mut reader = spawn((broadcast.clone(), point.to_string()), work).unwrap();
        await_stop(&reader);
        // The slots come round twice, and the blocks that it was about to take are used again.
        (1..=150).for_each(|number| broadcast.try_put(Message::new(number)).unwrap());
        broadcast.shutdown().unwrap();
        let mut outcome = None;
        eventually(|| {
            signal(&reader, SIGCONT);
            outcome = reader.join_timeout(Duration::from_millis(1)).ok();
            outcome.is_some()
        });
        assert_eq!(outcome, Some((Some(150), if point.starts_with("wait") { 149 } else { 150 })));
    });
}

#[test]
fn timeouts_hold_while_a_publisher_is_stopped() {
    const BRIEF: Duration = Duration::from_millis(20);
    each(&["broadcast: slot half written", "broadcast: signalled"], true, |broadcast, point| {
        let subscriber = broadcast.subscribe().unwrap();
        let publisher = victim(&broadcast, Act::Put, point, SIGSTOP);
        await_stop(&publisher);
        assert!(matches!(broadcast.put_timeout(Message::new(1), BRIEF), Err(PutError::Busy)));
        assert_eq!(subscriber.try_get().unwrap().check(), 0);
        assert!(matches!(subscriber.get_timeout(BRIEF), Err(GetError::Timeout)));
        publisher.kill().unwrap();
        expect_kill(publisher);
        broadcast.try_put(Message::new(1)).unwrap();
        assert_eq!(subscriber.try_get().unwrap().check(), 1);
    });
}
