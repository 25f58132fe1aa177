//! Loading a stream. Each worker reads [one shard](super::shard_reader), and so has its own pool.

use std::collections::BTreeMap;

use super::engine::{Engine, Run};
use super::error::describe;
use super::options::Options;
use super::shard_reader::{Batch, ReaderThread, ShardReader, ShardReply, ShardSpec};
use super::state::{EpochProgress, Sharding, digest};
use super::workers::{BatchMaker, EpochJobs, WorkerPools};
use super::{LoaderError, Report, State};
use crate::data::Source;
use crate::pickle::ReducerSet;
use crate::process::{JobError, PoolBuilder, SpawnError};

type Reply<S> = ShardReply<Batch<S>>;

type Job = (ShardSpec, u64);
type Outcome<S> = Result<ShardReply<Batch<S>>, JobError<Job>>;

pub(super) struct Streaming<S: Source, R> {
    maker: BatchMaker<ReaderThread<S>, WorkerPools<Job, Reply<S>, R>>,
    /// How many samples the shards have together, if all must give the same number.
    len: Option<usize>,
    /// Of the source's name.
    origin: u64,
    options: Options,
}

impl<S: Source, R: ReducerSet> Streaming<S, R> {
    pub(super) fn new(
        mut source: S,
        options: Options,
        pool: PoolBuilder<R>,
    ) -> Result<Self, LoaderError> {
        let len = options.has_equal_steps().then(|| source.len());
        let origin = digest(source.stream_name().bytes().map(u64::from));
        if options.workers == 0 {
            let reader = ReaderThread::new(source).map_err(SpawnError::Io)?;
            return Ok(Self { maker: BatchMaker::InProcess(reader), len, origin, options });
        }
        let pool = pool.workers(1).backlog(options.prefetch.saturating_mul(2));
        // A worker has its source until it exits, and its stream borrows from it.
        let setup = |source: S| Ok(ShardReader::new(&*Box::leak(Box::new(source))));
        let workers = WorkerPools::new(
            pool,
            options.workers,
            options.keeps_workers,
            &source,
            setup,
            ShardReader::make,
        )?;
        Ok(Self { maker: BatchMaker::Workers(workers), len, origin, options })
    }

    /// A shard's equal share of the samples, rounded up.
    fn share(&self) -> Option<usize> {
        Some(self.len?.div_ceil(self.options.shards()))
    }

    /// How many samples each shard gives.
    fn quota(&self) -> Option<usize> {
        let (shards, size) = (self.options.shards(), self.options.batch_size);
        if self.options.drop_last { Some(self.len? / shards / size * size) } else { self.share() }
    }
}

impl<S: Source, R: ReducerSet> Engine<Batch<S>> for Streaming<S, R> {
    fn fresh(&self) -> EpochProgress {
        EpochProgress::Stream { taken: Vec::new(), turn: 0, only_for: None }
    }

    fn check(&self, state: &State) -> Result<(), String> {
        let (origin, EpochProgress::Stream { taken, turn, only_for }) = state.progress.parts()
        else {
            return Err("the state is of an indexed dataset, and this is a stream".into());
        };
        if origin.is_some_and(|origin| origin != self.origin) {
            return Err(
                "the state is of another stream; Source::stream_name tells them apart".into()
            );
        }
        let (theirs, ours) = (taken.len(), self.options.local_shards());
        if (theirs != ours && theirs != 0) || *turn >= ours {
            return Err(format!(
                "the stream was read by {theirs} workers, and this loader has {ours}"
            ));
        }
        only_for.map_or(Ok(()), |seat| self.options.check(seat))
    }

    fn is_over(&self, progress: &EpochProgress) -> bool {
        let (_, EpochProgress::Stream { taken, .. }) = progress.parts() else { return false };
        let has_quota = |taken: u64| {
            self.quota().is_some_and(|it| taken as usize * self.options.batch_size >= it)
        };
        !taken.is_empty() && taken.iter().all(|&taken| taken == ENDED || has_quota(taken))
    }

    fn steps(&self) -> Option<usize> {
        self.quota()?.div_ceil(self.options.batch_size).checked_mul(self.options.local_shards())
    }

    fn begin(&mut self, state: &State) -> Result<Box<dyn Run<Batch<S>> + '_>, LoaderError> {
        let (_, EpochProgress::Stream { taken, turn, .. }) = state.progress.parts() else {
            unreachable!("it is fresh or checked")
        };
        let Options { rank, ranks, batch_size, drop_last, skips, .. } = self.options;
        let (&State { seed, epoch, shuffle, .. }, shards) = (state, self.options.shards());
        let progress = |worker: usize| {
            // The ranks come first, so that a short stream is spread evenly over them.
            let (shard, quota) = (worker * ranks + rank, self.quota());
            let spec = ShardSpec {
                seed,
                epoch,
                shuffle,
                shard,
                shards,
                batch_size,
                drop_last,
                skips,
                quota,
                limit: self.share().filter(|_| !self.options.cuts_long_shards),
            };
            let taken = taken.get(worker).copied().unwrap_or(0);
            let sum = state.progress.sum(rank, worker);
            ShardProgress { spec, taken, sum, submitted: taken, ready: BTreeMap::new() }
        };
        let mut run = StreamRun {
            shards: (0..self.options.local_shards()).map(progress).collect(),
            turn: *turn,
            origin: self.origin,
            options: self.options,
            maker: match &mut self.maker {
                BatchMaker::InProcess(reader) => BatchMaker::InProcess(reader),
                BatchMaker::Workers(workers) => BatchMaker::Workers(workers.begin_epoch()?),
            },
        };
        (0..run.shards.len()).for_each(|worker| run.prefetch(worker));
        Ok(Box::new(run))
    }
}

