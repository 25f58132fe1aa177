//! Options for a new loader.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use super::engine::Engine;
use super::indexed::Indexed;
use super::options::Options;
use super::streaming::Streaming;
use super::{DataLoader, LoaderError, Record, Report, State};
use crate::data::{Collate, Dataset, Sampler, Source};
use crate::pickle::{ReducerSet, Standard};
use crate::process::{Pool, PoolBuilder, SpawnBuilder};

/// Options for a new loader. [`DataLoader::builder`] makes one.
#[must_use]
pub struct LoaderBuilder<R = Standard> {
    options: Options,
    seed: u64,
    shuffle: bool,
    rank: Option<(usize, usize)>,
    sampler: Option<Arc<dyn Sampler>>,
    pool: PoolBuilder<R>,
}

impl LoaderBuilder {
    pub(super) fn new() -> Self {
        let options = Options {
            batch_size: 1,
            drop_last: false,
            workers: std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
            prefetch: 2,
            keeps_workers: true,
            is_ordered: true,
            skips: false,
            is_evaluation: false,
            cuts_long_shards: false,
            rank: 0,
            ranks: 1,
        };
        Self {
            options,
            seed: 0,
            shuffle: false,
            rank: None,
            sampler: None,
            pool: Pool::builder().retries(3),
        }
    }
}

impl<R: ReducerSet> LoaderBuilder<R> {
    /// Sets how many samples a batch has on each rank.
    pub fn batch_size(mut self, samples: usize) -> Self {
        self.options.batch_size = samples;
        self
    }

    /// Sets whether a short batch at the end is left out. Each worker of a stream has its own.
    pub fn drop_last(mut self, drops: bool) -> Self {
        self.options.drop_last = drops;
        self
    }

    /// Sets whether each epoch has an order of its own. A stream is shuffled where that is marked.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Has `sampler` choose each epoch's indices, such as [`Weighted`](crate::data::Weighted) or
    /// [`Bucketed`](crate::data::Bucketed). A state then resumes only where it gives the same order.
    pub fn sampler(self, sampler: impl Sampler) -> Self {
        Self { sampler: Some(Arc::new(sampler)), ..self }
    }

    /// Sets what the orders and the samples' random streams depend on. The default is zero. All
    /// ranks must have the same.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how many workers this rank has. With zero, batches are made in this process, where
    /// a debugger can reach them.
    pub fn workers(mut self, workers: usize) -> Self {
        self.options.workers = workers;
        self
    }

