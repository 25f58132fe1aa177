//! A real process is killed at each crash point, and the survivors are checked.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::one_at_a_time;
use super::victims::{PATIENCE, asleep, await_death, await_stop, eventually, expect_kill, signal};
use crate::queue::broadcast;
use crate::sys::crash;
use crate::{
    GetError, JoinHandle, PicklingQueue, PutError, Receiver, Sender, Tensor, TensorMut, Transport,
    spawn,
};

/// What a victim is doing when it dies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Act {
    Put(Load),
    Get(Load),
    /// Putting to a queue that is full.
    WaitForRoom,
    /// Getting from a queue that is empty.
    WaitForMessage,
    /// Forking while it holds a tensor.
    Fork,
    /// Allocating and releasing, and collecting what an earlier victim left.
    Clean,
    /// Taking over the lock at which an earlier victim died.
    RecoverWrite,
    RecoverRead,
    Shutdown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Load {
    Small,
    Tensor,
    /// Its tensor is unread on another queue too.
    SentTwice,
    /// It holds a sender of its own queue, which hides disconnection until it is let go.
    Sender,
    /// It has too many tensors for the log's first segment.
    Jump,
}

/// The act, and the points to kill it at. Those in brackets exist only on the pipe transport.
#[rustfmt::skip]
const TABLE: &[(Act, &[&str])] = &[
    (Act::Put(Load::Small), &[
        "put: locked", "bell: about to ring", "bell: rung", "[put: record in pipe]",
        "put: ticket written", "cursor: spare copy written", "put: committed",
    ]),
    (Act::Put(Load::Tensor), &[
        "heap: leaves changed", "allocate: room taken", "allocate: bit set", "allocate: block made",
        "put: block claimed", "release: bit cleared", "put: committed",
    ]),
    (Act::Put(Load::SentTwice), &["claim: link made", "put: committed"]),
    (Act::Put(Load::Sender), &["put: descriptors sent", "put: ticket written", "put: committed"]),
    (Act::Put(Load::Jump), &["put: jump written", "cursor: spare copy written", "put: committed"]),
    (Act::Get(Load::Small), &[
        "get: locked", "bell: about to ring", "bell: rung", "[get: records in slots]",
        "get: message copied", "cursor: spare copy written", "get: committed",
    ]),
    (Act::Get(Load::Tensor), &["lease: bit set", "get: message copied", "get: committed"]),
    (Act::Get(Load::Sender), &["get: descriptors peeked", "get: committed"]),
    (Act::Get(Load::Jump), &["get: message copied", "get: committed"]),
    (Act::WaitForRoom, &["bell: about to drain", "bell: drained", "wait: about to sleep", "wait: woken"]),
    (Act::WaitForMessage, &["bell: about to drain", "bell: drained", "wait: about to sleep", "wait: woken"]),
    (Act::Fork, &["lease: place taken", "fork: bits copied"]),
    (Act::Clean, &[
        "collect: member marked dead", "collect: dead members' bits cleared",
        "collect: place half vacated", "collect: suspects taken", "collect: block freed",
        "heap: leaves changed", "trim: pages given back",
    ]),
    (Act::RecoverWrite, &["recover: lock taken over", "recover: lock made consistent"]),
    (Act::RecoverRead, &["recover: lock taken over", "recover: lock made consistent"]),
    (Act::Shutdown, &["alarm: set", "bell: rung", "shutdown: bells rung"]),
];

#[derive(Serialize, Deserialize)]
struct Message {
    number: u8,
    tensors: Vec<Tensor>,
    sender: Option<Sender<Message>>,
}

impl Message {
    fn small(number: u8) -> Self {
        Self { number, tensors: Vec::new(), sender: None }
    }