/// What `taken` is for a shard that has ended. It suits formats whose integers are floats.
const ENDED: u64 = 1 << 53;

/// The parent's view of a shard.
struct ShardProgress<S: Source> {
    spec: ShardSpec,
    taken: u64,
    /// The checksum of those batches, if it is known.
    sum: Option<u64>,
    submitted: u64,
    ready: BTreeMap<u64, Outcome<S>>,
}

struct StreamRun<'a, S: Source, R> {
    maker: BatchMaker<&'a mut ReaderThread<S>, EpochJobs<'a, Job, Reply<S>, R>>,
    shards: Vec<ShardProgress<S>>,
    turn: usize,
    origin: u64,
    options: Options,
}

impl<S: Source, R> Drop for StreamRun<'_, S, R> {
    fn drop(&mut self) {
        if let BatchMaker::InProcess(reader) = &mut self.maker {
            reader.rewind();
        }
    }
}

impl<S: Source, R: ReducerSet> StreamRun<'_, S, R> {
    fn prefetch(&mut self, worker: usize) {
        let (BatchMaker::Workers(jobs), count) = (&self.maker, self.shards.len() as u64) else {
            return;
        };
        let progress = &mut self.shards[worker];
        while progress.taken < ENDED
            && progress.submitted - progress.taken < self.options.prefetch as u64
        {
            let number = progress.submitted.wrapping_mul(count).wrapping_add(worker as u64);
            jobs.submit(worker, number, (progress.spec, progress.submitted));
            progress.submitted += 1;
        }
    }

    /// The next batch of the shard whose turn it is, or of any if order does not matter.
    fn next_reply(&mut self) -> Option<(usize, Outcome<S>)> {
        let count = self.shards.len();
        let in_turn = (self.turn..count).chain(0..self.turn);
        let open = in_turn.filter(|&worker| self.shards[worker].taken < ENDED);
        let open: Vec<usize> = open.take(if self.options.is_ordered { 1 } else { count }).collect();
        let first = *open.first()?;
        let jobs = match &mut self.maker {
            BatchMaker::InProcess(reader) => {
                return Some((
                    first,
                    Ok(reader.make((self.shards[first].spec, self.shards[first].taken))),
                ));
            }
            BatchMaker::Workers(jobs) => jobs,
        };
        loop {
            for &worker in &open {
                let progress = &mut self.shards[worker];
                if let Some(reply) = progress.ready.remove(&progress.taken) {
                    return Some((worker, reply));
                }
            }
            let (number, reply) = jobs.wait();
            self.shards[number as usize % count].ready.insert(number / count as u64, reply);
        }
    }
}

impl<S: Source, R: ReducerSet> Run<Batch<S>> for StreamRun<'_, S, R> {
    fn next(&mut self, report: &mut Report) -> Result<Option<Batch<S>>, LoaderError> {
        while let Some((worker, reply)) = self.next_reply() {
            let progress = &mut self.shards[worker];
            let failed = |error| format!("in shard {}, {}", progress.spec.shard, describe(&error));
            let ShardReply { made, is_last, repeats, sums } =
                reply.map_err(failed).map_err(LoaderError::Batch)?;
            if progress.sum.zip(sums).is_some_and(|(known, (found, _))| known != found) {
                let (shard, taken) = (progress.spec.shard, progress.taken);
                return Err(LoaderError::Batch(format!(
                    "the first {taken} batches of shard {shard} differed when they were read again \
                     after a death or a resume, so samples would be missed or repeated; let the \
                     stream depend on its plan alone, and draw from Plan::rng"
                )));
            }
            let batch = made.open(self.options.skips, &mut report.skipped)?;
            progress.sum = sums.map(|(_, after)| after);
            progress.taken = if is_last { ENDED } else { progress.taken + 1 };
            self.turn = (worker + 1) % self.shards.len();
            self.prefetch(worker);
            if batch.is_some() {
                report.note_repeats(repeats);
                return Ok(batch);
            }
        }
        Ok(None)
    }

    fn progress(&self) -> EpochProgress {
        let taken: Vec<u64> = self.shards.iter().map(|progress| progress.taken).collect();
        if taken.iter().all(|&taken| taken == 0) {
            return EpochProgress::Stream { taken: Vec::new(), turn: 0, only_for: None };
        }
        let Options { rank, ranks, is_ordered, .. } = self.options;
        let is_common = ranks == 1 || (is_ordered && self.options.has_equal_steps());
        let seat = Sharding { rank: (!is_common).then_some(rank), ..self.options.seat() };
        let progress =
            EpochProgress::Stream { taken, turn: self.turn, only_for: Some(seat) }.into();
        let sums = self.shards.iter().map(|progress| progress.sum).collect();
        EpochProgress::Checked { rank, sums, progress }.of(Some(self.origin))
    }
}
