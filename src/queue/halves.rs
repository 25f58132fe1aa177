//! The two halves of a queue, with the names that crossbeam-channel gives their methods.

use std::borrow::Borrow;
use std::fmt;
use std::iter::FusedIterator;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handle::{Handle, handle_basics};
use super::{GetError, PartlyPut, PutError, Unsent, senders};
use crate::pickle::{ReducerSet, Standard};
use crate::sys::time::Deadline;

/// The sending half of a [`PicklingQueue`](crate::PicklingQueue).
///
/// Sending fails with [`Disconnected`](PutError::Disconnected) once every receiver has been
/// dropped, or its process has ended in any way.
pub struct Sender<T, R = Standard>(pub(super) Handle<T, R>);

/// The receiving half of a [`PicklingQueue`](crate::PicklingQueue).
///
/// Once the queue is empty and every sender is gone, receiving fails with
/// [`Disconnected`](GetError::Disconnected) if all were dropped, and else with
/// [`SenderDied`](GetError::SenderDied).
///
/// ```
/// use pickling_queue::PicklingQueue;
///
/// let (sender, receiver) = PicklingQueue::<u32>::new()?.split();
/// sender.send_many([1, 2, 3])?;
/// drop(sender);
/// assert_eq!(receiver.iter().sum::<Result<u32, _>>()?, 6);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Receiver<T, R = Standard>(pub(super) Handle<T, R>);

handle_basics!(Sender);
handle_basics!(Receiver);

impl<T, R> Sender<T, R> {
    /// Like the [queue's](crate::PicklingQueue::shutdown). It stops every other sender too.
    pub fn shutdown(&self) -> Result<(), PutError> {
        self.0.raw.shutdown(Deadline::Never)
    }
}

impl<T, R> Receiver<T, R> {
    /// Like the [queue's](crate::PicklingQueue::shutdown). It needs a descriptor for a moment, and
    /// changes nothing if it gets none.
    pub fn shutdown(&self) -> Result<(), PutError> {
        self.0.raw.shutdown(Deadline::Never)
    }
}

impl<T: Serialize, R: ReducerSet> Sender<T, R> {
    /// Like [`put`](crate::PicklingQueue::put).
    #[inline]
    pub fn send(&self, value: impl Borrow<T>) -> Result<(), PutError> {
        self.0.put(value, Deadline::Never)
    }

    /// Like [`try_put`](crate::PicklingQueue::try_put).
    pub fn try_send(&self, value: impl Borrow<T>) -> Result<(), PutError> {
        self.0.put(value, Deadline::Now)
    }

    /// Like [`put_timeout`](crate::PicklingQueue::put_timeout).
    pub fn send_timeout(&self, value: impl Borrow<T>, timeout: Duration) -> Result<(), PutError> {
        self.0.put(value, Deadline::after(timeout))
    }

    /// Like [`send`](Self::send), but waits only until `deadline`.
    pub fn send_deadline(&self, value: impl Borrow<T>, deadline: Instant) -> Result<(), PutError> {
        self.0.put(value, Deadline::At(deadline))
    }

    /// Like [`put_many`](crate::PicklingQueue::put_many).
    pub fn send_many(&self, values: impl IntoIterator<Item: Borrow<T>>) -> Result<(), PartlyPut> {
        self.0.put_many(values, Deadline::Never)
    }

    /// Like [`try_put_owned`](crate::PicklingQueue::try_put_owned).
    pub fn try_send_owned(&self, value: T) -> Result<(), Unsent<T>> {
        self.0.offer(value)
    }

    /// Like [`try_put_many`](crate::PicklingQueue::try_put_many).
    pub fn try_send_many(
        &self,
        values: impl IntoIterator<Item: Borrow<T>>,
    ) -> Result<(), PartlyPut> {
        self.0.put_many(values, Deadline::Now)
    }

    /// Like [`put_many_timeout`](crate::PicklingQueue::put_many_timeout).
    pub fn send_many_timeout(
        &self,
        values: impl IntoIterator<Item: Borrow<T>>,
        timeout: Duration,
    ) -> Result<(), PartlyPut> {
        self.0.put_many(values, Deadline::after(timeout))
    }
}

impl<T: DeserializeOwned, R: ReducerSet> Receiver<T, R> {
    /// Like [`get`](crate::PicklingQueue::get).
    #[inline]
    pub fn recv(&self) -> Result<T, GetError> {
        self.0.get(Deadline::Never)
    }

    /// Like [`try_get`](crate::PicklingQueue::try_get).
    pub fn try_recv(&self) -> Result<T, GetError> {
        self.0.get(Deadline::Now)
    }

    /// Like [`get_timeout`](crate::PicklingQueue::get_timeout).
    pub fn recv_timeout(&self, timeout: Duration) -> Result<T, GetError> {
        self.0.get(Deadline::after(timeout))
    }

