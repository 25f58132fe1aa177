//! The storm on a queue, which accounts for every message.
//!
//! Each producer numbers its messages, and records a number once `put` has returned. Each consumer
//! checks a message and records that it has it. The records lie in shared tensors, so they outlive
//! their writers. What a kill may lose is known exactly: the one message that a producer had not
//! finished putting, or that a consumer had taken and not yet recorded.
//!
//! Meanwhile workers are stopped and continued. Consumers keep tensors, check them again much later,
//! and fork children that check them too. The parent holds thousands throughout.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal};
use nix::unistd::ForkResult;
use pickling_queue::{PicklingQueue, SharedTensor, Tensor, Transport, spawn};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::message::{Body, Message};
use crate::{Outcome, PATIENCE, atomics, kill, signal};

pub const PRODUCERS: usize = 3;
/// Enough that they sleep in turn.
pub const CONSUMERS: usize = 4;
/// The tensors that the parent holds, and the most that a consumer keeps.
const HELD: usize = 4000;
/// A consumer forks after this many messages.
const FORK_EVERY: u64 = 200;
/// The most messages from one producer. One that gets this far waits to be killed.
const RUN: usize = 1 << 13;

#[derive(Clone, Serialize, Deserialize)]
struct Records {
    /// For each producer, how many of its puts have returned.
    put: SharedTensor,
    /// For each producer's each message, how often it was received.
    got: SharedTensor,
    /// For each consumer's place, how many messages were received there.
    progress: SharedTensor,
    /// How many forked children found their tensors as they had been, and how many did not.
    verdicts: SharedTensor,
}

impl Records {
    fn put(&self) -> &[AtomicU64] {
        atomics(&self.put, self.put.as_ptr::<u64>().unwrap().cast())
    }

    fn got(&self, producer: usize) -> &[AtomicU8] {
        &atomics(&self.got, self.got.as_ptr::<u8>().unwrap().cast())[producer * RUN..][..RUN]
    }

    fn progress(&self) -> &[AtomicU64] {
        atomics(&self.progress, self.progress.as_ptr::<u64>().unwrap().cast())
    }

    fn verdicts(&self) -> &[AtomicU64] {
        atomics(&self.verdicts, self.verdicts.as_ptr::<u64>().unwrap().cast())
    }

    fn received(&self) -> u64 {
        self.progress().iter().map(|count| count.load(SeqCst)).sum()
    }
}

fn produce((queue, records, producer, seed): (PicklingQueue<Message>, Records, usize, u64)) {
    let (mut random, (_, passenger)) =
        (StdRng::seed_from_u64(seed), PicklingQueue::new().unwrap().split());
    for number in 0..RUN {
        let body = Body::random(&mut random, Some(&passenger));
        queue.put(Message { producer, number, checksum: body.checksum(), body }).unwrap();
        records.put()[producer].store(number as u64 + 1, SeqCst);
    }
    sleep(Duration::MAX);
}

/// Tensors, each with the byte that it was filled with.
#[derive(Default)]
struct Kept(VecDeque<(u8, Tensor)>);

impl Kept {
    fn is_intact(&(byte, ref tensor): &(u8, Tensor)) -> bool {
        tensor.as_bytes().unwrap().iter().step_by(509).all(|&found| found == byte)
    }

    fn add(&mut self, tensor: Tensor) {
        if self.0.len() == HELD {
            assert!(Self::is_intact(&self.0.pop_front().unwrap()), "a kept tensor changed");
        }
        self.0.push_back((tensor.as_bytes().unwrap()[0], tensor));
    }

    /// Leaves the tensors to a child, which checks them once this process may have been killed.
    #[allow(unsafe_code)]
    fn fork(&mut self, records: &Records) {
        // SAFETY: no handler is installed. Children then need not be waited for.
        unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigIgn) }.unwrap();
        // SAFETY: the child only reads memory, and ends.
        if matches!(unsafe { nix::unistd::fork() }, Ok(ForkResult::Child)) {
            sleep(Duration::from_millis(10));
            records.verdicts()[usize::from(!self.0.iter().all(Self::is_intact))]
                .fetch_add(1, SeqCst);
            signal(std::process::id(), Signal::SIGKILL);
        }
        self.0.truncate(self.0.len() * 3 / 4);
    }
}

fn consume((queue, records, place): (PicklingQueue<Message>, Records, usize)) {
    let (mut last, mut kept) = (std::collections::HashMap::new(), Kept::default());
    loop {
        let Message { producer, number, checksum, body } = match queue.get() {
            Err(pickling_queue::GetError::Shutdown) => return,
            message => message.unwrap(),
        };
        records.got(producer)[number].fetch_add(1, SeqCst);
        assert_eq!(body.checksum(), checksum, "a message was torn");
        assert!(last.insert(producer, number) < Some(number), "a message came out of order");
        if let Body::Tensors(tensors) = body {
            tensors.into_iter().for_each(|tensor| kept.add(tensor));
        }
        if records.progress()[place].fetch_add(1, SeqCst).is_multiple_of(FORK_EVERY) {
            kept.fork(&records);
        }
    }
}

