//! The broadcast of values.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::BroadcastBuilder;
use super::raw::{BroadcastOptions, RawBroadcast, RawSubscriber};
use crate::pickle::{Encoder, ReducerSet, Standard};
use crate::queue::batch::MessageBatch;
use crate::queue::{GetError, NameError, PutError};
use crate::shm::MemoryError;
use crate::sys::time::Deadline;

/// A channel on which every [`Subscriber`] gets every message, in one order.
///
/// A message is pickled once, and its tensors are in memory once, however many subscribe. The last
/// `capacity` messages are kept, read or not. `put` waits until every live subscriber has read the
/// one that it would drop, unless the broadcast [overwrites](BroadcastBuilder::overwrite).
///
/// Any process may be killed at any moment: a dead subscriber holds up nobody, and a dead publisher
/// tears no message. A handle can be cloned, inherited through `fork`, given to
/// [`spawn`](crate::spawn), or sent on a queue. Its messages cannot hold descriptors or queues.
///
/// ```
/// use pickling_queue::Broadcast;
///
/// let weights = Broadcast::<Vec<f32>>::builder(1).overwrite(true).build()?;
/// let actor = weights.subscribe()?;
/// weights.put(vec![0.1])?;
/// weights.put(vec![0.2])?;
/// assert_eq!((actor.get()?, actor.missed()), (vec![0.2], 1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Broadcast<T, R = Standard> {
    pub(in crate::queue) raw: RawBroadcast,
    types: PhantomData<fn() -> (T, R)>,
}

impl<T> Broadcast<T> {
    /// A broadcast that keeps `capacity` messages, and loses none. Zero acts as one.
    pub fn new(capacity: usize) -> Result<Self, MemoryError> {
        Self::builder(capacity).build()
    }

    /// Starts on a broadcast that overwrites, or has a name or a reducer table.
    pub fn builder(capacity: usize) -> BroadcastBuilder<T> {
        BroadcastBuilder::new(BroadcastOptions { capacity, overwrite: false })
    }
}

impl<T, R> Broadcast<T, R> {
    pub(in crate::queue) fn of(raw: RawBroadcast) -> Self {
        Self { raw, types: PhantomData }
    }

    /// Joins the broadcast that a running program made with [`create`](BroadcastBuilder::create).
    pub fn open(name: &str) -> Result<Self, NameError> {
        RawBroadcast::open(name, &mut || true).map(Self::of)
    }

    /// Like [`open`](Self::open), but waits up to `timeout` for the broadcast to be created.
    pub fn open_timeout(name: &str, timeout: Duration) -> Result<Self, NameError> {
        crate::queue::named::once_created(timeout, || Self::open(name))
    }

    /// Gives up the name, if this process created the broadcast with one.
    pub fn unlink(&self) {
        self.raw.unlink();
    }

    /// A new subscriber, which starts at the oldest message that is still kept.
    ///
    /// There can be 1,024 at a time. Unless the broadcast overwrites, it is an error if any message
    /// has been dropped already.
    pub fn subscribe(&self) -> Result<Subscriber<T, R>, MemoryError> {
        Ok(Subscriber { raw: self.raw.subscribe(false, Deadline::Never)?, types: PhantomData })
    }

    /// Like [`subscribe`](Self::subscribe), for one that can do without the earlier messages.
    pub fn subscribe_late(&self) -> Result<Subscriber<T, R>, MemoryError> {
        Ok(Subscriber { raw: self.raw.subscribe(true, Deadline::Never)?, types: PhantomData })
    }

    /// How many subscribers live, in all processes. Peers may change that at any moment.
    pub fn subscribers(&self) -> usize {
        self.raw.subscribers()
    }

    /// Waits until there are `count` subscribers, so that none of them misses the first messages.
    ///
    /// It fails with [`Timeout`](PutError::Timeout) or [`Shutdown`](PutError::Shutdown).
    pub fn wait_for_subscribers(&self, count: usize, timeout: Duration) -> Result<(), PutError> {
        let mut waiting = self.raw.wait_for_subscribers(count, Deadline::after(timeout));
        while !waiting.step(|| Deadline::Now)? {}
        Ok(())
    }

    /// Refuses all further puts, and wakes all who wait, in every process. Subscribers still get the
    /// messages that are kept.
    ///
    /// It fails only if the program has closed the broadcast's descriptors.
    pub fn shutdown(&self) -> Result<(), PutError> {
        self.raw.shutdown(Deadline::Never)
    }

