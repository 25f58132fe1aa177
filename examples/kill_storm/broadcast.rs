//! The storm on a broadcast.
//!
//! Each subscriber checks every message, and that it sees each publisher's in order. Unless the
//! broadcast overwrites, it must see them with no gap, and the parent, which subscribes throughout,
//! must get every message whose `put` returned.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use pickling_queue::{Broadcast, SharedTensor, Subscriber, spawn};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::message::{Body, Message};
use crate::{Outcome, PATIENCE, atomics, kill, signal};

const PUBLISHERS: usize = 2;
const SUBSCRIBERS: usize = 4;
const CAPACITY: usize = 8;

fn counts(tensor: &SharedTensor) -> &[AtomicU64] {
    atomics(tensor, tensor.as_ptr::<u64>().unwrap().cast())
}

fn publish((broadcast, returned, producer, seed): (Broadcast<Message>, SharedTensor, usize, u64)) {
    let mut random = StdRng::seed_from_u64(seed);
    for number in 0.. {
        let body = Body::random(&mut random, None);
        broadcast.put(Message { producer, number, checksum: body.checksum(), body }).unwrap();
        counts(&returned)[producer].store(number as u64 + 1, SeqCst);
    }
}

/// Reads until the shutdown. Returns the number of each publisher's last message.
fn listen(
    subscriber: &Subscriber<Message>,
    may_skip: bool,
    progress: &AtomicU64,
) -> HashMap<usize, usize> {
    let mut last = HashMap::new();
    for message in subscriber.iter() {
        let Message { producer, number, checksum, body } = message.unwrap();
        assert_eq!(body.checksum(), checksum, "a message was torn");
        let follows = |before| if may_skip { before < number } else { before + 1 == number };
        assert!(
            last.insert(producer, number).is_none_or(follows),
            "a message was lost or repeated"
        );
        progress.fetch_add(1, SeqCst);
    }
    assert!(may_skip || subscriber.missed() == 0, "a message was skipped");
    last
}

fn subscribe(
    (broadcast, may_skip, progress, place): (Broadcast<Message>, bool, SharedTensor, usize),
) {
    listen(&broadcast.subscribe_late().unwrap(), may_skip, &counts(&progress)[place]);
}

pub fn storm(overwrite: bool, kills: usize, random: &mut StdRng) -> Outcome<()> {
    let returned = SharedTensor::zeros::<u64>(&[kills + PUBLISHERS])?;
    let progress = SharedTensor::zeros::<u64>(&[SUBSCRIBERS + 1])?;
    let at_start = pickling_queue::stats()?.bytes_in_use;
    let broadcast = Broadcast::<Message>::builder(CAPACITY).overwrite(overwrite).build()?;
    let (own, shared) = (broadcast.subscribe()?, progress.clone());
    let witness = thread::spawn(move || listen(&own, overwrite, &counts(&shared)[SUBSCRIBERS]));

    let mut started = 0;
    let mut start = |place: usize, seed: u64| match place.checked_sub(PUBLISHERS) {
        Some(place) => spawn((broadcast.clone(), overwrite, progress.clone(), place), subscribe),
        None => {
            started += 1;
            spawn((broadcast.clone(), returned.clone(), started - 1, seed), publish)
        }
    };
    let places = 0..PUBLISHERS + SUBSCRIBERS;
    let mut workers =
        places.map(|place| start(place, random.random())).collect::<Result<Vec<_>, _>>()?;
    let (mut slowest, mut stops) = (Duration::ZERO, 0);
    for _ in 0..kills {
        if random.random_bool(0.25) {
            signal(workers[random.random_range(0..workers.len())].pid(), Signal::SIGSTOP);
            stops += 1;
        }
        sleep(Duration::from_micros(random.random_range(0..4000)));
        let place = random.random_range(0..workers.len());
        kill(workers.remove(place))?;
        let killed = Instant::now();
        let before = Vec::from_iter(counts(&progress).iter().map(|count| count.load(SeqCst)));
        workers.iter().for_each(|worker| signal(worker.pid(), Signal::SIGCONT));
        workers.insert(place, start(place, random.random())?);
        // More than can have been kept, so every subscriber has got new ones since the kill.
        let is_behind =
            |(now, before): (&AtomicU64, &u64)| now.load(SeqCst) < before + CAPACITY as u64 + 2;
        while counts(&progress).iter().zip(&before).any(is_behind) {
            if killed.elapsed() > PATIENCE {
                return Err("the broadcast is stuck".into());
            }
            sleep(Duration::from_micros(100));
        }
        slowest = slowest.max(killed.elapsed());
    }

    let subscribers = workers.split_off(PUBLISHERS);
    workers.into_iter().try_for_each(kill)?;
    broadcast.shutdown()?;
    subscribers.into_iter().try_for_each(|mut subscriber| subscriber.join_timeout(PATIENCE))?;
    let last = witness.join().map_err(|_| "the parent's subscriber failed a check")?;
    drop(broadcast);

    let mut put = 0;
    for (publisher, returned) in counts(&returned).iter().enumerate() {
        let (returned, got) =
            (returned.load(SeqCst), last.get(&publisher).map_or(0, |&n| n as u64 + 1));
        if got > returned + 1 || (got < returned && !overwrite) {
            return Err(format!("publisher {publisher} put {returned}, and {got} came").into());
        }
        put += returned;
    }
    let at_end = pickling_queue::stats()?.bytes_in_use;
    println!(
        "{}: {kills} kills, {stops} stops, {put} messages, slowest restart {slowest:.0?}, {at_start} \
         bytes in use before and {at_end} after",
        if overwrite { "Broadcast that overwrites" } else { "Broadcast" },
    );
    if at_end == at_start { Ok(()) } else { Err("memory was left in use".into()) }
}
