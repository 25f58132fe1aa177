//! A loader's workers, and the jobs that one epoch has with them.

use std::sync::Arc;

use crossbeam_channel::Receiver;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data::Result;
use crate::pickle::ReducerSet;
use crate::process::{Finished, Pool, PoolBuilder, Reply, SpawnError};
use crate::queue::EncodedMessage;

/// Who makes the batches.
pub(super) enum BatchMaker<H, W> {
    InProcess(H),
    Workers(W),
}

type Start<J, O, R> = Box<dyn Fn(usize) -> Result<Pool<J, O, R>, SpawnError> + Send>;

/// Pools whose workers all have the same dataset, which was encoded once.
pub(super) struct WorkerPools<J, O, R> {
    start: Start<J, O, R>,
    count: usize,
    is_kept: bool,
    pools: Vec<Pool<J, O, R>>,
}

impl<J, O, R> WorkerPools<J, O, R>
where
    J: Serialize + DeserializeOwned + Send + 'static,
    O: Serialize + DeserializeOwned + Send + 'static,
    R: ReducerSet,
{
    /// Workers that are kept start at once, and so set up while the program does.
    pub(super) fn new<A: Serialize + DeserializeOwned + 'static, S: 'static>(
        builder: PoolBuilder<R>,
        count: usize,
        is_kept: bool,
        args: &A,
        setup: fn(A) -> Result<S>,
        work: fn(&mut S, J) -> O,
    ) -> Result<Self, SpawnError> {
        let args = Arc::new(EncodedMessage::new::<A, R>(args).map_err(SpawnError::Arguments)?);
        let start = Box::new(move |place| {
            builder.clone().first_index(place).build_encoded(args.clone(), setup, work)
        });
        let mut workers = Self { start, count, is_kept, pools: Vec::new() };
        if is_kept {
            workers.begin_epoch()?;
        }
        Ok(workers)
    }

    pub(super) fn begin_epoch(&mut self) -> Result<EpochJobs<'_, J, O, R>, SpawnError> {
        while self.pools.len() < self.count {
            self.pools.push((self.start)(self.pools.len())?);
        }
        let (reply, finished) = crossbeam_channel::unbounded();
        Ok(EpochJobs { workers: self, reply, finished })
    }
}

/// The pools, lent to one epoch, and the jobs that it has with them.
pub(super) struct EpochJobs<'a, J, O, R> {
    workers: &'a mut WorkerPools<J, O, R>,
    reply: Reply<J, O>,
    finished: Receiver<Finished<J, O>>,
}

impl<J: Serialize, O, R: ReducerSet> EpochJobs<'_, J, O, R> {
    pub(super) fn pool(&self, pool: usize) -> &Pool<J, O, R> {
        &self.workers.pools[pool]
    }

    pub(super) fn submit(&self, pool: usize, number: u64, job: J) {
        self.pool(pool).submit_to(job, number, self.reply.clone());
    }

    /// Waits for one of the jobs that were submitted.
    pub(super) fn wait(&self) -> Finished<J, O> {
        self.finished.recv().expect("this end holds a sender too")
    }
}

impl<J, O, R> Drop for EpochJobs<'_, J, O, R> {
    fn drop(&mut self) {
        if self.workers.is_kept {
            self.workers.pools.iter().for_each(|pool| pool.withdraw(&self.reply));
        } else {
            self.workers.pools.clear();
        }
    }
}
