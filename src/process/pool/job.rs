//! A typed job, as the engine keeps it.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

use serde::Serialize;

use super::{Cause, JobError};
use crate::pickle::ReducerSet;
use crate::process::engine::{Failed, IfFull, Job, JobLimits, Jobs, Tag, Tagged, Unsubmitted, Why};
use crate::process::panics::catch;
use crate::queue::{PutError, RawQueue, Unsent};
use crate::sys::time::Deadline;

/// A job's number, and how it ended.
pub(crate) type Finished<J, O> = (u64, Result<O, JobError<J>>);
pub(crate) type Reply<J, O> = crossbeam_channel::Sender<Finished<J, O>>;

pub(super) type TypedJobs<J, O, R> = Jobs<TypedJob<J, O, R>>;

pub(super) const ANSWERED: &str = "a pool answers every job, even as it is dropped";

pub(super) struct TypedJob<J, O, R> {
    job: J,
    number: u64,
    reply: Reply<J, O>,
    awaiter: Awaiter,
    table: PhantomData<fn() -> R>,
}

/// The task that awaits a job, if the job has a handle and that may be awaited.
#[derive(Clone, Default)]
pub(super) struct Awaiter(Option<Arc<Mutex<Option<Waker>>>>);

impl Awaiter {
    pub(super) fn for_handle() -> Self {
        Self(cfg!(feature = "tokio").then(Arc::default))
    }

    pub(super) fn replace(&self, waker: Option<Waker>) -> Option<Waker> {
        let mut known = self.0.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut known, waker)
    }

    fn wake(self) {
        self.replace(None).into_iter().for_each(Waker::wake);
    }
}

impl<J, O, R> TypedJob<J, O, R> {
    pub(super) fn new(job: J, number: u64, reply: Reply<J, O>, awaiter: Awaiter) -> Self {
        Self { job, number, reply, awaiter, table: PhantomData }
    }

    pub(super) fn succeed(self, output: O) {
        // Nobody may want it any more.
        let _ = self.reply.send((self.number, Ok(output)));
        self.awaiter.wake();
    }

    pub(super) fn fail(self, pid: Option<u32>, cause: Cause) {
        let error = JobError::new(self.job, self.number, pid, cause);
        let _ = self.reply.send((self.number, Err(error)));
        self.awaiter.wake();
    }
}

impl<J: Serialize, O, R: ReducerSet> Job for TypedJob<J, O, R> {
    fn encode_again(&self, queue: &RawQueue) -> Result<Tagged, String> {
        let encoded = catch(|| Tagged::encode::<J, R>(&self.job, queue, Deadline::Never));
        encoded.map_err(|panic| panic.message)?.map_err(|error| error.to_string())
    }
}

impl<J, O, R> Failed<TypedJob<J, O, R>> {
    pub(super) fn report(self) {
        let cause = match self.why {
            Why::Cancelled => Cause::Cancelled,
            Why::TimedOut(timeout) => Cause::TimedOut(timeout),
            Why::Unsent(why) => Cause::Job(why),
            Why::NoWorkers(why) => Cause::Setup(why),
        };
        self.job.fail(self.pid, cause);
    }
}

impl<J, O, R> TypedJobs<J, O, R> {
    /// Cancels the jobs for `reply` that have not started.
    pub(super) fn withdraw(&self, reply: &Reply<J, O>) {
        let theirs = self.take_back_all(|job| job.reply.same_channel(reply));
        theirs.into_iter().for_each(|job| job.fail(None, Cause::Cancelled));
    }
}

impl<J: Serialize, O, R: ReducerSet> TypedJobs<J, O, R> {
    /// Sends the job. It has no tag if it has failed already.
    pub(super) fn send(
        &self,
        job: TypedJob<J, O, R>,
        limits: JobLimits,
        if_full: IfFull,
    ) -> Result<Option<Tag>, Unsent<J>> {
        let refused = |job: TypedJob<J, O, R>, error| Err(Unsent { value: job.job, error });
        let deadline = match if_full {
            // Encoding may be much work.
            IfFull::Refuse(_) if self.is_full() => {
                return refused(job, PutError::Full);
            }
            IfFull::Refuse(deadline) => deadline,
            _ => Deadline::Never,
        };
        match Tagged::encode::<J, R>(&job.job, &self.queue, deadline) {
            Ok(message) => match self.submit(job, message, limits, if_full) {
                Ok(tag) => return Ok(Some(tag)),
                Err(Unsubmitted::Refused(job, error)) => return refused(job, error),
                Err(Unsubmitted::Failed(failed)) => failed.report(),
            },
            Err(PutError::Busy) => return refused(job, PutError::Busy),
            Err(error) => job.fail(None, Cause::Job(error.to_string())),
        }
        Ok(None)
    }
}
