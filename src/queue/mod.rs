//! The queue, from the bottom up.
//!
//! - [`protocol`] decides who may write or read and who is woken, [`wait`] who sleeps, and
//!   [`crowd`] counts the sleepers.
//! - [`log`] stores the messages' tickets in each [`segment`], and sends some parts [`outside`].
//! - [`ends`] holds the descriptors, and [`bells`] rings and listens to them.
//! - [`raw`] joins those into a queue of bytes, which moves a [`batch`] at a time.
//! - [`typed`] and [`halves`] pickle values into it, and [`binding`] lets Python do so.

mod batch;
mod bells;
pub mod binding;
mod builder;
mod connection;
mod crowd;
mod ends;
mod error;
mod halves;
#[allow(unsafe_code)]
mod log;
mod named;
mod outside;
mod protocol;
mod raw;
#[allow(unsafe_code)]
mod segment;
mod select;
mod spin;
mod stats;
mod tagged;
mod tally;
#[cfg(test)]
pub(crate) mod tests;
#[cfg(feature = "tokio")]
mod tokio;
mod transfer;
mod typed;
mod wait;

pub use builder::{QueueBuilder, Transport};
pub use connection::{Connection, ConnectionError};
pub use error::{GetError, PutError};
pub use halves::{IntoIter, Iter, Receiver, Sender, TryIter};
pub use named::NameError;
pub use select::Select;
pub use stats::{ArenaStats, QueueStats, Stats, stats};
pub(crate) use tagged::{Sealed, Tagged};
pub use typed::PicklingQueue;
