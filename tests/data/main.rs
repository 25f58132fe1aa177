//! Data pipes, and the loader with real workers that really die.

#[path = "../common/mod.rs"]
mod common;

mod both;
mod cached;
mod collate;
mod indexed;
mod pipes;
mod resume;
mod samplers;
#[cfg(feature = "files")]
mod shards;
mod streaming;

use std::process::Stdio;

use pickling_queue::data::{
    self, DataLoader, Dataset, LoaderBuilder, LoaderError, Pipe, Plan, Rng, Source,
};
use pickling_queue::{PicklingQueue, Tensor};
use serde::{Deserialize, Serialize};

pickling_queue::init_tests!();

/// A sample's number, and a random draw.
type Drawn = (i64, u64);
type Batch = (Tensor, Tensor);

#[derive(Clone, Serialize, Deserialize)]
enum Fault {
    Error,
    Panic,
    Kill,
    Hang,
    /// Kills its worker once for each message on the queue.
    KillWhile(PicklingQueue<()>),
    /// Waits for a message.
    Wait(PicklingQueue<()>),
}

/// The numbers up to `len`, as a dataset or as a stream.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Numbers {
    len: usize,
    faults: Vec<(usize, Fault)>,
}

fn numbers(len: usize) -> Numbers {
    Numbers { len, faults: Vec::new() }
}

impl Numbers {
    fn with(mut self, fault: Fault, at: impl IntoIterator<Item = usize>) -> Self {
        self.faults.extend(at.into_iter().map(|index| (index, fault.clone())));
        self
    }
}

impl Dataset for Numbers {
    type Sample = Drawn;

    fn len(&self) -> usize {
        self.len
    }

    fn get(&self, index: usize, rng: &mut Rng) -> data::Result<Drawn> {
        let drawn = (index as i64, rng.bits());
        match self.faults.iter().find(|(at, _)| *at == index).map(|(_, fault)| fault) {
            Some(Fault::Error) => return Err(format!("{index} is damaged").into()),
            Some(Fault::Panic) => std::panic::resume_unwind(Box::new("out of bounds")),
            Some(Fault::Kill) => common::kill_self(),
            Some(Fault::Hang) => common::hang(),
            Some(Fault::KillWhile(lives)) if lives.try_get().is_ok() => common::kill_self(),
            Some(Fault::Wait(gate)) => gate.get()?,
            _ => {}
        }
        Ok(drawn)
    }
}

impl Source for Numbers {
    type Sample = Drawn;

    fn stream(&self, plan: Plan) -> impl Iterator<Item = data::Result<Drawn>> {
        let mut rng = plan.rng();
        let indices = (0..self.len).shuffle(&plan, 8).shard(&plan).shuffle(&plan, 4);
        indices.map(move |index| self.get(index, &mut rng))
    }

    fn len(&mut self) -> usize {
        self.len
    }
}

fn builder(batch_size: usize) -> LoaderBuilder {
    let quiet = DataLoader::builder().spawn_with(|process| process.stderr(Stdio::null()));
    quiet.rank(0, 1).workers(2).batch_size(batch_size)
}

fn unpack(batch: Result<Batch, LoaderError>) -> Vec<Drawn> {
    let (numbers, draws) = batch.unwrap();
    numbers.to_vec().unwrap().into_iter().zip(draws.to_vec().unwrap()).collect()
}

fn epoch(loader: &mut DataLoader<Batch>, epoch: u64) -> Vec<Vec<Drawn>> {
    loader.epoch(epoch).map(unpack).collect()
}

fn ids(batches: &[Vec<Drawn>]) -> Vec<Vec<i64>> {
    batches.iter().map(|batch| batch.iter().map(|sample| sample.0).collect()).collect()
}

fn sorted_ids(batches: &[Vec<Drawn>]) -> Vec<i64> {
    let mut all = ids(batches).concat();
    all.sort_unstable();
    all
}

fn lives(count: usize) -> PicklingQueue<()> {
    let queue = PicklingQueue::new().unwrap();
    queue.put_many(vec![(); count]).unwrap();
    queue
}

/// Builds a loader of either kind.
type Kind = fn(LoaderBuilder, Numbers) -> DataLoader<Batch>;

const INDEXED: Kind = |builder, numbers| builder.build(numbers).unwrap();
const STREAMING: Kind = |builder, numbers| builder.build_streaming(numbers).unwrap();
