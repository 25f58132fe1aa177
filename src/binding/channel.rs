//! A handle on a queue, with either end, both or none.

use std::fmt;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{HeldBlock, Messages, Voucher};
use crate::queue::{
    GetError, NameError, Pause, PutError, QueueOptions, RawQueue, Stats, Status, Transport, Waiting,
};
use crate::shm::{self, MemoryError};
use crate::sys::time::Deadline;

/// A handle on a queue. Putting without the sending end panics, and so does getting without the
/// receiving end.
pub struct Channel {
    pub(super) raw: RawQueue,
}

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
        Ok(Self { raw: if let Some(name) = name { raw.publish(name)? } else { raw } })
    }

    /// The queue of this name. While its creator is slow to answer, `goes_on` is asked often.
    pub fn open(name: &str, goes_on: &mut dyn FnMut() -> bool) -> Result<Self, NameError> {
        RawQueue::open(name, goes_on).map(|raw| Self { raw })
    }

    /// Gives up the queue's name, if this process created it with one.
    pub fn unlink(&self) {
        self.raw.unlink();
    }

    /// A descriptor that keeps the queue alive on its way to another process.
    pub fn voucher(&self) -> Result<Voucher, MemoryError> {
        self.raw.voucher().map(Voucher)
    }

    /// The descriptors that must follow a voucher there.
    pub fn descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>> {
        self.raw.lend_descriptors()
    }

    /// The handle that a voucher and its descriptors stand for.
    pub fn import(descriptors: Vec<OwnedFd>) -> Result<Self, MemoryError> {
        RawQueue::import(descriptors).map(|raw| Self { raw })
    }

    /// Makes the queue's arena the one in which this process allocates.
    pub fn adopt_arena(&self) {
        shm::move_home(self.raw.arena());
    }

    /// Whether `block` must travel by a voucher: it lies in another arena, and only Python, which
    /// understands that, can be reading.
    pub fn needs_voucher_for(&self, block: &HeldBlock) -> bool {
        !Arc::ptr_eq(block.0.arena(), self.raw.arena())
            && self.raw.for_users().flag.load(Relaxed) != 0
    }

    /// A handle with only these of the ends that this one has. With neither, it holds no name.
    pub fn with_ends(&self, send: bool, receive: bool) -> Self {
        Self { raw: self.raw.with_ends(send, receive) }
    }

    /// Whether it has the sending end.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.raw.can_send()
    }

    /// Whether it has the receiving end.
    #[inline]
    pub fn can_receive(&self) -> bool {
        self.raw.can_receive()
    }

    /// A block that can be sent on this queue, as `fill` leaves it.
    pub fn allocate(
        &self,
        len: usize,
        deadline: Deadline,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<HeldBlock, MemoryError> {
        HeldBlock::filled(self.raw.arena(), len, deadline, fill)
    }

    /// Publishes `messages` in order, waiting only for locks. After an error, such as `Full`, the
    /// rest are still in it.
    #[inline]
    pub fn put(&self, messages: &mut Messages, deadline: Deadline) -> Result<(), PutError> {
        self.raw.put_if_room(messages.0.get(), deadline)
    }

    /// Moves up to `limit` into `messages`, waiting only for locks. It fails with `Empty` if none waits.
    #[inline]
    pub fn get(
        &self,
        messages: &mut Messages,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        self.raw.get_if_any(messages.0.get(), limit, deadline)
    }

    /// Whether the first of `messages` would fit. A peer may change that at any moment.
    #[inline]
    pub fn has_room_for(&self, messages: &mut Messages) -> bool {
        messages.first_weight().is_none_or(|weight| self.status().has_room_for(weight))
    }

    /// A wait for a message, which the caller will try to take unless it `only_looks`.
    pub fn wait_for_message(&self, only_looks: bool, deadline: Deadline) -> Waiting<'_, GetError> {
        self.raw.wait_for_message(only_looks, deadline)
    }

    /// A wait for room for the first of `messages`.
    pub fn wait_for_room(
        &self,
        messages: &mut Messages,
        deadline: Deadline,
    ) -> Waiting<'_, PutError> {
        self.raw.wait_for_room(messages.first_weight().unwrap_or(0), deadline)
    }

    /// What a task of an event loop waits on for a message.
    pub fn pause_for_message(&self) -> Result<Pause, GetError> {
        self.raw.pause_for_message()
    }

    /// What it waits on for room for the first of `messages`.
    pub fn pause_for_room(&self, messages: &mut Messages) -> Result<Pause, PutError> {
        self.raw.pause_for_room(messages.first_weight().unwrap_or(0))
    }

    /// A descriptor that is readable while a message is pending.
    pub fn readiness_fd(&self) -> BorrowedFd<'_> {
        self.raw.readiness_fd()
    }

    /// Whether taking the last message must be followed by [`settle`](Self::settle).
    #[inline]
    pub fn needs_settling(&self) -> bool {
        self.raw.needs_settling()
    }

    /// Makes sure that nobody is woken for nothing, which a get in a hurry can fail to do.
    pub fn settle(&self, deadline: Deadline) {
        self.raw.settle(deadline);
    }

    /// Refuses further puts, and wakes everyone. It takes both ends.
    pub fn shutdown(&self, deadline: Deadline) -> Result<(), PutError> {
        self.raw.shutdown(deadline)
    }

    /// The queue's counts.
    #[inline]
    pub fn status(&self) -> Status<'_> {
        self.raw.status()
    }

    /// Figures about the queue and its arena.
    pub fn stats(&self) -> Stats {
        self.raw.stats()
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("waiting", &self.status().waiting()).finish_non_exhaustive()
    }
}