    /// Like [`recv`](Self::recv), but waits only until `deadline`.
    pub fn recv_deadline(&self, deadline: Instant) -> Result<T, GetError> {
        self.0.get(Deadline::At(deadline))
    }

    /// Like [`get_many`](crate::PicklingQueue::get_many).
    pub fn recv_many(&self, into: &mut Vec<T>, limit: usize) -> Result<usize, GetError> {
        self.0.get_many(into, limit, Deadline::Never)
    }

    /// Like [`try_get_many`](crate::PicklingQueue::try_get_many).
    pub fn try_recv_many(&self, into: &mut Vec<T>, limit: usize) -> Result<usize, GetError> {
        self.0.get_many(into, limit, Deadline::Now)
    }

    /// Like [`get_many_timeout`](crate::PicklingQueue::get_many_timeout).
    pub fn recv_many_timeout(
        &self,
        into: &mut Vec<T>,
        limit: usize,
        timeout: Duration,
    ) -> Result<usize, GetError> {
        self.0.get_many(into, limit, Deadline::after(timeout))
    }

    /// Waits for each message in turn. It ends quietly once every sender has been dropped, or the
    /// queue has been shut down.
    ///
    /// It goes on after a message that does not decode. Any other error, such as
    /// [`SenderDied`](GetError::SenderDied), is its last item. After that one, the senders in this
    /// worker's arguments count as dead too, so that the death reaches a pipeline's end.
    pub fn iter(&self) -> Iter<'_, T, R> {
        Iter { receiver: self, has_ended: false }
    }

    /// The same as [`iter`](Self::iter).
    pub fn messages(&self) -> Iter<'_, T, R> {
        self.iter()
    }

    /// Like [`iter`](Self::iter), but also ends as soon as the queue is empty.
    pub fn try_iter(&self) -> TryIter<'_, T, R> {
        TryIter { receiver: self, has_ended: false }
    }

    #[inline]
    fn next(&self, deadline: Deadline, has_ended: &mut bool) -> Option<Result<T, GetError>> {
        let got = (!*has_ended).then(|| self.0.get(deadline))?;
        *has_ended = !matches!(got, Ok(_) | Err(GetError::Decode(_) | GetError::Empty));
        match got {
            Err(GetError::Empty | GetError::Disconnected | GetError::Shutdown) => None,
            Err(GetError::SenderDied) => {
                senders::note_death_in_loop();
                Some(got)
            }
            got => Some(got),
        }
    }
}

/// As for [`PicklingQueue`](crate::PicklingQueue). It also hangs up when every sender is gone.
impl<T, R> AsFd for Receiver<T, R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor()
    }
}

/// The iterator of [`Receiver::iter`].
pub struct Iter<'a, T, R = Standard> {
    receiver: &'a Receiver<T, R>,
    has_ended: bool,
}

/// The iterator of [`Receiver::try_iter`].
pub struct TryIter<'a, T, R = Standard> {
    receiver: &'a Receiver<T, R>,
    has_ended: bool,
}

/// Like [`Iter`], but it owns its receiver.
pub struct IntoIter<T, R = Standard> {
    receiver: Receiver<T, R>,
    has_ended: bool,
}

macro_rules! iterators {
    ($($name:ident<$($lifetime:lifetime)?> waits $deadline:ident),+) => {$(
        impl<T: DeserializeOwned, R: ReducerSet> Iterator for $name<$($lifetime,)? T, R> {
            type Item = Result<T, GetError>;

            #[inline]
            fn next(&mut self) -> Option<Self::Item> {
                self.receiver.next(Deadline::$deadline, &mut self.has_ended)
            }
        }

        impl<T, R> fmt::Debug for $name<$($lifetime,)? T, R> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.receiver).finish()
            }
        }
    )+};
}

iterators!(Iter<'_> waits Never, TryIter<'_> waits Now, IntoIter<> waits Never);

impl<T: DeserializeOwned, R: ReducerSet> FusedIterator for Iter<'_, T, R> {}
impl<T: DeserializeOwned, R: ReducerSet> FusedIterator for IntoIter<T, R> {}

impl<T: DeserializeOwned, R: ReducerSet> IntoIterator for Receiver<T, R> {
    type Item = Result<T, GetError>;
    type IntoIter = IntoIter<T, R>;

    fn into_iter(self) -> IntoIter<T, R> {
        IntoIter { receiver: self, has_ended: false }
    }
}

impl<'a, T: DeserializeOwned, R: ReducerSet> IntoIterator for &'a Receiver<T, R> {
    type Item = Result<T, GetError>;
    type IntoIter = Iter<'a, T, R>;

    fn into_iter(self) -> Iter<'a, T, R> {
        self.iter()
    }
}
