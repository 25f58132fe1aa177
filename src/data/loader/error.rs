//! Why a loader gave no batch.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::process::{JobError, SpawnError};

/// A loader could not be built or resumed, or an epoch failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoaderError {
    /// A sample is bad, and bad samples are not skipped.
    #[error(transparent)]
    Sample(BadSample),
    /// A batch could not be made or sent, and no one sample is to blame.
    #[error("cannot make a batch: {0}")]
    Batch(String),
    /// The workers could not be started, or the dataset could not be pickled.
    #[error(transparent)]
    Spawn(#[from] SpawnError),
    /// An option, `RANK` or `WORLD_SIZE` makes no sense.
    #[error("{0}")]
    Options(String),
    /// The state is not one that this loader can go on from.
    #[error("cannot resume: {0}")]
    State(String),
}

/// A sample that failed, panicked, killed its workers, or does not fit its batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BadSample {
    /// The sample's index in the dataset, or its place in its shard of a stream.
    pub index: usize,
    /// The shard, for a stream.
    pub shard: Option<usize>,
    /// What is wrong with it.
    pub cause: String,
}

impl fmt::Display for BadSample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sample {}", self.index)?;
        self.shard.iter().try_for_each(|shard| write!(f, " of shard {shard}"))?;
        write!(f, " is bad: {}", self.cause)
    }
}

impl std::error::Error for BadSample {}

/// What happened, without the number of a job that the loader's user never saw.
pub(super) fn describe<J>(error: &JobError<J>) -> String {
    match error.pid() {
        Some(pid) => format!("in process {pid}, {}", error.cause()),
        None => error.cause().to_string(),
    }
}
