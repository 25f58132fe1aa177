//! Loading a dataset by index.
//!
//! A job names places in the epoch's order, and nothing else decides its batch. So any worker can
//! make it, as often as need be.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::batch::{Gathered, MadeBatch, attempt};
use super::engine::{Engine, Run};
use super::error::describe;
use super::options::Options;
use super::order::{Order, Pick};
use super::schedule::Schedule;
use super::state::{EpochProgress, Sharding};
use super::workers::{BatchMaker, EpochJobs, WorkerPools};
use super::{BadSample, LoaderError, Report, State};
use crate::data::{Collate, Dataset, Sampler};
use crate::pickle::ReducerSet;
use crate::process::{Cause, JobError, PoolBuilder, catch};

/// How often a batch is tried afresh when its workers die and no sample is found to be the cause.
const INQUIRIES: usize = 3;

type Batch<D> = <<D as Dataset>::Sample as Collate>::Batch;
type Made<D> = MadeBatch<Batch<D>>;
type Outcome<D> = Result<Made<D>, JobError<Job>>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Job {
    seed: u64,
    epoch: u64,
    skips: bool,
    picks: Vec<Pick>,
}

/// One copy of a dataset, and the epoch that it was last told.
struct DatasetCopy<D> {
    dataset: D,
    epoch: Option<u64>,
}

fn make<D: Dataset>(
    DatasetCopy { dataset, epoch }: &mut DatasetCopy<D>,
    job: Job,
) -> MadeBatch<Batch<D>> {
    if *epoch != Some(job.epoch) {
        *epoch = None;
        if let Err(panic) = catch(|| dataset.set_epoch(job.epoch)) {
            return MadeBatch {
                batch: Some(Err(format!("in set_epoch, {panic}"))),
                bad: Vec::new(),
            };
        }
        *epoch = Some(job.epoch);
    }
    let mut samples = Gathered::new(None);
    for pick in job.picks {
        let (index, mut rng) = (pick.0 as usize, pick.rng(job.seed, job.epoch));
        samples.add(index, attempt(|| dataset.get(index, &mut rng)));
        if samples.has_bad() && !job.skips {
            samples.discard_good();
            break;
        }
    }
    samples.finish()
}

pub(super) struct Indexed<D: Dataset, R> {
    maker: BatchMaker<DatasetCopy<D>, WorkerPools<Job, Made<D>, R>>,
    samples: usize,
    sampler: Option<Arc<dyn Sampler>>,
    /// How many places an epoch has.
    len: u64,
    options: Options,
}

impl<D: Dataset, R: ReducerSet> Indexed<D, R> {
    pub(super) fn new(
        dataset: D,
        sampler: Option<Arc<dyn Sampler>>,
        options: Options,
        pool: PoolBuilder<R>,
    ) -> Result<Self, LoaderError> {
        let samples = dataset.len();
        let len = sampler.as_ref().map_or(samples, |sampler| sampler.len(samples)) as u64;
        if options.workers == 0 {
            return Ok(Self {
                maker: BatchMaker::InProcess(DatasetCopy { dataset, epoch: None }),
                samples,
                sampler,
                len,
                options,
            });
        }
        let pool = pool.workers(options.workers).backlog(options.in_flight().saturating_mul(2));
        let workers = WorkerPools::new(
            pool,
            1,
            options.keeps_workers,
            &dataset,
            |dataset| Ok(DatasetCopy { dataset, epoch: None }),
            make::<D>,
        )?;
        Ok(Self { maker: BatchMaker::Workers(workers), samples, sampler, len, options })
    }

    fn order(&self, state: &State) -> Result<Order, String> {
        Order::new(self.sampler.as_deref(), self.samples, state, self.options)
    }
}

impl<D: Dataset, R: ReducerSet> Engine<Batch<D>> for Indexed<D, R> {
    fn fresh(&self) -> EpochProgress {
        let remaining = Vec::from_iter((self.len > 0).then_some((0, self.len)));
        EpochProgress::Indexed { len: self.len, remaining, only_for: None }
    }

