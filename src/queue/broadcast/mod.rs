//! The broadcast: a channel on which every subscriber gets every message.
//!
//! It keeps its last few messages, each once. Publishers add at the ledger's tail, and move its head
//! past what is no longer kept. So a kept message holds its blocks just as a queue's unread one does.
//! Subscribers take nothing out: each has a *place*, with the number of the next message that it wants.
//!
//! - [`protocol`] decides who may write and who is woken, and [`wait`] who sleeps.
//! - [`slots`] stores the messages.
//! - [`common`] holds what all handles have, and [`bells`] its descriptors.
//! - [`raw`] joins those into a broadcast of bytes, and [`typed`] pickles values into it.

mod bells;
mod builder;
mod common;
mod protocol;
mod raw;
#[allow(unsafe_code)]
mod slots;
#[cfg(test)]
pub(super) mod tests;
mod typed;
mod wait;

pub use builder::BroadcastBuilder;
pub use typed::{Broadcast, Subscriber};

pub(super) use common::Waiter;
pub use raw::{BroadcastOptions, RawBroadcast, RawSubscriber};
