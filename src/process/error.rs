//! Why a worker did not start, or gave no result.

use std::io;

use super::RemoteError;
use crate::queue::{GetError, PutError};
use crate::shm::MemoryError;
use crate::sys::process::signal_name;

/// A worker was not started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SpawnError {
    /// [`init`](crate::init) has not been called, or not from the main thread.
    #[error(
        "call pickling_queue::init() first thing in main before spawning; \
         in a test binary write pickling_queue::init_tests!(); once, outside any function"
    )]
    NotInitialized,
    /// The function, or this crate, lies in a shared library that a new process would not have.
    #[error("a worker's function must be in the program itself, not in a shared library")]
    NotInProgram,
    /// The arguments could not be sent.
    #[error("cannot pass the worker its arguments: {0}")]
    Arguments(PutError),
    /// Shared memory could not be had.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// The process could not be made.
    #[error("cannot start the worker: {0}")]
    Io(#[from] io::Error),
    /// One of a pool's workers has kept failing to start or to set up.
    #[error("a worker cannot be set up: {0}")]
    Setup(String),
    /// A pool's workers were not all ready in time.
    #[error("timed out waiting for the workers to be ready")]
    Timeout,
}

/// A worker gave no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JoinError {
    /// The worker's function panicked.
    #[error("the worker panicked at {location}: {message}")]
    #[non_exhaustive]
    Panicked {
        /// The panic's message.
        message: String,
        /// `file:line:column`.
        location: String,
    },
    /// A signal ended it.
    #[error("the worker was killed by signal {signal} ({})", signal_name(*signal))]
    #[non_exhaustive]
    Killed {
        /// The signal's number.
        signal: i32,
    },
    /// The worker exited before its function returned, or before that began.
    #[error("the worker exited with status {code} and no result")]
    #[non_exhaustive]
    Exited {
        /// The worker's exit status.
        code: i32,
    },
    /// The worker could not decode its arguments, so its function did not run.
    #[error("the worker cannot read its arguments: {0}")]
    Arguments(String),
    /// The worker could not send what its function returned.
    #[error("the worker cannot send its result: {0}")]
    Result(String),
    /// The worker's result could not be received.
    #[error("cannot read the worker's result: {0}")]
    Receive(GetError),
    /// The worker is still running. The handle can be joined again.
    #[error("timed out waiting for the worker")]
    Timeout,
    /// An earlier call took its result.
    #[error("the worker has already been joined")]
    Joined,
    /// Waiting for it failed.
    #[error("cannot wait for the worker: {0}")]
    Io(#[from] io::Error),
    /// The worker's function returned an error. See [`spawn_fallible`](crate::spawn_fallible).
    #[error("the worker failed: {0:#}")]
    Failed(#[source] RemoteError),
}