/// Kills those in the first `targets` places, which are the producers' and then the consumers'.
pub fn storm(
    transport: Transport,
    kills: usize,
    targets: usize,
    random: &mut StdRng,
) -> Outcome<()> {
    let queue = PicklingQueue::<Message>::builder().transport(transport).capacity(24).build()?;
    let records = Records {
        put: SharedTensor::zeros::<u64>(&[kills + PRODUCERS])?,
        got: SharedTensor::zeros::<u8>(&[kills + PRODUCERS, RUN])?,
        progress: SharedTensor::zeros::<u64>(&[CONSUMERS])?,
        verdicts: SharedTensor::zeros::<u64>(&[2])?,
    };
    // A queue keeps the largest ring that it has needed, so it is grown to that first.
    let filler =
        || Message { producer: 0, number: 0, checksum: 0, body: Body::Inline("x".repeat(16_000)) };
    for _ in 0..8 {
        queue.put_many((0..24).map(|_| filler()))?;
        queue.get_many(&mut Vec::new(), 24)?;
    }
    let at_start = queue.stats().bytes_in_use;
    let mut held = Kept::default();
    let mut hold_another = |random: &mut StdRng| {
        let len = random.random_range(8192..20_000);
        held.add(Tensor::from_slice(&vec![random.random::<u8>(); len], &[len]).unwrap());
    };
    (0..HELD).for_each(|_| hold_another(random));

    let (mut started, mut consumers_killed) = (0, 0);
    let mut start = |place: usize, seed: u64| match place.checked_sub(PRODUCERS) {
        Some(place) => spawn((queue.clone(), records.clone(), place), consume),
        None => {
            started += 1;
            spawn((queue.clone(), records.clone(), started - 1, seed), produce)
        }
    };
    let places = 0..PRODUCERS + CONSUMERS;
    let mut workers =
        places.map(|place| start(place, random.random())).collect::<Result<Vec<_>, _>>()?;
    let (mut slowest, mut stops) = (Duration::ZERO, 0);
    for _ in 0..kills {
        sleep(Duration::from_micros(random.random_range(0..4000)));
        hold_another(random);
        // It stays stopped over the kill, and may be the one that is killed.
        if random.random_bool(0.25) {
            signal(workers[random.random_range(0..workers.len())].pid(), Signal::SIGSTOP);
            sleep(Duration::from_micros(random.random_range(0..4000)));
            stops += 1;
        }
        let place = random.random_range(0..targets);
        consumers_killed += usize::from(place >= PRODUCERS);
        kill(workers.remove(place))?;
        let (killed, before) = (Instant::now(), records.received());
        // It may have the arena's lock, which starting a worker needs.
        workers.iter().for_each(|worker| signal(worker.pid(), Signal::SIGCONT));
        workers.insert(place, start(place, random.random())?);
        // More than can have been waiting, so both sides have moved since the kill.
        while records.received() < before + 24 + CONSUMERS as u64 + 1 {
            if killed.elapsed() > PATIENCE {
                return Err(format!("the queue is stuck: {:?}", queue.stats()).into());
            }
            sleep(Duration::from_micros(100));
        }
        slowest = slowest.max(killed.elapsed());
    }

    let consumers = workers.split_off(PRODUCERS);
    workers.into_iter().try_for_each(kill)?;
    queue.shutdown()?;
    consumers.into_iter().try_for_each(|mut consumer| consumer.join_timeout(PATIENCE))?;

    let (mut put, mut lost) = (0, 0);
    for producer in 0..started {
        let returned = records.put()[producer].load(SeqCst) as usize;
        put += returned;
        for (number, count) in records.got(producer).iter().enumerate() {
            match count.load(SeqCst) {
                0 => lost += usize::from(number < returned),
                1 if number <= returned => {}
                count => {
                    return Err(format!("message {number} of {producer} came {count} times").into());
                }
            }
        }
    }
    let is_intact = held.0.iter().all(Kept::is_intact);
    drop(held);
    // The last forked children are about to end.
    let end = Instant::now() + PATIENCE;
    while queue.stats().processes > 1 && Instant::now() < end {
        sleep(Duration::from_millis(1));
    }
    let (stats, [forks, spoilt]) =
        (queue.stats(), [0, 1].map(|at| records.verdicts()[at].load(SeqCst)));
    if !is_intact || spoilt > 0 {
        return Err(
            format!("held tensors changed, in {spoilt} forked children or in the parent").into()
        );
    }
    println!(
        "{transport:?}: {kills} kills, {stops} stops, {forks} forks, {put} messages, {} locks recovered, {lost} lost in the hands \
         of {consumers_killed} killed consumers, slowest restart {slowest:.0?}, {at_start} bytes in \
         use before and {} after",
        stats.recoveries, stats.bytes_in_use,
    );
    if lost > consumers_killed || stats.bytes_in_use != at_start || stats.processes != 1 {
        return Err(format!("a promise was broken: {stats:?}").into());
    }
    Ok(())
}
