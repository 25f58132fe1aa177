//! The queue and its workers. Each behaviour is checked on both transports, with real processes.

#[path = "../common/mod.rs"]
mod common;

mod attachments;
mod broadcast;
mod connection;
mod failures;
mod halves;
mod memory;
mod messages;
mod named;
mod old_kernels;
#[cfg(feature = "tokio")]
mod tasks;
mod verbs;
mod waiting;
mod workers;

pickling_queue::init_tests!();