    /// The number that stands for this broadcast in [`stats`](crate::stats), and in errors.
    pub fn id(&self) -> u64 {
        self.raw.id()
    }
}

impl<T: Serialize, R: ReducerSet> Broadcast<T, R> {
    /// Publishes a message, waiting for the slowest live subscriber if it must.
    #[inline]
    pub fn put(&self, value: impl Borrow<T>) -> Result<(), PutError> {
        self.put_by(value.borrow(), Deadline::Never)
    }

    /// Like [`put`](Self::put), but fails with [`Full`](PutError::Full) rather than wait.
    pub fn try_put(&self, value: impl Borrow<T>) -> Result<(), PutError> {
        self.put_by(value.borrow(), Deadline::Now)
    }

    /// Like [`put`](Self::put), but waits for at most `timeout`.
    pub fn put_timeout(&self, value: impl Borrow<T>, timeout: Duration) -> Result<(), PutError> {
        self.put_by(value.borrow(), Deadline::after(timeout))
    }

    #[inline]
    fn put_by(&self, value: &T, deadline: Deadline) -> Result<(), PutError> {
        let mut batch = MessageBatch::borrow();
        self.encode(batch.get(), value, deadline)?;
        self.raw.put(batch.get(), deadline)
    }

    #[inline]
    fn encode(
        &self,
        batch: &mut MessageBatch,
        value: &T,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        batch.encode(value, Encoder::new().reducers::<R>(), self.raw.arena(), deadline)
    }
}

impl<T, R> Clone for Broadcast<T, R> {
    fn clone(&self) -> Self {
        Self::of(self.raw.clone())
    }
}

impl<T, R> fmt::Debug for Broadcast<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Broadcast").field(&self.raw.options()).finish()
    }
}

/// One reader of a [`Broadcast`]. It ends when it is dropped, or with its process.
///
/// It works only in the process that made it, so give a worker the broadcast and let it subscribe.
/// Threads may share one, and each message then goes to one of them.
pub struct Subscriber<T, R = Standard> {
    pub(in crate::queue) raw: RawSubscriber,
    types: PhantomData<fn() -> (T, R)>,
}

impl<T, R> Subscriber<T, R> {
    /// How many messages its gets have skipped, because a broadcast that overwrites had dropped them.
    pub fn missed(&self) -> u64 {
        self.raw.missed()
    }

    /// How many messages it could get now. Publishers may change that at any moment.
    pub fn len(&self) -> usize {
        self.raw.unread() as usize
    }

    /// Whether this subscriber has read all that is kept. Publishers may change that at any moment.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T: DeserializeOwned, R: ReducerSet> Subscriber<T, R> {
    /// Gives the next message, waiting for one if need be.
    ///
    /// Once it has read all, it fails with [`Shutdown`](GetError::Shutdown) after a shutdown, and
    /// with [`Disconnected`](GetError::Disconnected) if no process has the [`Broadcast`] any more.
    #[inline]
    pub fn get(&self) -> Result<T, GetError> {
        self.get_by(Deadline::Never)
    }

    /// Like [`get`](Self::get), but fails with [`Empty`](GetError::Empty) rather than wait.
    pub fn try_get(&self) -> Result<T, GetError> {
        self.get_by(Deadline::Now)
    }

    /// Like [`get`](Self::get), but waits for at most `timeout`.
    pub fn get_timeout(&self, timeout: Duration) -> Result<T, GetError> {
        self.get_by(Deadline::after(timeout))
    }

    /// What each [`get`](Self::get) gives, until the broadcast is shut down.
    ///
    /// Any error but [`Decode`](GetError::Decode) is the last item. So if every publisher goes with
    /// no shutdown, as when they are killed, that is [`Disconnected`](GetError::Disconnected).
    pub fn iter(&self) -> impl Iterator<Item = Result<T, GetError>> {
        let mut goes_on = true;
        std::iter::from_fn(move || {
            let got = goes_on.then(|| self.get())?;
            goes_on = matches!(got, Ok(_) | Err(GetError::Decode(_)));
            Some(got).filter(|got| !matches!(got, Err(GetError::Shutdown)))
        })
    }

    #[inline]
    fn get_by(&self, deadline: Deadline) -> Result<T, GetError> {
        let mut batch = MessageBatch::borrow();
        self.raw.get(batch.get(), deadline)?;
        batch.get().decode::<T, R>()
    }
}

impl<T, R> fmt::Debug for Subscriber<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscriber").field("len", &self.len()).finish_non_exhaustive()
    }
}
