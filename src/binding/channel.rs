//! A handle on a queue or a broadcast.

use std::fmt;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{HeldBlock, Messages, Voucher};
use crate::queue::{
    BroadcastOptions, GetError, NameError, Pause, PutError, QueueOptions, RawBroadcast, RawQueue,
    RawSubscriber, Stats, Status, Transport, Waiting,
};
use crate::shm::{self, Arena, MemoryError};
use crate::sys::time::Deadline;

/// A handle through which messages are put, got or both. Using an end that it lacks panics, and so
/// does asking a broadcast what only a queue knows, or the reverse.
pub struct Channel(Flavour);

#[derive(Clone)]
enum Flavour {
    /// With either end, both or none.
    Queue(RawQueue),
    /// It has the sending end.
    Broadcast(RawBroadcast),
    /// It has the receiving end.
    Subscriber(Arc<RawSubscriber>),
}

/// Making, naming and passing on.
impl Channel {
    /// A new queue on the ring transport, which others can open if it has a `name`.
    pub fn new(
        capacity: Option<usize>,
        capacity_bytes: Option<usize>,
        name: Option<&str>,
        deadline: Deadline,
    ) -> Result<Self, NameError> {
        let options = QueueOptions { capacity, capacity_bytes, transport: Transport::Ring };
        let raw = RawQueue::new(options, deadline)?;
        // The flag says that only Python can have the queue, since Rust could only open it by name.
        raw.for_users().flag.store(name.is_none().into(), Relaxed);
        Ok(Self(Flavour::Queue(if let Some(name) = name { raw.publish(name)? } else { raw })))
    }

    /// A new broadcast, which others can open if it has a `name`.
    pub fn new_broadcast(
        capacity: usize,
        overwrite: bool,
        name: Option<&str>,
        deadline: Deadline,
    ) -> Result<Self, NameError> {
        let raw = RawBroadcast::new(BroadcastOptions { capacity, overwrite }, deadline)?;
        Ok(Self(Flavour::Broadcast(if let Some(name) = name { raw.publish(name)? } else { raw })))
    }

    /// The queue or the broadcast of this name. While its creator is slow to answer, `goes_on` is
    /// asked often.
    pub fn open(
        name: &str,
        is_broadcast: bool,
        goes_on: &mut dyn FnMut() -> bool,
    ) -> Result<Self, NameError> {
        Ok(Self(if is_broadcast {
            Flavour::Broadcast(RawBroadcast::open(name, goes_on)?)
        } else {
            Flavour::Queue(RawQueue::open(name, goes_on)?)
        }))
    }

    /// Gives up the name, if this process created the channel with one.
    pub fn unlink(&self) {
        match &self.0 {
            Flavour::Queue(queue) => queue.unlink(),
            _ => self.broadcast().unlink(),
        }
    }

    /// Counts an inherited sending end as this process's.
    pub fn join_senders(&self) {
        if let Flavour::Queue(queue) = &self.0 {
            queue.join_senders();
        }
    }

    /// Counts this process's sending end as dropped, or as dead. The process is about to end.
    pub fn leave_senders(&self, has_failed: bool) {
        if let Flavour::Queue(queue) = &self.0 {
            queue.leave_senders(has_failed);
        }
    }

    /// A descriptor that keeps the channel alive on its way to another process.
    pub fn voucher(&self) -> Result<Voucher, MemoryError> {
        match &self.0 {
            Flavour::Queue(queue) => queue.voucher().map(Voucher),
            _ => self.broadcast().voucher().map(Voucher),
        }
    }

    /// The descriptors that must follow a voucher there.
    pub fn descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>> {
        match &self.0 {
            Flavour::Queue(queue) => queue.lend_descriptors(),
            _ => self.broadcast().lend_descriptors(),
        }
    }

    /// The handle that a voucher and its descriptors stand for.
    pub fn import(descriptors: Vec<OwnedFd>, is_broadcast: bool) -> Result<Self, MemoryError> {
        Ok(Self(if is_broadcast {
            Flavour::Broadcast(RawBroadcast::import(descriptors)?)
        } else {
            Flavour::Queue(RawQueue::import(descriptors)?)
        }))
    }