    /// Sets how many batches are made ahead for each worker, which sets the loader's memory. The
    /// default is 2, and zero acts as one.
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.options.prefetch = batches.max(1);
        self
    }

    /// Sets whether the workers are kept between epochs, as they are by default.
    pub fn keep_workers(mut self, keeps: bool) -> Self {
        self.options.keeps_workers = keeps;
        self
    }

    /// Sets whether batches come in order, as they do by default, or as soon as they are made.
    pub fn in_order(mut self, is_ordered: bool) -> Self {
        self.options.is_ordered = is_ordered;
        self
    }

    /// Sets whether a bad sample is left out and [reported](Report::skipped). By default it fails
    /// the epoch.
    pub fn skip_bad_samples(mut self, skips: bool) -> Self {
        self.options.skips = skips;
        self
    }

    /// Sets whether each sample comes exactly once over all ranks. By default, as training needs,
    /// all ranks take the same number of steps instead, and a few samples are repeated for that.
    pub fn evaluation(mut self, is_evaluation: bool) -> Self {
        self.options.is_evaluation = is_evaluation;
        self
    }

    /// Sets whether a stream's shard may lose its tail, so that all ranks take the same number of
    /// steps. By default, one that has more than an equal share of [`Source::len`] fails the epoch.
    pub fn cut_long_shards(mut self, cuts: bool) -> Self {
        self.options.cuts_long_shards = cuts;
        self
    }

    /// Makes this `rank` of `ranks`, whatever `RANK` and `WORLD_SIZE` say.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self { rank: Some((rank, ranks)), ..self }
    }

    /// Sets how often a batch is started again after its worker's death, before its samples are
    /// suspected. The default is 3.
    pub fn retries(self, retries: u32) -> Self {
        Self { pool: self.pool.retries(retries), ..self }
    }

    /// Kills a worker that has spent this long on one batch. For a stream, the time includes any
    /// replay up to that batch.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { pool: self.pool.timeout(timeout), ..self }
    }

    /// Sets each worker's environment, folder and streams.
    pub fn spawn_with(
        self,
        configure: impl Fn(SpawnBuilder) -> SpawnBuilder + Send + Sync + 'static,
    ) -> Self {
        Self { pool: self.pool.spawn_with(configure), ..self }
    }

    /// Sets the reducer table for the dataset and its batches.
    pub fn reducers<S: ReducerSet>(self) -> LoaderBuilder<S> {
        let Self { options, seed, shuffle, rank, sampler, pool } = self;
        LoaderBuilder { options, seed, shuffle, rank, sampler, pool: pool.reducers() }
    }

    /// Makes a loader of an indexed dataset. Its batches depend on the seed and the epoch, and not
    /// on how many workers there are or which are killed.
    pub fn build<D: Dataset>(
        self,
        dataset: D,
    ) -> Result<DataLoader<<D::Sample as Collate>::Batch>, LoaderError> {
        Ok(self.assemble(Indexed::new(
            dataset,
            self.sampler.clone(),
            self.settle()?,
            self.pool.clone(),
        )?))
    }

    /// Makes a loader of a stream. Each worker of each rank reads one shard of it, and the loader
    /// takes a batch from each worker in turn.
    pub fn build_streaming<S: Source>(
        self,
        source: S,
    ) -> Result<DataLoader<<S::Sample as Collate>::Batch>, LoaderError> {
        if self.sampler.is_some() {
            return Err(LoaderError::Options(
                "a stream has no indices for a sampler to choose".into(),
            ));
        }
        Ok(self.assemble(Streaming::new(source, self.settle()?, self.pool.clone())?))
    }

    fn settle(&self) -> Result<Options, LoaderError> {
        let (rank, ranks) =
            self.rank.map_or_else(rank_from_torchrun, Ok).map_err(LoaderError::Options)?;
        if rank >= ranks {
            let cause = format!("there is no rank {rank} among {ranks}; they count from zero");
            return Err(LoaderError::Options(cause));
        }
        if self.options.batch_size == 0 {
            return Err(LoaderError::Options("a batch must have at least one sample".into()));
        }
        Ok(Options { rank, ranks, ..self.options })
    }

    fn assemble<B>(&self, engine: impl Engine<B> + 'static) -> DataLoader<B> {
        let state = State::new(self.seed, self.shuffle, engine.fresh());
        let record = Record { state, is_resumed: false, report: Report::default() };
        DataLoader { engine: Box::new(engine), record }
    }
}

fn rank_from_torchrun() -> Result<(usize, usize), String> {
    let read = |name: &str| {
        let text = std::env::var_os(name).unwrap_or_default();
        let digits = Some(text.to_str().unwrap_or("?").trim()).filter(|digits| !digits.is_empty());
        let number = digits.map(str::parse::<usize>).transpose();
        number.map_err(|_| format!("{name} is {text:?}, and must be a whole number"))
    };
    match (read("RANK")?, read("WORLD_SIZE")?) {
        (Some(rank), Some(ranks)) => Ok((rank, ranks)),
        (None | Some(0), None) | (None, Some(1)) => Ok((0, 1)),
        _ => Err("only one of RANK and WORLD_SIZE is set; set both, or call rank()".into()),
    }
}

impl<R> fmt::Debug for LoaderBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoaderBuilder").field(&self.options).finish()
    }
}
