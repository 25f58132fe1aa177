//! The two sides of a channel of finished pickles.
//!
//! A queue is both a [`Sink`] and a [`Source`], a broadcast is a sink, and its subscriber a source.
//! No call here waits for a peer, since Python must run its signal handlers meanwhile. The caller
//! steps through a [`Waiting`] instead, or has its event loop wait on a [`Pause`].

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{HeldBlock, Messages, Voucher};
use crate::queue::{
    GetError, NameError, Pause, PutError, QueueOptions, RawBroadcast, RawQueue, RawSubscriber,
    ShortPickle, Transport, Waiting,
};
use crate::shm::{self, Arena, MemoryError};
use crate::sys::time::Deadline;

pub(super) trait InArena {
    fn arena(&self) -> &Arc<Arena>;
}

/// Where messages are put. A queue's handle must have the sending end.
#[allow(private_bounds, reason = "the arena is not the package's to see")]
pub trait Sink: InArena + Send + Sync + 'static {
    /// Publishes `messages` in order, waiting only for locks. After an error, such as `Full`, the
    /// rest are still in it.
    fn try_put(&self, messages: &mut Messages, deadline: Deadline) -> Result<(), PutError>;

    /// A shortcut for a message that is only a pickle of up to [`MAX_INLINE`](super::MAX_INLINE) bytes.
    /// If it returns false, nothing has been sent, and [`try_put`](Self::try_put) is to be used.
    fn put_plain(&self, pickle: &[u8], deadline: Deadline) -> bool;

    /// False only if the first of `messages` would not have fitted at some moment during the call.
    fn has_room_for(&self, _messages: &mut Messages) -> bool {
        true
    }

    /// A wait for room for the first of `messages`.
    fn room_wait(&self, messages: &mut Messages, deadline: Deadline) -> Waiting<'_, PutError>;

    /// What a task of an event loop waits on for that room.
    fn room_pause(&self, messages: &mut Messages) -> Result<Pause, PutError>;

    /// Whether a Rust program can be among the readers.
    fn may_reach_rust(&self) -> bool {
        true
    }

    /// A descriptor that keeps the channel alive on its way to another process.
    fn keepalive(&self) -> Result<Voucher, MemoryError>;

    /// The descriptors that must follow the [`keepalive`](Self::keepalive) there.
    fn descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>>;

    /// A block that can be sent on this channel, as `fill` leaves it.
    fn allocate(
        &self,
        len: usize,
        deadline: Deadline,
        fill: &dyn Fn(&mut [u8]),
    ) -> Result<HeldBlock, MemoryError> {
        HeldBlock::filled(self.arena(), len, deadline, fill)
    }

    /// Whether `block` must travel by a voucher: it lies in another arena, and only Python, which
    /// understands that, can be reading.
    fn needs_voucher_for(&self, block: &HeldBlock) -> bool {
        !Arc::ptr_eq(block.0.arena(), self.arena()) && !self.may_reach_rust()
    }

    /// Makes the channel's arena the one in which this process allocates.
    fn adopt_arena(&self) {
        shm::move_home(self.arena());
    }
}

/// Where messages are got. A queue's handle must have the receiving end.
pub trait Source: Send + Sync + 'static {
    /// Moves up to `limit` into `messages`, waiting only for locks. Fails with `Empty` if none waits.
    fn try_get(
        &self,
        messages: &mut Messages,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError>;

    /// A shortcut for a first message that is only a short pickle of Python's. It takes no other.
    fn get_plain<'r>(&self, room: &'r mut ShortPickle, deadline: Deadline) -> Option<&'r [u8]>;

    /// Whether a get is worth trying before any wait, and needs no [`tidy`](Self::tidy) after it.
    fn is_worth_trying(&self) -> bool {
        true
    }

    /// Makes sure that nobody is woken for nothing, which a get in a hurry can fail to do.
    fn tidy(&self, _deadline: Deadline) {}

    /// A wait for a message, which the caller will try to take.
    fn message_wait(&self, deadline: Deadline) -> Waiting<'_, GetError>;

    /// What a task of an event loop waits on for a message.
    fn message_pause(&self) -> Result<Pause, GetError>;
}

