//! One worker's shard of a stream, as numbered batches.
//!
//! Any batch can be asked for. The stream is replayed up to it if need be, which is how a worker
//! takes over from a dead one, and how an epoch is resumed.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

use super::batch::{Gathered, MadeBatch};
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
            // The loader asks ahead, and so past the end, but never takes what lies there.
            let made = if pass.is_over {
                past_the_end(spec, number)
            } else {
                pass.gather(self.source).finish()
            };
            (made, self.pass.insert(pass).is_over)
        });
        made.unwrap_or_else(|panic| {
            let cause = format!("in shard {}, {panic}", spec.shard);
            (MadeBatch { batch: Some(Err(cause)), bad: Vec::new() }, true)
        })
    }
}

/// What a loader gets that has taken more batches than the shard now has.
fn past_the_end<B>(spec: ShardSpec, number: u64) -> MadeBatch<B> {
    let cause = format!(
        "shard {} has ended before the {number} batches that were taken from it; the state is of \
         another stream, or the stream does not repeat itself",
        spec.shard
    );
    MadeBatch { batch: Some(Err(cause)), bad: Vec::new() }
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

type Request = (ShardSpec, u64);

/// A reader on a thread of its own, for a loader with no workers. A stream need not be `Send`, and an
/// epoch must be.
pub(super) struct ReaderThread<S: Source> {
    /// Nothing asks it to drop its stream.
    requests: Option<Sender<Option<Request>>>,
    replies: Receiver<ShardReply<S>>,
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

    pub(super) fn make(&mut self, request: Request) -> ShardReply<S> {
        self.ask(Some(request));
        let lost = |_| {
            (MadeBatch { batch: Some(Err("its stream panicked".into())), bad: Vec::new() }, true)
        };
        self.replies.recv().unwrap_or_else(lost)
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
