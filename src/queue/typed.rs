//! The queue of values.

use std::borrow::Borrow;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handle::{Handle, handle_basics};
use super::raw::{QueueOptions, RawQueue};
use super::{
    GetError, NameError, PartlyPut, PutError, QueueBuilder, Receiver, Sender, Unsent, named,
};
use crate::pickle::{ReducerSet, Standard};
use crate::shm::MemoryError;
use crate::sys::time::Deadline;

/// A queue between any number of threads and processes, which no kill can wedge.
///
/// A message is pickled by `put`, with its large buffers passed through shared memory. When `put`
/// returns the message is in the queue, whatever becomes of the sender, and it goes to exactly one
/// receiver. `R` is the [reducer table](crate::Reducers).
///
/// Clones are handles to the same queue. A handle can be inherited through `fork`, given to
/// [`spawn`](crate::spawn), or sent in a message.
///
/// ```
/// use pickling_queue::{GetError, PicklingQueue};
///
/// let queue = PicklingQueue::<(u32, String)>::new()?;
/// queue.put((7, "cat.png".to_string()))?;
/// assert_eq!(queue.get()?.0, 7);
/// assert!(matches!(queue.try_get(), Err(GetError::Empty)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PicklingQueue<T, R = Standard>(pub(super) Handle<T, R>);

handle_basics!(PicklingQueue);

impl<T> PicklingQueue<T> {
    /// A queue with no capacity, on the pipe transport.
    pub fn new() -> Result<Self, MemoryError> {
        Self::builder().build()
    }

    /// Starts on a queue with a capacity, another transport or a reducer table.
    pub fn builder() -> QueueBuilder<T> {
        QueueBuilder::new(QueueOptions::default())
    }
}

impl<T, R> PicklingQueue<T, R> {
    /// Makes a queue that any program of the same user can [`open`](Self::open) by `name`.
    ///
    /// The name lasts until this process calls [`unlink`](Self::unlink), drops its last handle to
    /// the queue, or ends in any way. While it lasts anyone may join, so it counts as both a
    /// sender and a receiver. The queue itself lives as long as anyone has it.
    ///
    /// ```
    /// use pickling_queue::PicklingQueue;
    ///
    /// let name = format!("jobs-{}", std::process::id());
    /// let here = PicklingQueue::<u32>::create(&name)?;
    /// PicklingQueue::<u32>::open(&name)?.put(7)?; // in any other program
    /// assert_eq!(here.get()?, 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn create(name: &str) -> Result<Self, NameError> {
        QueueBuilder::new(QueueOptions::default()).create(name)
    }

    /// Joins the queue that a running program of the same user made with [`create`](Self::create).
    ///
    /// A process with no arena yet adopts the creator's, and tensors then pass without a copy. So
    /// open the queue before making other queues, large tensors or workers.
    pub fn open(name: &str) -> Result<Self, NameError> {
        RawQueue::open(name, &mut || true).map(|raw| Self(Handle::new(raw)))
    }

    /// Like [`open`](Self::open), but waits up to `timeout` for the queue to be created. So the two
    /// programs may start in either order.
    pub fn open_timeout(name: &str, timeout: Duration) -> Result<Self, NameError> {
        named::once_created(timeout, || Self::open(name))
    }

    /// Parts this handle into halves, each of which notices when all of the other kind are gone.
    ///
    /// A handle that is not split counts as both kinds.
    pub fn split(self) -> (Sender<T, R>, Receiver<T, R>) {
        let (send, receive) = self.0.raw.split();
        (Sender(Handle::new(send)), Receiver(Handle::new(receive)))
    }

    /// Refuses all further puts, and wakes all who wait, in every process. The messages that are
    /// in the queue can still be got.
    ///
    /// It fails only if the program has closed the queue's descriptors.
    pub fn shutdown(&self) -> Result<(), PutError> {
        self.0.raw.shutdown(Deadline::Never)
    }
}