impl RawQueue {
    /// A new queue on the ring transport, which others can open if it has a `name`.
    pub fn for_python(
        capacity: Option<usize>,
        capacity_bytes: Option<usize>,
        name: Option<&str>,
        deadline: Deadline,
    ) -> Result<Self, NameError> {
        let options = QueueOptions { capacity, capacity_bytes, transport: Transport::Ring };
        let queue = Self::new(options, deadline)?;
        // The flag says that only Python can have the queue, since Rust could only open it by name.
        queue.for_users().flag.store(name.is_none().into(), Relaxed);
        if let Some(name) = name { queue.publish(name) } else { Ok(queue) }
    }
}

impl InArena for RawQueue {
    #[inline]
    fn arena(&self) -> &Arc<Arena> {
        self.arena()
    }
}

impl Sink for RawQueue {
    #[inline]
    fn try_put(&self, messages: &mut Messages, deadline: Deadline) -> Result<(), PutError> {
        self.put_if_room(messages.0.get(), deadline)
    }

    #[inline]
    fn put_plain(&self, pickle: &[u8], deadline: Deadline) -> bool {
        self.put_given(pickle, deadline).is_some()
    }

    #[inline]
    fn has_room_for(&self, messages: &mut Messages) -> bool {
        self.status().has_room_for(messages.first_weight())
    }

    fn room_wait(&self, messages: &mut Messages, deadline: Deadline) -> Waiting<'_, PutError> {
        self.wait_for_room(messages.first_weight(), deadline)
    }

    fn room_pause(&self, messages: &mut Messages) -> Result<Pause, PutError> {
        self.pause_for_room(messages.first_weight())
    }

    #[inline]
    fn may_reach_rust(&self) -> bool {
        self.for_users().flag.load(Relaxed) == 0
    }

    fn keepalive(&self) -> Result<Voucher, MemoryError> {
        self.voucher().map(Voucher)
    }

    fn descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>> {
        self.lend_descriptors()
    }
}

impl Source for RawQueue {
    #[inline]
    fn try_get(
        &self,
        messages: &mut Messages,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        if self.for_users().holders.is_following() {
            return self.get_tasks(messages, limit, deadline);
        }
        self.get_if_any(messages.0.get(), limit, deadline)
    }

    #[inline]
    fn get_plain<'r>(&self, room: &'r mut ShortPickle, deadline: Deadline) -> Option<&'r [u8]> {
        let may = self.is_worth_trying() && !self.for_users().holders.is_following();
        may.then(|| self.get_given(room, deadline)).flatten()
    }

    #[inline]
    fn is_worth_trying(&self) -> bool {
        self.status().has_message() && !self.needs_settling()
    }

    #[inline]
    fn tidy(&self, deadline: Deadline) {
        if self.needs_settling() && self.status().waiting() == 0 {
            self.settle(deadline);
        }
    }

    fn message_wait(&self, deadline: Deadline) -> Waiting<'_, GetError> {
        self.wait_for_message(false, deadline)
    }

    fn message_pause(&self) -> Result<Pause, GetError> {
        self.pause_for_message()
    }
}

impl InArena for RawBroadcast {
    #[inline]
    fn arena(&self) -> &Arc<Arena> {
        self.arena()
    }
}

impl Sink for RawBroadcast {
    #[inline]
    fn try_put(&self, messages: &mut Messages, deadline: Deadline) -> Result<(), PutError> {
        self.put_if_room(messages.0.get(), deadline)
    }

    #[inline]
    fn put_plain(&self, pickle: &[u8], deadline: Deadline) -> bool {
        self.put_given(pickle, deadline).is_some()
    }

    fn room_wait(&self, _: &mut Messages, deadline: Deadline) -> Waiting<'_, PutError> {
        self.wait_for_room(deadline)
    }

    fn room_pause(&self, _: &mut Messages) -> Result<Pause, PutError> {
        self.pause_for_room()
    }

    fn keepalive(&self) -> Result<Voucher, MemoryError> {
        self.voucher().map(Voucher)
    }

    fn descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>> {
        self.lend_descriptors()
    }
}

impl Source for RawSubscriber {
    #[inline]
    fn try_get(&self, messages: &mut Messages, _: usize, by: Deadline) -> Result<(), GetError> {
        self.get_if_any(messages.0.get(), by)
    }

    #[inline]
    fn get_plain<'r>(&self, room: &'r mut ShortPickle, _: Deadline) -> Option<&'r [u8]> {
        self.get_given(room)
    }

    fn message_wait(&self, deadline: Deadline) -> Waiting<'_, GetError> {
        self.wait_for_message(deadline)
    }

    fn message_pause(&self) -> Result<Pause, GetError> {
        self.pause_for_message()
    }
}
