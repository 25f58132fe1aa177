//! What every pool runs on, in Rust and in Python: a death costs one job at most one try.
//!
//! ```text
//!  submit --> Jobs --> queue of jobs --> worker in a Seat --> queue of results --> Supervisor
//!              |                              |                                       |
//!              +---------- offers ------->  Board  <-------- asks whose job ----------+
//! ```
//!
//! A job is a message of bytes with a *tag* in front ([`framing`]). All workers read one queue, and
//! claim each tag on the [`board`] before they decode anything. So the parent knows which job a
//! death belongs to. It keeps each job among its [`jobs`] until a result comes.
//!
//! The engine decodes nothing and starts no process. A *driver* does both, on a thread that asks the
//! [`supervisor`] for one [`Event`] after another. Rust's `Pool` has one driver, and Python's
//! pools and loader the other. A [`watchdog`] kills a worker that is stopped in the others' way.

mod board;
mod framing;
mod jobs;
mod seat;
mod setups;
mod supervisor;
mod watchdog;

pub(crate) use board::{Board, MAX_SLOTS, Tag};
pub use framing::Tagged;
pub use jobs::{Failed, JobLimits, Why};
pub(crate) use jobs::{IfFull, Job, Jobs, Stage, Unsubmitted};
pub use seat::Places;
pub(crate) use seat::{Seat, forget_own_job, kill_programs_of_job, own_job};
pub use supervisor::{Death, Event};
pub(crate) use supervisor::{Ending, Supervisor, Worker};

/// The least and the most of the default backlog, for each worker.
pub(crate) const BACKLOG: (usize, usize) = (2, 256);
