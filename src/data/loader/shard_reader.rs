//! One worker's shard of a stream, as numbered batches.
//!
//! Any batch can be asked for. The stream is replayed up to it if need be, which is how a worker
//! takes over from a dead one, and how an epoch is resumed.

use serde::{Deserialize, Serialize};

use super::batch::{Gathered, MadeBatch};
use crate::data::pipes::ShardUnlessMarked;
use crate::data::{Collate, Plan, Result, Source};
use crate::process::catch;

pub(super) type Batch<S> = <<S as Source>::Sample as Collate>::Batch;

/// All that decides a shard's batches.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ShardSpec {
    pub seed: u64,
    pub epoch: u64,
    pub shuffle: bool,
    pub shard: usize,
    pub shards: usize,
    pub batch_size: usize,
    pub drop_last: bool,
    pub skips: bool,
    /// Exactly how many samples it must give, if all shards must give the same.
    pub quota: Option<usize>,
}

/// A batch, and whether it is the shard's last.
pub(super) type ShardReply<S> = (MadeBatch<Batch<S>>, bool);

type Items<'a, S> = Box<dyn Iterator<Item = Result<<S as Source>::Sample>> + 'a>;

pub(super) struct ShardReader<'a, S: Source> {
    source: &'a S,
    pass: Option<ShardPass<'a, S>>,
}

struct ShardPass<'a, S: Source> {
    spec: ShardSpec,
    items: Items<'a, S>,
    /// The batches, the items and the good samples that are behind it.
    batches: u64,
    place: usize,
    good: usize,
    is_over: bool,
    /// Once the shard has run out short of its quota, how many samples it had when it last did.
    ran_out_at: Option<usize>,
}

impl<'a, S: Source> ShardReader<'a, S> {
    pub(super) fn new(source: &'a S) -> Self {
        Self { source, pass: None }
    }

    pub(super) fn make(&mut self, (spec, number): (ShardSpec, u64)) -> ShardReply<S> {
        let pass = self.pass.take().filter(|pass| pass.spec == spec && pass.batches <= number);
        // An iterator that has panicked is in no state to go on.
        let made = catch(|| {
            let mut pass = pass.unwrap_or_else(|| ShardPass::new(self.source, spec));
            while pass.batches < number && !pass.is_over {
                pass.gather(self.source);
            }
            (pass.gather(self.source).finish(), self.pass.insert(pass).is_over)
        });
        made.unwrap_or_else(|panic| {
            let cause = format!("in shard {}, {panic}", spec.shard);
            (MadeBatch { batch: Some(Err(cause)), bad: Vec::new() }, true)
        })
    }
}

fn stream<S: Source>(source: &S, spec: ShardSpec, shards: usize) -> Items<'_, S> {
    let plan = Plan::new().seeded(spec.seed, spec.epoch).shuffled(spec.shuffle);
    let plan = plan.sharded(spec.shard % shards, shards);
    Box::new(ShardUnlessMarked::new(source.stream(plan.clone()), &plan))
}

impl<'a, S: Source> ShardPass<'a, S> {
    fn new(source: &'a S, spec: ShardSpec) -> Self {
        let items = stream(source, spec, spec.shards);
        Self { spec, items, batches: 0, place: 0, good: 0, is_over: false, ran_out_at: None }
    }

    fn gather(&mut self, source: &'a S) -> Gathered<S::Sample> {
        let ShardSpec { batch_size, drop_last, skips, quota, .. } = self.spec;
        let mut samples = Gathered::new(Some(self.spec.shard));
        self.batches += 1;
        while samples.len() < batch_size && !self.is_over {
            let item = if quota == Some(self.good) { None } else { self.next_item(source) };
            let Some(item) = item else {
                self.is_over = true;
                break;
            };
            self.good += usize::from(item.is_ok());
            samples.add(self.place, item.map_err(|error| error.to_string()));
            self.place += 1;
            if samples.has_bad() && !skips {
                samples.discard_good();
                break;
            }
        }
        if drop_last && samples.len() < batch_size {
            samples.discard_good();
        }
        samples
    }

    /// A shard that is short of its quota starts again. One with nothing borrows from the others.
    fn next_item(&mut self, source: &'a S) -> Option<Result<S::Sample>> {
        let mut has_borrowed = false;
        loop {
            // An error that comes round again has been reported, here or by another shard.
            let is_repeat = self.ran_out_at.is_some();
            let item = self.items.find(|item| item.is_ok() || !is_repeat);
            if item.is_some() || self.spec.quota.is_none() || has_borrowed {
                return item;
            }
            has_borrowed = self.ran_out_at.replace(self.good).unwrap_or(0) == self.good;
            self.items = stream(source, self.spec, if has_borrowed { 1 } else { self.spec.shards });
        }
    }
}