    fn new(number: u8, load: Load, queue: &PicklingQueue<Self>) -> Self {
        let tensor = || Tensor::from_slice(&[number; 20_000], &[20_000]).unwrap();
        match load {
            Load::Small => Self::small(number),
            Load::Tensor => Self { tensors: vec![tensor(), tensor()], ..Self::small(number) },
            Load::SentTwice => Self { tensors: vec![tensor()], ..Self::small(number) },
            Load::Sender => Self { sender: Some(queue.clone().split().0), ..Self::small(number) },
            Load::Jump => Self { tensors: vec![tensor(); 4200], ..Self::small(number) },
        }
    }

    fn check(self) -> u8 {
        assert!(
            self.tensors.iter().all(|tensor| tensor.as_bytes().unwrap() == [self.number; 20_000])
        );
        self.number
    }
}

/// The number of the message that a victim puts or gets.
const AT_STAKE: u8 = 100;

fn victim(queue: &PicklingQueue<Message>, act: Act, point: &str, signal: Signal) -> JoinHandle<()> {
    let work = |(queue, act, point, signal): (PicklingQueue<Message>, Act, String, i32)| {
        let arm = || crash::arm(point.clone(), signal.try_into().unwrap());
        if !matches!(act, Act::Put(Load::SentTwice) | Act::Clean) {
            arm();
        }
        match act {
            Act::Put(load @ Load::SentTwice) => {
                let (message, other) = (
                    Message::new(AT_STAKE, load, &queue),
                    PicklingQueue::<Message>::new().unwrap(),
                );
                other.put(&message).unwrap();
                arm();
                queue.put(message).unwrap();
            }
            Act::Put(load) => queue.put(Message::new(AT_STAKE, load, &queue)).unwrap(),
            Act::WaitForRoom | Act::RecoverWrite => queue.put(Message::small(AT_STAKE)).unwrap(),
            Act::Get(_) | Act::WaitForMessage | Act::RecoverRead => drop(queue.get().unwrap()),
            Act::Shutdown => queue.shutdown().unwrap(),
            Act::Fork => fork_and_exit(),
            Act::Clean => clean(arm),
        }
    };
    spawn((queue.clone(), act, point.to_string(), signal as i32), work).unwrap()
}

#[allow(unsafe_code)]
fn fork_and_exit() {
    // SAFETY: the child does nothing but end.
    if unsafe { libc::fork() } == 0 {
        crate::sys::process::die();
    }
}

fn clean(arm: impl Fn()) {
    let held = (TensorMut::zeros::<u8>(&[8 << 20]), crate::SharedTensor::zeros::<u8>(&[100]));
    let own = PicklingQueue::<Message>::new().unwrap();
    let earlier = victim(&own, Act::Put(Load::Tensor), "put: block claimed", Signal::SIGKILL);
    // Joining it may already clean up after it, so the point is armed between its death and that.
    await_death(&earlier);
    arm();
    expect_kill(earlier);
    drop(held);
    loop {
        crate::trim().unwrap();
        own.put(Message::small(0)).unwrap();
        own.get().unwrap();
        thread::sleep(Duration::from_millis(10));
    }
}