    fn check(&self, state: &State) -> Result<(), String> {
        let (digest, EpochProgress::Indexed { len, remaining, only_for }) = state.progress.parts()
        else {
            return Err("the state is of a stream, and this dataset is indexed".into());
        };
        if *len != self.len {
            return Err(format!(
                "the state is of {len} samples, and this dataset has {}",
                self.len
            ));
        }
        let edges = remaining.iter().flat_map(|&(start, end)| [start, end]);
        if !edges.chain([self.len]).is_sorted() {
            return Err("the state's ranges are out of order".into());
        }
        // Which order it was does not matter before its first batch, or after its last.
        let is_under_way = state.progress.parts().1 != &self.fresh() && !remaining.is_empty();
        if is_under_way && digest != self.order(state)?.digest() {
            return Err("the state is of another order: the sampler, the batch size or the number of ranks has changed".into());
        }
        only_for.map_or(Ok(()), |seat| self.options.check(seat))
    }

    fn is_over(&self, progress: &EpochProgress) -> bool {
        let (_, EpochProgress::Indexed { remaining, .. }) = progress.parts() else { return false };
        Schedule::new(self.len, remaining.clone(), self.options).steps() == 0
    }

    fn steps(&self) -> Option<usize> {
        Some(Schedule::new(self.len, vec![(0, self.len)], self.options).steps() as usize)
    }

    fn begin(&mut self, state: &State) -> Result<Box<dyn Run<Batch<D>> + '_>, LoaderError> {
        let (_, EpochProgress::Indexed { remaining, only_for, .. }) = state.progress.parts() else {
            unreachable!("it is fresh or checked")
        };
        let Self { len, options, .. } = *self;
        let order = self.order(state).map_err(LoaderError::Options)?;
        let mut run = IndexedRun {
            maker: match &mut self.maker {
                BatchMaker::InProcess(dataset) => BatchMaker::InProcess(dataset),
                BatchMaker::Workers(workers) => BatchMaker::Workers(workers.begin_epoch()?),
            },
            schedule: Schedule::new(len, remaining.clone(), options),
            order,
            job: Job { seed: state.seed, epoch: state.epoch, skips: options.skips, picks: vec![] },
            len,
            options,
            is_own: only_for.is_some() || (options.ranks > 1 && !options.is_ordered),
            submitted: 0,
            ready: BTreeMap::new(),
            done: 0,
            ahead: BTreeSet::new(),
        };
        run.prefetch();
        Ok(Box::new(run))
    }
}

struct IndexedRun<'a, D: Dataset, R> {
    maker: BatchMaker<&'a mut DatasetCopy<D>, EpochJobs<'a, Job, Made<D>, R>>,
    schedule: Schedule,
    order: Order,
    /// What all of the epoch's jobs share. Its `picks` are empty.
    job: Job,
    len: u64,
    options: Options,
    /// Whether the ranks may have done different steps.
    is_own: bool,
    submitted: u64,
    ready: BTreeMap<u64, Outcome<D>>,
    /// The steps before this one have been yielded, and so have those in `ahead`.
    done: u64,
    ahead: BTreeSet<u64>,
}

