//! The storm on a pipeline's end: a loop ends quietly only if every sender was dropped.
//!
//! Each stage sends a known count of messages, drops its sender, and records that it has. Some are
//! killed, at any moment from their start to their exit.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use pickling_queue::{GetError, PicklingQueue, Sender, SharedTensor, Transport, spawn};
use rand::Rng;
use rand::rngs::StdRng;

use crate::{Outcome, atomics};

const STAGES: usize = 2;
const MESSAGES: usize = 100;

fn flags(tensor: &SharedTensor) -> &[AtomicU8] {
    atomics(tensor, tensor.as_ptr::<u8>().unwrap().cast())
}

fn stage((sender, have_dropped, place): (Sender<usize>, SharedTensor, usize)) {
    (0..MESSAGES).for_each(|number| sender.send(number).unwrap());
    drop(sender);
    flags(&have_dropped)[place].store(1, SeqCst);
    sleep(Duration::from_millis(1));
}

pub fn storm(kills: usize, random: &mut StdRng) -> Outcome<()> {
    let mut failed = 0;
    for round in 0..kills {
        let transport = [Transport::Pipe, Transport::Ring][round % 2];
        let (sender, receiver) = PicklingQueue::builder().transport(transport).build()?.split();
        let have_dropped = SharedTensor::zeros::<u8>(&[STAGES])?;
        let start = |place| spawn((sender.clone(), have_dropped.clone(), place), stage);
        let stages = (0..STAGES).map(start).collect::<Result<Vec<_>, _>>()?;
        drop(sender);
        sleep(Duration::from_micros(1 << random.random_range(0..15)));
        stages[random.random_range(0..STAGES)].kill()?;

        let (got, errors): (Vec<_>, Vec<_>) = receiver.iter().partition(Result::is_ok);
        stages.into_iter().for_each(|stage| drop(stage.join()));
        let have_all_dropped = flags(&have_dropped).iter().all(|flag| flag.load(SeqCst) == 1);
        match errors[..] {
            [] if got.len() == STAGES * MESSAGES => {}
            [Err(GetError::SenderDied)] if !have_all_dropped => failed += 1,
            _ => return Err(format!("a loop ended with {errors:?} after {}", got.len()).into()),
        }
    }
    println!("Pipeline: {kills} kills, of which {failed} came before the sender was dropped");
    Ok(())
}