/// Kills a victim on a queue of capacity one, with a reader asleep on it throughout, and a writer
/// too where the queue is full. Then `later` more messages must pass, and disconnection follow.
fn run(transport: Transport, act: Act, point: &str, later: u8) {
    let queue =
        PicklingQueue::<Message>::builder().transport(transport).capacity(1).build().unwrap();
    let (sender, receiver) = queue.clone().split();
    // Each victim has a whole queue, and so dies with a sender.
    let read_all = |receiver: Receiver<Message>| {
        let got = receiver.into_iter().filter(|got| !matches!(got, Err(GetError::SenderDied)));
        Vec::from_iter(got.map(|got| got.unwrap().check()))
    };
    let mut reader = asleep(spawn(receiver, read_all).unwrap());
    let die = |act, point| expect_kill(victim(&queue, act, point, Signal::SIGKILL));
    let mut expected = Vec::new();
    let mut put = |number: u8, load| {
        queue.try_put(Message::new(number, load, &queue)).unwrap();
        expected.push(number);
    };

    // The reader is held back where the victim must be the one to find the message or the room.
    let held_back =
        !matches!(act, Act::Put(_) | Act::Fork | Act::Clean | Act::RecoverWrite | Act::Shutdown);
    if held_back {
        signal(&reader, Signal::SIGSTOP);
        await_stop(&reader);
    }
    let mut writer = None;
    match act {
        Act::Get(load) => {
            put(AT_STAKE, load);
            let work = |sender: Sender<Message>| sender.send(Message::small(50)).unwrap();
            writer = Some(asleep(spawn(sender.clone(), work).unwrap()));
            die(act, point);
            expected.retain(|_| point != "get: committed");
            expected.push(50);
        }
        Act::WaitForRoom | Act::WaitForMessage => {
            // One message through leaves both bells rung.
            queue.put(Message::small(0)).unwrap();
            queue.get().unwrap();
            if act == Act::WaitForRoom {
                put(50, Load::Small);
            }
            let mut waiter = victim(&queue, act, point, Signal::SIGKILL);
            if point == "wait: woken" {
                waiter = asleep(waiter);
                if act == Act::WaitForRoom {
                    signal(&reader, Signal::SIGCONT)
                } else {
                    put(50, Load::Small)
                }
            }
            expect_kill(waiter);
        }
        Act::RecoverWrite => {
            signal(&reader, Signal::SIGSTOP);
            await_stop(&reader);
            die(Act::Put(Load::Small), "put: ticket written");
            die(act, point);
        }
        Act::RecoverRead => {
            put(AT_STAKE, Load::Small);
            die(Act::Get(Load::Small), "get: message copied");
            die(act, point);
        }
        Act::Put(_) | Act::Fork | Act::Clean | Act::Shutdown => {
            die(act, point);
            expected.extend((point == "put: committed").then_some(AT_STAKE));
        }
    }
    signal(&reader, Signal::SIGCONT);

    // Nobody else has touched the queue, so this is the sleepers' own doing.
    writer.iter_mut().for_each(|writer| writer.join_timeout(PATIENCE).unwrap());
    eventually(|| queue.is_empty());
    for number in 0..later {
        let load = [Load::Small, Load::Tensor, Load::Sender][usize::from(number % 3)];
        sender.send_timeout(Message::new(number, load, &queue), PATIENCE).unwrap();
        expected.push(number);
    }
    drop((queue, sender));
    assert_eq!(reader.join_timeout(PATIENCE).unwrap(), expected);
}

#[test]
fn survivors_carry_on_after_a_kill_at_every_point() {
    let _turn = one_at_a_time();
    let observer = PicklingQueue::<()>::new().unwrap();
    let at_start = observer.stats().bytes_in_use;
    for transport in [Transport::Pipe, Transport::Ring] {
        for (act, point) in
            TABLE.iter().flat_map(|(act, points)| points.iter().map(move |point| (*act, *point)))
        {
            if transport == Transport::Ring && point.starts_with('[') {
                continue;
            }
            for later in [0, 6].into_iter().skip(usize::from(act == Act::Clean)) {
                eprintln!("{transport:?}, {act:?}, {point}, then {later} messages");
                run(transport, act, point.trim_matches(['[', ']']), later);
                let stats = observer.stats();
                assert_eq!((stats.bytes_in_use, stats.processes), (at_start, 1));
            }
        }
    }
}

/// The points at which a sender can die, and whether it has been dropped by then.
const SENDERS: [(&str, bool); 3] =
    [("sender: counted twice", false), ("sender: about to leave", false), ("sender: left", true)];

/// Arms a point as it is decoded, and so before the arguments that follow it are.
#[derive(Serialize)]
struct Arming(String);

