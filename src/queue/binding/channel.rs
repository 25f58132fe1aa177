//! A handle on a queue, with either end, both or none.

use std::fmt;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Block, Messages, Tally, Voucher};
use crate::queue::protocol::{Bell, Host, Protocol};
use crate::queue::raw::{Options, RawQueue};
use crate::queue::{GetError, NameError, PutError, Stats, Transport};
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
        let options = Options { capacity, capacity_bytes, transport: Transport::Ring };
        let raw = RawQueue::new(options, deadline)?;
        raw.common.anchor.state.is_for_python.store(name.is_none().into(), Relaxed);
        Ok(Self { raw: if let Some(name) = name { raw.publish(name)? } else { raw } })
    }

    /// The queue of this name. While its creator is slow to answer, `goes_on` is asked often.
    pub fn open(name: &str, goes_on: &mut dyn FnMut() -> bool) -> Result<Self, NameError> {
        RawQueue::open(name, goes_on).map(|raw| Self { raw })
    }

    /// Gives up the queue's name, if this process created it with one.
    pub fn unlink(&self) {
        self.raw.name.iter().for_each(|name| name.withdraw());
    }

    /// A descriptor that keeps the queue alive on its way to another process.
    pub fn voucher(&self) -> Result<Voucher, MemoryError> {
        self.raw.common.anchor.export().map(Voucher)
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
    pub fn needs_voucher_for(&self, block: &Block) -> bool {
        !Arc::ptr_eq(block.0.arena(), self.raw.arena())
            && self.raw.common.anchor.state.is_for_python.load(Relaxed) != 0
    }

    /// A handle with only these of the ends that this one has. With neither, it holds no name.
    pub fn with_ends(&self, send: bool, receive: bool) -> Self {
        let RawQueue { common, send: sender, receive: receiver, name } = self.raw.clone();
        let (send, receive) = (sender.filter(|_| send), receiver.filter(|_| receive));
        let name = name.filter(|_| send.is_some() || receive.is_some());
        Self { raw: RawQueue { common, send, receive, name } }
    }

    /// Whether it has the sending end.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.raw.send.is_some()
    }

    /// Whether it has the receiving end.
    #[inline]
    pub fn can_receive(&self) -> bool {
        self.raw.receive.is_some()
    }

    /// A block that can be sent on this queue, as `fill` leaves it.
    pub fn allocate(
        &self,
        len: usize,
        deadline: Deadline,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Block, MemoryError> {
        Block::filled(self.raw.arena(), len, deadline, fill)
    }

    /// Publishes `messages` in order, waiting only for locks. After an error, such as `Full`, the
    /// rest are still in it.
    #[inline]
    pub fn put(&self, messages: &mut Messages, deadline: Deadline) -> Result<(), PutError> {
        if self.raw.is_piped() {
            self.raw.send_end().pipe.get().map_err(MemoryError::Os)?;
        }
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
        if self.raw.is_piped() {
            self.raw.common.pipe.get().map_err(MemoryError::Os)?;
        }
        self.raw.get_if_any(messages.0.get(), limit, deadline)
    }

    /// Whether the first of `messages` would fit. A peer may change that at any moment.
    #[inline]
    pub fn has_room_for(&self, messages: &mut Messages) -> bool {
        let first = messages.0.get().envelopes.front();
        !self.raw.is_bounded() || first.is_none_or(|first| self.raw.likely_has_room(first.weight))
    }

    /// Whether a message waits. A peer may change that at any moment.
    #[inline]
    pub fn has_message(&self) -> bool {
        self.raw.likely_has_message()
    }

    /// A descriptor that is readable while a message is pending.
    pub fn watch(&self) -> BorrowedFd<'_> {
        self.raw.watch();
        self.raw.bell(Bell::Message)
    }

    /// Whether taking the last message must be followed by [`settle`](Self::settle).
    #[inline]
    pub fn needs_settling(&self) -> bool {
        self.raw.wants_prompt_silence()
    }

    /// Makes sure that nobody is woken for nothing, which a get in a hurry can fail to do.
    pub fn settle(&self, deadline: Deadline) {
        let _ = self.raw.silence_messages(deadline.one_turn());
    }

    /// How many messages wait. A peer may change that at any moment.
    #[inline]
    pub fn waiting(&self) -> u64 {
        self.raw.len()
    }

    /// How many messages have ever been put.
    pub fn sent(&self) -> u64 {
        self.raw.ledger().tail.number()
    }

    /// The most messages that may wait.
    pub fn capacity(&self) -> Option<u64> {
        Some(self.raw.control().capacity.load(Relaxed)).filter(|&limit| limit != u64::MAX)
    }

    /// Whether even the shortest message would have to wait.
    pub fn is_full(&self) -> bool {
        !self.raw.has_room(1)
    }

    /// How many writers have been found dead with the lock.
    pub fn dead_writers(&self) -> u64 {
        self.raw.control().write.lock.recoveries()
    }

    /// A count that all handles share, and that the queue itself never touches.
    pub fn tally(&self) -> &Tally {
        &self.raw.common.anchor.state.tally
    }

    /// Refuses further puts, and wakes everyone. It takes both ends.
    pub fn shut_down(&self, deadline: Deadline) -> Result<(), PutError> {
        Ok(self.raw.shut_down(deadline)?)
    }

    /// The number that stands for the queue in [`stats`](crate::stats).
    pub fn id(&self) -> u64 {
        self.raw.common.anchor.label.id
    }

    /// How often the write lock, the read lock and the arena's lock had to be waited for, and how
    /// many blocks were made under the last. The benchmarks count these.
    pub fn lock_counts(&self) -> [u64; 4] {
        let (control, (waits, blocks)) = (self.raw.control(), self.raw.arena().lock_counts());
        [control.write.lock.contentions(), control.read.lock.contentions(), waits, blocks]
    }

    /// Figures about the queue and its arena.
    pub fn stats(&self) -> Stats {
        self.raw.stats()
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("waiting", &self.waiting()).finish_non_exhaustive()
    }
}