impl<T: Serialize, R: ReducerSet> PicklingQueue<T, R> {
    /// Adds a message, waiting for room if the queue has a capacity.
    ///
    /// An owned value is dropped before it is published. Pass a reference to keep it, as for
    /// another try after an error.
    #[inline]
    pub fn put(&self, value: impl Borrow<T>) -> Result<(), PutError> {
        self.0.put(value, Deadline::Never)
    }

    /// Like [`put`](Self::put), but fails with [`Full`](PutError::Full) rather than wait.
    pub fn try_put(&self, value: impl Borrow<T>) -> Result<(), PutError> {
        self.0.put(value, Deadline::Now)
    }

    /// Like [`put`](Self::put), but waits for at most `timeout`.
    pub fn put_timeout(&self, value: impl Borrow<T>, timeout: Duration) -> Result<(), PutError> {
        self.0.put(value, Deadline::after(timeout))
    }

    /// Like [`try_put`](Self::try_put), but gives the value back if it was not put.
    pub fn try_put_owned(&self, value: T) -> Result<(), Unsent<T>> {
        self.0.offer(value)
    }

    /// Adds messages in order, taking the lock once if there is room for all.
    ///
    /// They are all encoded first, and if one cannot be, none is put. After any other error, those
    /// before the one that failed are in the queue, and the error says how many.
    pub fn put_many(&self, values: impl IntoIterator<Item: Borrow<T>>) -> Result<(), PartlyPut> {
        self.0.put_many(values, Deadline::Never)
    }

    /// Like [`put_many`](Self::put_many), but stops where there is no room.
    pub fn try_put_many(
        &self,
        values: impl IntoIterator<Item: Borrow<T>>,
    ) -> Result<(), PartlyPut> {
        self.0.put_many(values, Deadline::Now)
    }

    /// Like [`put_many`](Self::put_many), but waits for at most `timeout` in all, which may be
    /// `Duration::MAX`.
    pub fn put_many_timeout(
        &self,
        values: impl IntoIterator<Item: Borrow<T>>,
        timeout: Duration,
    ) -> Result<(), PartlyPut> {
        self.0.put_many(values, Deadline::after(timeout))
    }
}

impl<T: DeserializeOwned, R: ReducerSet> PicklingQueue<T, R> {
    /// Takes the oldest message, waiting for one if need be.
    #[inline]
    pub fn get(&self) -> Result<T, GetError> {
        self.0.get(Deadline::Never)
    }

    /// Like [`get`](Self::get), but fails with [`Empty`](GetError::Empty) rather than wait for a
    /// message. It waits up to a second for the lock.
    pub fn try_get(&self) -> Result<T, GetError> {
        self.0.get(Deadline::Now)
    }

    /// Like [`get`](Self::get), but waits for at most `timeout`.
    pub fn get_timeout(&self, timeout: Duration) -> Result<T, GetError> {
        self.0.get(Deadline::after(timeout))
    }

    /// Waits for a message, then takes up to `limit` under one lock and appends them to `into`.
    /// Returns how many.
    ///
    /// If some do not decode, the others are still appended, and the first error is returned.
    pub fn get_many(&self, into: &mut Vec<T>, limit: usize) -> Result<usize, GetError> {
        self.0.get_many(into, limit, Deadline::Never)
    }

    /// Like [`get_many`](Self::get_many), but fails with [`Empty`](GetError::Empty) rather than wait.
    pub fn try_get_many(&self, into: &mut Vec<T>, limit: usize) -> Result<usize, GetError> {
        self.0.get_many(into, limit, Deadline::Now)
    }

    /// Like [`get_many`](Self::get_many), but waits for at most `timeout`.
    pub fn get_many_timeout(
        &self,
        into: &mut Vec<T>,
        limit: usize,
        timeout: Duration,
    ) -> Result<usize, GetError> {
        self.0.get_many(into, limit, Deadline::after(timeout))
    }
}

/// A descriptor for `poll`, which is readable while a message is pending and after a shutdown.
/// Never read from it. Once it has been asked for, emptying the queue costs a system call.
impl<T, R> AsFd for PicklingQueue<T, R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor()
    }
}
