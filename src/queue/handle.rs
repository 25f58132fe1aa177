//! What a typed queue and its two halves share: pickling values into a queue of bytes, and out of it.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batch::MessageBatch;
use super::host::Bell;
use super::log::SHORT_PICKLE;
use super::protocol::Protocol;
use super::raw::RawQueue;
use super::single::Taken;
use super::{GetError, PartlyPut, PutError, Unsent};
use crate::pickle::{self, Decoder, Encoder, ReducerSet};
use crate::sys::time::Deadline;

/// What the three public handles are made of. It holds no `T`, so it is `Send` and `Sync` for any.
pub(super) struct Handle<T, R> {
    pub raw: RawQueue,
    types: PhantomData<fn() -> (T, R)>,
}

impl<T, R> Handle<T, R> {
    pub(super) fn new(raw: RawQueue) -> Self {
        Self { raw, types: PhantomData }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.raw.watch();
        self.raw.bell(Bell::Message)
    }
}

impl<T: Serialize, R: ReducerSet> Handle<T, R> {
    /// The value is dropped once it is encoded, so the receiver of an owned tensor holds it alone.
    #[inline]
    pub(super) fn put(&self, value: impl Borrow<T>, deadline: Deadline) -> Result<(), PutError> {
        let mut batch = MessageBatch::borrow();
        let (batch, encoder) = (batch.get(), Encoder::new().reducers::<R>());
        batch.encode_bare(value.borrow(), encoder, self.raw.arena(), deadline)?;
        drop(value);
        if batch.is_bare() {
            self.raw.put_bare(batch, deadline)
        } else {
            self.raw.put(batch, deadline)
        }
    }

    /// Like [`put`](Self::put), for each of `values`.
    pub(super) fn put_many(
        &self,
        values: impl IntoIterator<Item: Borrow<T>>,
        deadline: Deadline,
    ) -> Result<(), PartlyPut> {
        let mut batch = MessageBatch::borrow();
        let (batch, encoder) = (batch.get(), Encoder::new().reducers::<R>());
        for value in values {
            let encoded = batch.encode(value.borrow(), encoder, self.raw.arena(), deadline);
            encoded.map_err(|error| PartlyPut { count: 0, error })?;
        }
        let all = batch.envelopes.len();
        let outcome = self.raw.put(batch, deadline);
        outcome.map_err(|error| PartlyPut { count: all - batch.envelopes.len(), error })
    }

    pub(super) fn offer(&self, value: T) -> Result<(), Unsent<T>> {
        self.put(&value, Deadline::Now).map_err(|error| Unsent { value, error })
    }
}

impl<T: DeserializeOwned, R: ReducerSet> Handle<T, R> {
    #[inline]
    pub(super) fn get(&self, deadline: Deadline) -> Result<T, GetError> {
        match self.raw.get_one(&mut [MaybeUninit::uninit(); SHORT_PICKLE], deadline)? {
            Taken::Pickle(pickle) => match pickle::read_plain(pickle) {
                Some(value) => Ok(value),
                None => {
                    let decoder = Decoder::new().reducers::<R>();
                    decoder.decode(pickle, Some(Vec::new())).map_err(GetError::Decode)
                }
            },
            Taken::Batch(mut batch) => batch.get().decode::<T, R>(),
        }
    }

    pub(super) fn get_many(
        &self,
        into: &mut Vec<T>,
        limit: usize,
        deadline: Deadline,
    ) -> Result<usize, GetError> {
        if limit == 0 {
            return Ok(0);
        }
        let mut batch = MessageBatch::borrow();
        self.raw.get(batch.get(), limit, deadline)?;
        let count = batch.get().envelopes.len();
        let mut outcome = Ok(count);
        for _ in 0..count {
            match batch.get().decode::<T, R>() {
                Ok(value) => into.push(value),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }
}

/// What every kind of handle has.
macro_rules! handle_basics {
    ($type:ident) => {
        impl<T, R> $type<T, R> {
            /// The number of unread messages. Peers may change it at any moment.
            pub fn len(&self) -> usize {
                $crate::queue::protocol::Protocol::len(&self.0.raw) as usize
            }

            /// Whether no message is unread. Peers may change that at any moment.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// How many unread messages it takes, if that is limited.
            pub fn capacity(&self) -> Option<usize> {
                self.0.raw.status().capacity().map(|messages| messages.max(1) as usize)
            }

            /// Whether even the smallest message would have to wait. Peers may change that at any
            /// moment.
            pub fn is_full(&self) -> bool {
                !$crate::queue::protocol::Protocol::has_room(&self.0.raw, 1)
            }

            /// Figures about the queue and its arena. Getting them frees what dead processes held.
            pub fn stats(&self) -> $crate::memory::Stats {
                self.0.raw.stats()
            }

            /// The number that stands for this queue in [`stats`](crate::stats), and in errors.
            pub fn id(&self) -> u64 {
                self.0.raw.common.anchor.label.id
            }

            /// The queue of bytes under it.
            #[inline]
            pub(crate) fn raw(&self) -> &$crate::queue::RawQueue {
                &self.0.raw
            }

            /// Gives up the queue's name, if this process created it with one.
            pub fn unlink(&self) {
                self.0.raw.unlink();
            }
        }

        impl<T, R> Clone for $type<T, R> {
            fn clone(&self) -> Self {
                Self(Handle::new(self.0.raw.clone()))
            }
        }

        impl<T, R> std::fmt::Debug for $type<T, R> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}
pub(super) use handle_basics;