    /// A handle with only these of the ends that this one has. A queue's with neither holds no name.
    pub fn with_ends(&self, send: bool, receive: bool) -> Option<Self> {
        match &self.0 {
            Flavour::Queue(queue) => Some(Self(Flavour::Queue(queue.with_ends(send, receive)))),
            Flavour::Broadcast(_) => send.then(|| Self(self.0.clone())),
            Flavour::Subscriber(_) => receive.then(|| Self(self.0.clone())),
        }
    }

    /// Whether it has the sending end.
    #[inline]
    pub fn can_send(&self) -> bool {
        match &self.0 {
            Flavour::Queue(queue) => queue.can_send(),
            other => matches!(other, Flavour::Broadcast(_)),
        }
    }

    /// Whether it has the receiving end.
    #[inline]
    pub fn can_receive(&self) -> bool {
        match &self.0 {
            Flavour::Queue(queue) => queue.can_receive(),
            other => matches!(other, Flavour::Subscriber(_)),
        }
    }

    /// The number that stands for it in [`stats`](crate::stats).
    pub fn id(&self) -> u64 {
        match &self.0 {
            Flavour::Queue(queue) => queue.status().id(),
            _ => self.broadcast().id(),
        }
    }

    #[inline]
    pub(super) fn arena(&self) -> &Arc<Arena> {
        match &self.0 {
            Flavour::Queue(queue) => queue.arena(),
            Flavour::Broadcast(broadcast) => broadcast.arena(),
            Flavour::Subscriber(subscriber) => subscriber.arena(),
        }
    }

    /// Makes its arena the one in which this process allocates.
    pub fn adopt_arena(&self) {
        shm::move_home(self.arena());
    }
}

/// Putting.
impl Channel {
    /// Whether `block` must travel by a voucher: it lies in another arena, and only Python, which
    /// understands that, can be reading.
    pub fn needs_voucher_for(&self, block: &HeldBlock) -> bool {
        !Arc::ptr_eq(block.0.arena(), self.arena()) && !self.may_reach_rust()
    }

    /// Whether a Rust program can be among its readers.
    pub fn may_reach_rust(&self) -> bool {
        !matches!(&self.0, Flavour::Queue(queue) if queue.for_users().flag.load(Relaxed) != 0)
    }

    /// A block that can be sent on this channel, as `fill` leaves it.
    pub fn allocate(
        &self,
        len: usize,
        deadline: Deadline,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<HeldBlock, MemoryError> {
        HeldBlock::filled(self.arena(), len, deadline, fill)
    }

    /// Publishes `messages` in order, waiting only for locks. After an error, such as `Full`, the
    /// rest are still in it.
    #[inline]
    pub fn put(&self, messages: &mut Messages, deadline: Deadline) -> Result<(), PutError> {
        match &self.0 {
            Flavour::Queue(queue) => queue.put_if_room(messages.0.get(), deadline),
            _ => self.broadcast().put_if_room(messages.0.get(), deadline),
        }
    }

    /// False only if the first of `messages` would not have fitted at some moment during the call.
    #[inline]
    pub fn has_room_for(&self, messages: &mut Messages) -> bool {
        let Flavour::Queue(queue) = &self.0 else { return true };
        messages.first_weight().is_none_or(|weight| queue.status().has_room_for(weight))
    }

    /// A wait for room for the first of `messages`.
    pub fn wait_for_room(
        &self,
        messages: &mut Messages,
        deadline: Deadline,
    ) -> Waiting<'_, PutError> {
        match &self.0 {
            Flavour::Queue(queue) => {
                queue.wait_for_room(messages.first_weight().unwrap_or(0), deadline)
            }
            _ => self.broadcast().wait_for_room(deadline),
        }
    }

    /// What a task of an event loop waits on for that room.
    pub fn pause_for_room(&self, messages: &mut Messages) -> Result<Pause, PutError> {
        match &self.0 {
            Flavour::Queue(queue) => queue.pause_for_room(messages.first_weight().unwrap_or(0)),
            _ => self.broadcast().pause_for_room(),
        }
    }

    /// Whether it has the ends that [`shutdown`](Self::shutdown) takes. A queue's takes both.
    pub fn can_shut_down(&self) -> bool {
        self.can_send() && (self.can_receive() || matches!(self.0, Flavour::Broadcast(_)))
    }

