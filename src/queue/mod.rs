//! The queue, from the bottom up.
//!
//! - [`protocol`] decides who may write or read and who is woken, [`wait`] who sleeps, and
//!   [`crowd`] counts the sleepers. They run on a [`host`], and [`state`] is what lies in the arena.
//! - [`log`] stores the messages' tickets in each [`segment`], and sends some parts [`outside`].
//! - [`ends`] holds the descriptors, and [`bells`] rings and listens to them. [`senders`]
//!   tells whether those that are gone have died, and [`handover`] counts those on their way to a worker.
//! - [`raw`] joins those into a queue of bytes, which moves a [`batch`] at a time.
//!   [`single`] is its short way for one small message.
//! - [`typed`] and [`halves`] pickle values into it, each through a [`handle`].
//! - [`broadcast`] is a second kind of channel, made of many of the same parts.

mod batch;
mod bells;
mod broadcast;
mod builder;
mod connection;
mod crowd;
mod encoded;
mod ends;
mod error;
mod halves;
mod handle;
mod handover;
mod holders;
mod host;
#[allow(unsafe_code)]
mod log;
mod named;
mod outside;
mod pause;
mod placer;
mod protocol;
mod raw;
#[allow(unsafe_code)]
mod segment;
mod select;
mod senders;
mod single;
mod spin;
mod state;
mod stats;
mod status;
mod stepwise;
#[cfg(test)]
pub(crate) mod tests;
#[cfg(feature = "tokio")]
mod tokio;
mod transfer;
mod transport;
mod typed;
#[cfg(feature = "tokio")]
mod unplaced;
mod wait;

pub use broadcast::{Broadcast, BroadcastBuilder, Subscriber};
pub use builder::QueueBuilder;
pub use connection::{Connection, ConnectionError};
pub use error::{GetError, PartlyPut, PutError, Unsent};
pub use halves::{IntoIter, Iter, Receiver, Sender, TryIter};
pub use named::NameError;
pub use select::Select;
pub use stats::{ArenaStats, QueueStats, Stats, stats};
pub use transport::Transport;
pub use typed::PicklingQueue;
#[cfg(feature = "tokio")]
pub(crate) use {self::tokio::nap, unplaced::at_once};

// The queue of bytes, on which the pool and the binding put messages of their own making.
pub(crate) use batch::{Envelope, MessageBatch, SpareBatch};
pub use broadcast::{BroadcastOptions, RawBroadcast, RawSubscriber};
pub(crate) use encoded::EncodedMessage;
pub(crate) use handover::Handover;
pub use log::{SHORT_PICKLE, ShortPickle};
pub(crate) use named::{Published, fetch as fetch_named};
pub(crate) use raw::QueueOptions;
pub use {batch::MAX_INLINE, pause::Pause, raw::RawQueue, status::Status, stepwise::Waiting};