impl<'de> Deserialize<'de> for Arming {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let point = String::deserialize(deserializer)?;
        if !crash::is_armed() {
            crash::arm(point.clone(), Signal::SIGKILL);
        }
        Ok(Self(point))
    }
}

#[test]
fn a_loop_ends_quietly_only_if_its_sender_was_dropped_before_the_kill() {
    let _turn = one_at_a_time();
    for (point, is_dropped) in SENDERS {
        let (sender, receiver) = PicklingQueue::<u8>::new().unwrap().split();
        expect_kill(spawn((Arming(point.into()), sender), drop).unwrap());
        let end = receiver.into_iter().next();
        assert_eq!(matches!(end, Some(Err(GetError::SenderDied))), !is_dropped, "{point}");
    }
}

#[test]
fn the_tables_have_every_point_in_the_source() {
    let mut in_source = BTreeSet::new();
    for entry in walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src")) {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
        let calls = text.split(concat!("crash::", "point(\"")).skip(1);
        in_source.extend(calls.map(|call| call.split('"').next().unwrap().to_string()));
    }
    let points = TABLE.iter().flat_map(|(_, points)| *points).copied();
    let points = points.chain(broadcast::tests::crash_points()).chain(SENDERS.map(|it| it.0));
    let points = points.chain(crate::data::cache::tests::POINTS);
    assert_eq!(in_source, points.map(|point| point.trim_matches(['[', ']']).to_string()).collect());
}

#[test]
fn timeouts_hold_while_a_stopped_peer_has_a_lock() {
    const BRIEF: Duration = Duration::from_millis(20);
    let _turn = one_at_a_time();
    for transport in [Transport::Pipe, Transport::Ring] {
        let queue = PicklingQueue::<Message>::builder().transport(transport).build().unwrap();
        let while_stopped = |act, point, check: &dyn Fn()| {
            let peer = victim(&queue, act, point, Signal::SIGSTOP);
            await_stop(&peer);
            check();
            peer.kill().unwrap();
            expect_kill(peer);
        };
        let small = || Message::small(1);

        queue.put(small()).unwrap();
        while_stopped(Act::Put(Load::Small), "put: ticket written", &|| {
            assert!(matches!(queue.put_timeout(small(), BRIEF), Err(PutError::Busy)));
            assert!(queue.try_get().is_ok() && matches!(queue.try_get(), Err(GetError::Empty)));
            assert!(matches!(queue.get_timeout(BRIEF), Err(GetError::Timeout)));
        });

        queue.put(small()).unwrap();
        while_stopped(Act::Get(Load::Small), "get: message copied", &|| {
            assert!(matches!(queue.get_timeout(BRIEF), Err(GetError::Busy)));
            let start = Instant::now();
            assert!(
                matches!(queue.try_get(), Err(GetError::Busy)) && start.elapsed().as_secs() >= 1
            );
            queue.try_put(Message::new(2, Load::Tensor, &queue)).unwrap();
        });

        let spilled = Message {
            tensors: vec![Tensor::from_slice(&[3u8; 100], &[100]).unwrap(); 1000],
            ..small()
        };
        while_stopped(Act::Put(Load::Tensor), "allocate: room taken", &|| {
            assert!(matches!(queue.put_timeout(&spilled, BRIEF), Err(PutError::Busy)));
            assert!(TensorMut::empty_timeout::<u8>(&[1 << 20], BRIEF).is_err());
            assert_eq!([0; 2].map(|_| queue.get_timeout(PATIENCE).unwrap().check()), [1, 2]);
        });

        queue.put(small()).unwrap();
        while_stopped(Act::Get(Load::Small), "get: committed", &|| {
            assert!(matches!(queue.try_get(), Err(GetError::Empty)));
            assert!(matches!(queue.get_timeout(BRIEF), Err(GetError::Timeout)));
        });
        queue.put(small()).unwrap();
        assert!(queue.get().is_ok() && queue.stats().recoveries >= 4);
    }
}
