//! Worker processes.
//!
//! A worker is this program, run again. Its parent leaves it a socket with one packet in it: where
//! its function lies in the program, a way to watch the parent, and a queue that holds the
//! arguments. [`init`] finds the socket, and runs the function in place of `main`.

pub(crate) mod engine;
mod error;
mod handle;
mod identity;
#[allow(unsafe_code)]
mod launch;
mod lifeline;
mod panics;
mod pool;
mod remote;
mod spawn;
mod worker;

pub use error::{JoinError, SpawnError};
pub use handle::JoinHandle;
pub use identity::worker_index;
pub(crate) use panics::catch;
pub use pool::{Canceller, Cause, JobError, JobHandle, Map, Pool, PoolBuilder, ShutdownError};
pub(crate) use pool::{Finished, Reply};
pub use remote::RemoteError;
pub(crate) use remote::with_causes;
pub use spawn::{SpawnBuilder, spawn, spawn_fallible};
pub use worker::{init, init_before_main};
