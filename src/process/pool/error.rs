//! Why a job gave no result.

use std::fmt;
use std::time::Duration;

use crate::process::{JoinError, RemoteError};

/// A job failed. It holds the job, so nothing is lost.
pub struct JobError<J>(Box<Details<J>>);

struct Details<J> {
    job: J,
    number: u64,
    pid: Option<u32>,
    cause: Cause,
}

/// What made a job fail.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The job's worker was killed or exited, on the first try and on each retry.
    #[error("{last} (try {tries} of {tries})")]
    #[non_exhaustive]
    Died {
        /// How the last of those workers ended, with the signal or the status.
        #[source]
        last: JoinError,
        /// How often the job was started.
        tries: u32,
    },
    /// The job's code panicked. Such a job is not tried again.
    #[error("it panicked at {location}: {message}")]
    #[non_exhaustive]
    Panicked {
        /// The panic's message.
        message: String,
        /// `file:line:column`.
        location: String,
    },
    /// The job ran for this long, and its worker was killed. Such a job is not tried again.
    #[error("it did not finish within {0:?}")]
    TimedOut(Duration),
    /// The job was cancelled, or the pool was dropped or shut down.
    #[error("it was cancelled")]
    Cancelled,
    /// The job could not be encoded here, or decoded by the worker.
    #[error("it did not reach its worker: {0}")]
    Job(String),
    /// The job's result could not be encoded by the worker, or decoded here.
    #[error("its result did not come back: {0}")]
    Result(String),
    /// Every worker kept failing to start or to set up. The pool tries again for later jobs.
    #[error("no worker could be set up: {0}")]
    Setup(String),
    /// The job's code returned an error. Such a job is not tried again, and its worker goes on.
    #[error("{0:#}")]
    Failed(#[source] RemoteError),
}

impl<J> JobError<J> {
    pub(super) fn new(job: J, number: u64, pid: Option<u32>, cause: Cause) -> Self {
        Self(Box::new(Details { job, number, pid, cause }))
    }

    /// The job.
    pub fn job(&self) -> &J {
        &self.0.job
    }

    /// The job, as for another try.
    pub fn into_job(self) -> J {
        self.0.job
    }

    /// The job's place in its `map`, or else among the pool's submitted jobs. It counts from zero.
    pub fn number(&self) -> u64 {
        self.0.number
    }

    /// The process that had the job last, if one had it.
    pub fn pid(&self) -> Option<u32> {
        self.0.pid
    }

    /// What happened.
    pub fn cause(&self) -> &Cause {
        &self.0.cause
    }
}

impl<J> fmt::Display for JobError<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { number, pid, cause, .. } = &*self.0;
        match pid {
            Some(pid) => write!(f, "job {number} failed in process {pid}: {cause}"),
            None => write!(f, "job {number} failed: {cause}"),
        }
    }
}

/// The output leaves out the job, which may be large.
impl<J> fmt::Debug for JobError<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { number, pid, cause, .. } = &*self.0;
        let mut fields = f.debug_struct("JobError");
        fields.field("number", number).field("pid", pid).field("cause", cause);
        fields.finish_non_exhaustive()
    }
}

/// The source is the error that the job returned, or the way in which its worker died.
impl<J> std::error::Error for JobError<J> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.source()
    }
}
