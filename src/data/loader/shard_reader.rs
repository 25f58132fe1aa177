//! One worker's shard of a stream, as numbered batches.
//!
//! Any batch can be asked for. The stream is replayed up to it if need be, which is how a worker
//! takes over from a dead one, and how an epoch is resumed.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

use super::batch::{Gathered, MadeBatch};
use super::checksum;
use crate::data::pipes::ShardUnlessMarked;
use crate::data::{Collate, Plan, Result, Source};
use crate::process::{catch, with_causes};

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
    /// The most samples that it may have, if losing any more of them to the quota is an error.
    pub limit: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ShardReply<B> {
    pub made: MadeBatch<B>,
    pub is_last: bool,
    /// How many of its samples came again, to fill the quota.
    pub repeats: usize,
    /// The checksums of the shard's batches before this one, and with it.
    pub sums: Option<(u64, u64)>,
}

impl<B> ShardReply<B> {
    fn failed(cause: String) -> Self {
        let made = MadeBatch { batch: Some(Err(cause)), bad: Vec::new() };
        Self { made, is_last: true, repeats: 0, sums: None }
    }
}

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
    sum: u64,
    /// Once the shard has run out short of its quota, how many samples it had when it last did.
    ran_out_at: Option<usize>,
}

impl<'a, S: Source> ShardReader<'a, S> {
    pub(super) fn new(source: &'a S) -> Self {
        Self { source, pass: None }
    }

    pub(super) fn make(&mut self, (spec, number): (ShardSpec, u64)) -> ShardReply<Batch<S>> {
        let pass = self.pass.take().filter(|pass| pass.spec == spec && pass.batches <= number);
        // An iterator that has panicked is in no state to go on.
        let made = catch(|| {
            let mut pass = pass.unwrap_or_else(|| ShardPass::new(self.source, spec));
            while pass.batches < number && !pass.is_over {
                pass.next_batch(self.source);
            }
            // The loader asks ahead, and so past the end, but never takes what lies there.
            let reply = (!pass.is_over).then(|| pass.next_batch(self.source));
            self.pass = Some(pass);
            reply.unwrap_or_else(|| past_the_end(spec, number))
        });
        made.unwrap_or_else(|panic| ShardReply::failed(format!("in shard {}, {panic}", spec.shard)))
    }
}

/// What a loader gets that has taken more batches than the shard now has.
fn past_the_end<B>(spec: ShardSpec, number: u64) -> ShardReply<B> {
    ShardReply::failed(format!(
        "shard {} has ended before the {number} batches that were taken from it; the state is of \
         another stream, or the stream does not repeat itself",
        spec.shard
    ))
}

fn stream<S: Source>(source: &S, spec: ShardSpec, shards: usize) -> Items<'_, S> {
    let plan = Plan::new().seeded(spec.seed, spec.epoch).shuffled(spec.shuffle);
    let plan = plan.sharded(spec.shard % shards, shards);
    Box::new(ShardUnlessMarked::new(source.stream(plan.clone()), &plan))
}

impl<'a, S: Source> ShardPass<'a, S> {
    fn new(source: &'a S, spec: ShardSpec) -> Self {
        let items = stream(source, spec, spec.shards);
        Self {
            spec,
            items,
            batches: 0,
            place: 0,
            good: 0,
            is_over: false,
            sum: 0,
            ran_out_at: None,
        }
    }

    fn next_batch(&mut self, source: &'a S) -> ShardReply<Batch<S>> {
        let ((samples, repeats), before) = (self.gather(source), self.sum);
        if self.is_over && self.is_too_long() {
            let (shard, limit) = (self.spec.shard, self.spec.limit.unwrap_or_default());
            return ShardReply::failed(format!(
                "shard {shard} has more than its share of {limit} samples, and the rest would be \
                 lost to keep the ranks in step; shard single samples, or call cut_long_shards"
            ));
        }
        let made = samples.finish();
        self.sum = checksum::after(made.batch.iter().flatten().next(), before);
        ShardReply { made, is_last: self.is_over, repeats, sums: Some((before, self.sum)) }
    }

    /// Whether the shard passes its limit. This reads past the quota, which `drop_last` may have lowered.
    fn is_too_long(&mut self) -> bool {
        let is_cut = self.spec.quota == Some(self.good) && self.ran_out_at.is_none();
        let Some(limit) = self.spec.limit.filter(|_| is_cut) else { return false };
        self.items.by_ref().flatten().nth(limit - self.good).is_some()
    }

    /// Also says how many of the samples came again.
    fn gather(&mut self, source: &'a S) -> (Gathered<S::Sample>, usize) {
        let ShardSpec { batch_size, drop_last, skips, quota, .. } = self.spec;
        let (mut samples, mut repeats) = (Gathered::new(Some(self.spec.shard)), 0);
        self.batches += 1;
        while samples.len() < batch_size && !self.is_over {
            let item = if quota == Some(self.good) { None } else { self.next_item(source) };
            let Some(item) = item else {
                self.is_over = true;
                break;
            };
            self.good += usize::from(item.is_ok());
            repeats += usize::from(self.ran_out_at.is_some());
            samples.add(self.place, item.map_err(with_causes));
            self.place += 1;
            if samples.has_bad() && !skips {
                samples.discard_good();
                break;
            }
        }
        if drop_last && samples.len() < batch_size {
            samples.discard_good();
        }
        (samples, repeats)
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

type Request = (ShardSpec, u64);

/// A reader on a thread of its own, for a loader with no workers. A stream need not be `Send`, and an
/// epoch must be.
pub(super) struct ReaderThread<S: Source> {
    /// Nothing asks it to drop its stream.
    requests: Option<Sender<Option<Request>>>,
    replies: Receiver<ShardReply<Batch<S>>>,
    thread: Option<JoinHandle<()>>,
}

impl<S: Source> ReaderThread<S> {
    pub(super) fn new(source: S) -> std::io::Result<Self> {
        let ((requests, asked), (answers, replies)) = (channel(), channel());
        let read = move || {
            let mut reader = ShardReader::new(&source);
            for request in asked {
                match request {
                    Some(request) => drop(answers.send(reader.make(request))),
                    None => reader.pass = None,
                }
            }
        };
        let thread =
            std::thread::Builder::new().name("stream".into()).stack_size(8 << 20).spawn(read)?;
        Ok(Self { requests: Some(requests), replies, thread: Some(thread) })
    }

    pub(super) fn make(&mut self, request: Request) -> ShardReply<Batch<S>> {
        self.ask(Some(request));
        self.replies.recv().unwrap_or_else(|_| ShardReply::failed("its stream panicked".into()))
    }

    /// Drops the stream that is being read.
    pub(super) fn rewind(&mut self) {
        self.ask(None);
    }

    fn ask(&self, request: Option<Request>) {
        // If the thread is gone, so are its replies.
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }
}

impl<S: Source> Drop for ReaderThread<S> {
    fn drop(&mut self) {
        self.requests = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
