//! Sending and receiving in a tokio task.
//!
//! Each attempt is an ordinary call that does not wait, and a future awaits only between attempts.
//! So it is never cancelled with a message half-way.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::batch::MessageBatch;
use super::handle::Handle;
use super::host::{Host, Stop};
use super::pause::Pause;
use super::raw::RawQueue;
use super::unplaced::{Encoded, at_once};
use super::wait::{Awaited, Wait};
use super::{Broadcast, GetError, PicklingQueue, PutError, Receiver, Sender, Subscriber};
use crate::pickle::{Encoder, ReducerSet};
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// Waits until another attempt is worth making.
async fn pause(queue: &RawQueue, awaited: Awaited) -> Result<io::Result<()>, Stop> {
    let mut wait = Wait::new(queue, awaited, Deadline::Never).without_spinning();
    loop {
        let (bell, patience) = match wait.pause(queue, awaited.bell())? {
            Pause::None => return Ok(Ok(())),
            Pause::Until { fd, patience, .. } => (fd, patience),
            Pause::Nap => {
                nap().await;
                continue;
            }
        };
        match tokio::time::timeout(patience.unwrap_or(Duration::MAX), readable(bell)).await {
            Ok(Ok(())) if queue.is_hung_up(awaited.bell()) => wait.note(Woken::HungUp),
            Ok(Ok(())) => {}
            Ok(Err(error)) => return Ok(Err(error)),
            Err(_) => wait.note(Woken::Deadline),
        }
    }
}

/// Somebody holds a lock, and there is nothing to wait on for that.
pub(crate) async fn nap() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

async fn readable(bell: io::Result<OwnedFd>) -> io::Result<()> {
    let bell = bell?;
    #[allow(
        deprecated,
        reason = "it is sound for an owned descriptor, and older tokio has no other"
    )]
    AsyncFd::with_interest(bell, Interest::READABLE)?.readable().await?.retain_ready();
    Ok(())
}

impl<T: Serialize, R: ReducerSet> Handle<T, R> {
    fn put_async<'a>(
        &'a self,
        value: &T,
    ) -> impl Future<Output = Result<(), PutError>> + Send + use<'a, T, R> {
        let raw = &self.raw;
        let encoded = Encoded::new(value, Encoder::new().reducers::<R>(), raw.arena());
        async move {
            let mut message = encoded?;
            tokio::task::coop::consume_budget().await;
            loop {
                match message.placed(raw.arena()).and_then(|it| raw.put_if_room(it, at_once())) {
                    Err(PutError::Full) => {
                        let room = Awaited::Room(message.placed(raw.arena())?.envelopes[0].weight);
                        pause(raw, room).await?.map_err(PutError::Io)?;
                    }
                    Err(PutError::Busy) => nap().await,
                    outcome => return outcome,
                }
            }
        }
    }
}

impl<T: DeserializeOwned, R: ReducerSet> Handle<T, R> {
    async fn get_async(&self) -> Result<T, GetError> {
        // A future may be dropped once it is woken, so it must not use up another reader's turn.
        const MESSAGE: Awaited = Awaited::SightOfMessage;

        tokio::task::coop::consume_budget().await;
        loop {
            match self.get(at_once()) {
                Err(GetError::Timeout) => pause(&self.raw, MESSAGE).await?.map_err(GetError::Io)?,
                Err(GetError::Busy) => nap().await,
                outcome => return outcome,
            }
        }
    }
}

/// Waits as a broadcast says.
async fn take_pause(pause: Pause) -> io::Result<()> {
    match pause {
        Pause::None => tokio::task::coop::consume_budget().await,
        Pause::Nap => nap().await,
        Pause::Until { fd: bell, patience, kept: _kept } => {
            let patience = patience.unwrap_or(Duration::MAX);
            tokio::time::timeout(patience, readable(bell)).await.unwrap_or(Ok(()))?;
        }
    }
    Ok(())
}

impl<T: Serialize, R: ReducerSet> Broadcast<T, R> {
    /// Publishes a message, awaiting the slowest live subscriber if it must. The runtime must have
    /// I/O and time enabled.
    ///
    /// If the future is dropped before it completes, nothing was sent.
    pub fn put_async<'a>(
        &'a self,
        value: &T,
    ) -> impl Future<Output = Result<(), PutError>> + Send + use<'a, T, R> {
        let raw = &self.raw;
        let encoded = Encoded::new(value, Encoder::new().reducers::<R>(), raw.arena());
        async move {
            let (mut message, mut pause) = (encoded?, Pause::None);
            loop {
                take_pause(pause).await.map_err(PutError::Io)?;
                pause =
                    match message.placed(raw.arena()).and_then(|it| raw.put_if_room(it, at_once()))
                    {
                        Err(PutError::Full) => raw.pause_for_room()?,
                        Err(PutError::Busy) => Pause::Nap,
                        outcome => return outcome,
                    };
            }
        }
    }
}

impl<T: DeserializeOwned, R: ReducerSet> Subscriber<T, R> {
    /// Awaits the next message. The runtime must have I/O and time enabled.
    ///
    /// If the future is dropped before it completes, no message was taken.
    pub async fn get_async(&self) -> Result<T, GetError> {
        let (mut pause, mut batch) = (Pause::None, MessageBatch::default());
        loop {
            take_pause(pause).await.map_err(GetError::Io)?;
            pause = match self.raw.get_if_any(&mut batch, at_once()) {
                Err(GetError::Empty) => self.raw.pause_for_message()?,
                Err(GetError::Busy) => Pause::Nap,
                outcome => return outcome.and_then(|()| batch.decode::<T, R>()),
            };
        }
    }
}

macro_rules! verbs {
    ($($sender:ident::$put:ident, $receiver:ident::$get:ident;)+) => {$(
        impl<T: Serialize, R: ReducerSet> $sender<T, R> {
            /// Adds a message, awaiting room if the queue has a capacity. The runtime must have I/O
            /// and time enabled.
            ///
            /// If the future is dropped before it completes, nothing was sent, and the caller
            /// still has the value.
            pub fn $put<'a>(
                &'a self,
                value: &T,
            ) -> impl Future<Output = Result<(), PutError>> + Send + use<'a, T, R> {
                self.0.put_async(value)
            }
        }

        impl<T: DeserializeOwned, R: ReducerSet> $receiver<T, R> {
            /// Awaits a message. The runtime must have I/O and time enabled.
            ///
            /// If the future is dropped before it completes, no message was taken.
            pub async fn $get(&self) -> Result<T, GetError> {
                self.0.get_async().await
            }
        }
    )+};
}

verbs! {
    PicklingQueue::put_async, PicklingQueue::get_async;
    Sender::send_async, Receiver::recv_async;
}