impl<D: Dataset, R: ReducerSet> IndexedRun<'_, D, R> {
    fn job(&self, places: Vec<u64>) -> Job {
        Job { picks: self.order.picks(places), ..self.job }
    }

    fn prefetch(&mut self) {
        let BatchMaker::Workers(jobs) = &self.maker else { return };
        let yielded = self.done + self.ahead.len() as u64;
        let end =
            self.schedule.steps().min(yielded.saturating_add(self.options.in_flight() as u64));
        while self.submitted < end {
            jobs.submit(0, self.submitted, self.job(self.schedule.places(self.submitted)));
            self.submitted += 1;
        }
    }

    fn run(&mut self, job: Job) -> Outcome<D> {
        match &mut self.maker {
            BatchMaker::InProcess(dataset) => Ok(make(*dataset, job)),
            BatchMaker::Workers(jobs) => jobs.pool(0).submit(job).wait(),
        }
    }

    fn next_outcome(&mut self) -> (u64, Outcome<D>) {
        let BatchMaker::Workers(jobs) = &self.maker else {
            return (self.done, self.run(self.job(self.schedule.places(self.done))));
        };
        loop {
            if let Some(outcome) = self.ready.remove(&self.done) {
                return (self.done, outcome);
            }
            let (step, outcome) = jobs.wait();
            if !self.options.is_ordered {
                return (step, outcome);
            }
            self.ready.insert(step, outcome);
        }
    }

    /// If a batch's workers died or hung, tries its samples one by one to find which is to blame.
    fn inquire(&mut self, mut outcome: Outcome<D>) -> Result<MadeBatch<Batch<D>>, LoaderError> {
        let is_fatal = |cause: &Cause| {
            matches!(cause, Cause::Died { .. } | Cause::TimedOut(_) | Cause::Panicked { .. })
        };
        let (mut culprits, mut inquiries) = (Vec::new(), 0);
        loop {
            let mut job = match outcome {
                Ok(mut made) => {
                    culprits.append(&mut made.bad);
                    return Ok(MadeBatch { bad: culprits, ..made });
                }
                Err(error) if is_fatal(error.cause()) && inquiries < INQUIRIES => error.into_job(),
                Err(error) => return Err(LoaderError::Batch(describe(&error))),
            };
            for pick in std::mem::take(&mut job.picks) {
                match self.run(Job { picks: vec![pick], ..job }) {
                    Err(error) if is_fatal(error.cause()) => {
                        let (index, cause) = (pick.0 as usize, describe(&error));
                        culprits.push(BadSample { index, shard: None, cause });
                        if !job.skips {
                            return Ok(MadeBatch { batch: None, bad: culprits });
                        }
                    }
                    _ => job.picks.push(pick),
                }
            }
            (outcome, inquiries) = (self.run(job), inquiries + 1);
        }
    }

    /// One good sample to stand for a step that has none, which the other ranks will take.
    fn substitute(&mut self, step: u64) -> Result<Option<Batch<D>>, LoaderError> {
        let first = self.schedule.places(step)[0];
        for place in (first..self.len).chain(0..first) {
            let outcome = self.run(self.job(vec![place]));
            if let Some(batch) = self.inquire(outcome)?.open(true, &mut Vec::new())? {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }
}

impl<D: Dataset, R: ReducerSet> Run<Batch<D>> for IndexedRun<'_, D, R> {
    fn next(&mut self, report: &mut Report) -> Result<Option<Batch<D>>, LoaderError> {
        while self.done < self.schedule.steps() {
            let (step, outcome) = self.next_outcome();
            let mut batch = self.inquire(outcome)?.open(self.options.skips, &mut report.skipped)?;
            let mut repeats = self.schedule.repeats(step);
            if batch.is_none() && self.options.has_equal_steps() {
                let none = || LoaderError::Batch("every sample of the dataset is bad".into());
                (batch, repeats) = (Some(self.substitute(step)?.ok_or_else(none)?), 1);
            }
            report.note_repeats(repeats);
            self.ahead.insert(step);
            while self.ahead.remove(&self.done) {
                self.done += 1;
            }
            self.prefetch();
            if batch.is_some() {
                return Ok(batch);
            }
        }
        Ok(None)
    }

    fn progress(&self) -> EpochProgress {
        let remaining = self.schedule.remaining_after(self.done, &self.ahead);
        let only_for =
            self.is_own.then(|| Sharding { rank: Some(self.options.rank), ..self.options.seat() });
        EpochProgress::Indexed { len: self.len, remaining, only_for }.of(self.order.digest())
    }
}
