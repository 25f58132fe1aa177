//! Sending and receiving in a tokio task.
//!
//! Each attempt is an ordinary call that does not wait, and a future awaits only between attempts.
//! So it is never cancelled with a message half-way.

use std::io;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::batch::Batch;
use super::protocol::{Bell, Protocol};
use super::raw::RawQueue;
use super::typed::Handle;
use super::{GetError, PicklingQueue, PutError, Receiver, Sender};
use crate::pickle::ReducerSet;
use crate::sys::time::Deadline;

/// A deadline that spares the runtime even the wait for a lock.
fn at_once() -> Deadline {
    Deadline::At(Instant::now())
}

/// Waits until another attempt is worth making.
async fn pause(queue: &RawQueue, bell: Bell, silenced: bool, ready: bool) -> io::Result<()> {
    if silenced {
        // A new registration reports the bell's present state, so no ring can be missed.
        let bell = queue.bell(bell).try_clone_to_owned()?;
        #[allow(
            deprecated,
            reason = "it is sound for an owned descriptor, and older tokio has no other"
        )]
        AsyncFd::with_interest(bell, Interest::READABLE)?.readable().await?.retain_ready();
    } else if !ready {
        // Somebody holds a lock, and there is nothing to wait on for that.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

impl<T: Serialize, R: ReducerSet> Handle<T, R> {
    fn put_async<'a>(
        &'a self,
        value: &T,
    ) -> impl Future<Output = Result<(), PutError>> + Send + use<'a, T, R> {
        let (raw, mut batch) = (&self.raw, Batch::default());
        let encoded = self.encode(&mut batch, [value], Deadline::Now);
        async move {
            encoded?;
            tokio::task::coop::consume_budget().await;
            let weight = batch.envelopes[0].weight;
            loop {
                let (silenced, ready) = match raw.put(&mut batch, at_once()) {
                    Err(PutError::Timeout) => {
                        (raw.silence_room(weight, at_once()), raw.has_room(weight))
                    }
                    Err(PutError::Busy) => (false, false),
                    outcome => return outcome,
                };
                pause(raw, Bell::Room, silenced, ready).await.map_err(PutError::Io)?;
            }
        }
    }
}

impl<T: DeserializeOwned, R: ReducerSet> Handle<T, R> {
    async fn get_async(&self) -> Result<T, GetError> {
        tokio::task::coop::consume_budget().await;
        loop {
            let (silenced, ready) = match self.get(at_once()) {
                Err(GetError::Timeout) => {
                    (self.raw.silence_messages(at_once()), self.raw.has_message())
                }
                Err(GetError::Busy) => (false, false),
                outcome => return outcome,
            };
            pause(&self.raw, Bell::Message, silenced, ready).await.map_err(GetError::Io)?;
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
