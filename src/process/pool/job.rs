//! A typed job, as the engine keeps it.

use std::marker::PhantomData;

use serde::Serialize;

use super::{Cause, JobError};
use crate::pickle::ReducerSet;
use crate::process::engine::{Failed, Job, Jobs, Tag, Tagged, Terms, Why};
use crate::process::panics::catch;
use crate::queue::RawQueue;

/// A job's number, and how it ended.
pub(crate) type Finished<J, O> = (u64, Result<O, JobError<J>>);
pub(crate) type Reply<J, O> = crossbeam_channel::Sender<Finished<J, O>>;

pub(super) type TypedJobs<J, O, R> = Jobs<TypedJob<J, O, R>>;

pub(super) const ANSWERED: &str = "a pool answers every job, even as it is dropped";

pub(super) struct TypedJob<J, O, R> {
    job: J,
    number: u64,
    reply: Reply<J, O>,
    table: PhantomData<fn() -> R>,
}

impl<J, O, R> TypedJob<J, O, R> {
    pub(super) fn succeed(self, output: O) {
        // Nobody may want it any more.
        let _ = self.reply.send((self.number, Ok(output)));
    }

    pub(super) fn fail(self, pid: Option<u32>, cause: Cause) {
        let error = JobError::new(self.job, self.number, pid, cause);
        let _ = self.reply.send((self.number, Err(error)));
    }
}

impl<J: Serialize, O, R: ReducerSet> Job for TypedJob<J, O, R> {
    fn encode_again(&self, queue: &RawQueue) -> Result<Tagged, String> {
        let encoded = catch(|| Tagged::encode::<J, R>(&self.job, queue));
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
    /// Waits for room, and sends the job. It has no tag if it has failed already.
    pub(super) fn send(
        &self,
        job: J,
        number: u64,
        reply: Reply<J, O>,
        terms: Terms,
    ) -> Option<Tag> {
        let message = Tagged::encode::<J, R>(&job, &self.queue);
        let job = TypedJob { job, number, reply, table: PhantomData };
        match message {
            Ok(message) => self.submit(job, message, terms, true).map_err(Failed::report).ok(),
            Err(error) => {
                job.fail(None, Cause::Job(error.to_string()));
                None
            }
        }
    }
}