    /// Refuses further puts, and wakes everyone.
    pub fn shutdown(&self, deadline: Deadline) -> Result<(), PutError> {
        match &self.0 {
            Flavour::Queue(queue) => queue.shutdown(deadline),
            _ => self.broadcast().shutdown(deadline),
        }
    }
}

/// Getting.
impl Channel {
    /// Moves up to `limit` into `messages`, waiting only for locks. It fails with `Empty` if none waits.
    #[inline]
    pub fn get(
        &self,
        messages: &mut Messages,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        match &self.0 {
            Flavour::Queue(queue) if queue.for_users().holders.is_following() => {
                self.get_tasks(messages, limit, deadline)
            }
            Flavour::Queue(queue) => queue.get_if_any(messages.0.get(), limit, deadline),
            _ => self.subscriber().get_if_any(messages.0.get(), deadline),
        }
    }

    /// Whether a get is worth trying before any wait. A subscriber's takes no lock, so it always is.
    #[inline]
    pub fn is_worth_trying(&self) -> bool {
        let Flavour::Queue(queue) = &self.0 else { return true };
        queue.status().has_message() && !queue.needs_settling()
    }

    /// How many wait.
    pub fn waiting(&self) -> u64 {
        match &self.0 {
            Flavour::Queue(queue) => queue.status().waiting(),
            _ => self.subscriber().unread(),
        }
    }

    /// A wait for a message, which the caller will try to take unless it `only_looks`.
    pub fn wait_for_message(&self, only_looks: bool, deadline: Deadline) -> Waiting<'_, GetError> {
        match &self.0 {
            Flavour::Queue(queue) => queue.wait_for_message(only_looks, deadline),
            _ => self.subscriber().wait_for_message(deadline),
        }
    }

    /// What a task of an event loop waits on for a message.
    pub fn pause_for_message(&self) -> Result<Pause, GetError> {
        match &self.0 {
            Flavour::Queue(queue) => queue.pause_for_message(),
            _ => self.subscriber().pause_for_message(),
        }
    }

    /// Whether taking the last message must be followed by [`settle`](Self::settle).
    #[inline]
    pub fn needs_settling(&self) -> bool {
        matches!(&self.0, Flavour::Queue(queue) if queue.needs_settling())
    }
}

/// Only for a queue.
impl Channel {
    #[inline]
    pub(super) fn queue(&self) -> &RawQueue {
        let Flavour::Queue(queue) = &self.0 else { panic!("the channel is not a queue") };
        queue
    }

    /// A descriptor that is readable while a message is pending.
    pub fn readiness_fd(&self) -> BorrowedFd<'_> {
        self.queue().readiness_fd()
    }

    /// Makes sure that nobody is woken for nothing, which a get in a hurry can fail to do.
    pub fn settle(&self, deadline: Deadline) {
        self.queue().settle(deadline);
    }

    /// The queue's counts.
    #[inline]
    pub fn status(&self) -> Status<'_> {
        self.queue().status()
    }

    /// Figures about the queue and its arena.
    pub fn stats(&self) -> Stats {
        self.queue().stats()
    }
}

/// Only for a broadcast, or a subscriber.
impl Channel {
    #[inline]
    fn broadcast(&self) -> &RawBroadcast {
        let Flavour::Broadcast(broadcast) = &self.0 else { panic!("the channel is no broadcast") };
        broadcast
    }

    #[inline]
    fn subscriber(&self) -> &RawSubscriber {
        let Flavour::Subscriber(subscriber) = &self.0 else { panic!("the channel cannot get") };
        subscriber
    }

    /// A new subscriber. The deadline is for locks.
    pub fn subscribe(&self, may_be_late: bool, deadline: Deadline) -> Result<Self, MemoryError> {
        Ok(Self(Flavour::Subscriber(self.broadcast().subscribe(may_be_late, deadline)?.into())))
    }

    /// How many subscribers live.
    pub fn subscribers(&self) -> usize {
        self.broadcast().subscribers()
    }

    /// A wait for `count` subscribers.
    pub fn wait_for_subscribers(&self, count: usize, deadline: Deadline) -> Waiting<'_, PutError> {
        self.broadcast().wait_for_subscribers(count, deadline)
    }

    /// How many messages a subscriber's gets have skipped.
    pub fn missed(&self) -> u64 {
        self.subscriber().missed()
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").finish_non_exhaustive()
    }
}
