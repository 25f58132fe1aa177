//! The pool, with real workers that really die.

#[path = "../common/mod.rs"]
mod common;

mod control;
mod endings;
mod errors;
mod failures;
mod jobs;
#[cfg(feature = "tokio")]
mod tasks;
mod workers;

use std::process::Stdio;

use pickling_queue::Pool;
use pickling_queue::pool::PoolBuilder;

pickling_queue::init_tests!();

/// Two workers, whose panics are not printed.
fn two() -> PoolBuilder {
    Pool::builder().workers(2).spawn_with(|process| process.stderr(Stdio::null()))
}
