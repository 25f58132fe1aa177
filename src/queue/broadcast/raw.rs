//! The broadcast of bytes: the protocol and the slots, on real descriptors.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::bells::Bells;
use super::common::{Common, PLACES, State, Waiter};
use super::protocol::{Host, Protocol, SubscriberPlace};
use super::slots::{SlotRing, Staged};
use super::wait::{Awaited, Wait};
use crate::queue::batch::MessageBatch;
use crate::queue::host::{Bell, Stop};
use crate::queue::named::{self, Published};
use crate::queue::{GetError, NameError, Pause, PutError, ShortPickle, Waiting};
use crate::shm::{self, Anchor, Arena, Mark, MemoryError, Voucher};
use crate::sys::checked::Checked;
use crate::sys::time::Deadline;
use crate::sys::{eventfd, fork, pipe};

/// What a broadcast is made with.
#[derive(Clone, Copy, Debug)]
pub struct BroadcastOptions {
    /// How many of the last messages are kept.
    pub capacity: usize,
    /// Whether a put drops the oldest message even if a subscriber has yet to read it.
    pub overwrite: bool,
}

/// A handle that can publish and subscribe.
#[derive(Clone)]
#[allow(missing_debug_implementations, reason = "only the binding sees it")]
pub struct RawBroadcast {
    common: Arc<Common>,
    write_end: Arc<Checked>,
    /// Only the handles of a named broadcast's creator have this.
    name: Option<Arc<Published>>,
}

impl RawBroadcast {
    /// The deadline is for the arena's lock.
    pub fn new(options: BroadcastOptions, deadline: Deadline) -> Result<Self, MemoryError> {
        let capacity = options.capacity.max(1);
        let slots = SlotRing::new(&shm::home()?, capacity, deadline)?;
        let anchor = Anchor::<State>::new(slots.lease(), deadline, |new| {
            let control = &mut new.state.control;
            control.capacity = (capacity as u64).into();
            control.overwrites = u64::from(options.overwrite).into();
            control.lock.0.init();
            let start = Mark { segment: slots.lease().block(), ..Mark::default() };
            new.ledger.tail.set(start);
            new.ledger.head.set(start);
        })?;
        let (read_end, write_end) = pipe::open()?;
        let bells = Bells::new(eventfd::open()?, eventfd::open()?, read_end)?;
        Ok(Self::assemble(Common::new(anchor, slots, bells), write_end)?)
    }

    fn assemble(common: Common, write_end: OwnedFd) -> io::Result<Self> {
        Ok(Self { common: common.into(), write_end: Checked::new(write_end)?.into(), name: None })
    }

    /// Four descriptors from which another process can make this handle.
    pub(in crate::queue) fn export(&self) -> Result<Vec<OwnedFd>, MemoryError> {
        self.voucher()?.followed_by(self.lend_descriptors()?)
    }

    /// The first of those, which keeps the broadcast alive on the way.
    pub(crate) fn voucher(&self) -> Result<Voucher, MemoryError> {
        self.common.anchor.export()
    }

    /// The other three, which the handle has anyway.
    pub(crate) fn lend_descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>> {
        let bell = |bell| self.common.bells.descriptor(bell);
        Ok(vec![bell(Bell::Message)?, bell(Bell::Room)?, self.write_end.get()?])
    }

    /// The handle that those four stand for.
    pub fn import(descriptors: Vec<OwnedFd>) -> Result<Self, MemoryError> {
        let refusal = || MemoryError::Incompatible("it is a queue, and not a broadcast".into());
        let [voucher, message, room, write_end] = descriptors.try_into().map_err(|_| refusal())?;
        let anchor = Anchor::<()>::import(voucher)?.cast().ok_or_else(refusal)?;
        let bells = Bells::new(message, room, pipe::read_end_of(&write_end)?.ok_or_else(refusal)?)?;
        let slots = SlotRing::of(&anchor)?;
        Ok(Self::assemble(Common::new(anchor, slots, bells), write_end)?)
    }

    /// Lets other programs open it by `name`.
    pub fn publish(self, name: &str) -> Result<Self, NameError> {
        let served = self.clone();
        let published = Published::new(name, move || served.export())?;
        self.common.anchor.label.set_name(name);
        Ok(Self { name: Some(published.into()), ..self })
    }

    /// The broadcast of this name. While its creator is slow to answer, `goes_on` is asked often.
    pub fn open(name: &str, goes_on: &mut dyn FnMut() -> bool) -> Result<Self, NameError> {
        Ok(Self::import(named::fetch(name, goes_on)?)?)
    }

    /// Gives up the name, if this process created the broadcast with one.
    pub fn unlink(&self) {
        self.name.iter().for_each(|name| name.withdraw());
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arc<Arena> {
        self.common.anchor.arena()
    }

    /// The number that stands for it in [`stats`](crate::stats).
    pub fn id(&self) -> u64 {
        self.common.anchor.label.id
    }

    pub(crate) fn options(&self) -> BroadcastOptions {
        let (capacity, overwrite) = (self.common.capacity() as usize, self.common.overwrites());
        BroadcastOptions { capacity, overwrite }
    }

    /// Publishes the messages of `batch` in order. After an error, the rest are still in it.
    #[inline]
    pub(crate) fn put(&self, batch: &mut MessageBatch, deadline: Deadline) -> Result<(), PutError> {
        self.put_with(batch, deadline, || {
            Wait::new(&*self.common, Awaited::Room, deadline).until_ready()
        })
    }

    /// Like [`put`](Self::put), but it waits only for locks, and else fails with `Full`.
    #[inline]
    pub(crate) fn put_if_room(
        &self,
        batch: &mut MessageBatch,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        self.put_with(batch, deadline, || Err(Stop::WouldWait))
    }

    #[inline]
    fn put_with(
        &self,
        batch: &mut MessageBatch,
        deadline: Deadline,
        wait_for_room: impl Fn() -> Result<(), Stop>,
    ) -> Result<(), PutError> {
        let (common, token) = (&*self.common, self.arena().token(deadline)?);
        while let Some(&envelope) = batch.envelopes.front() {
            if envelope.descriptors > 0 {
                let cause = "a broadcast carries no files, sockets or queues; send them on a queue";
                return Err(PutError::Io(io::Error::new(io::ErrorKind::InvalidInput, cause)));
            }
            let message = Staged::new(batch, self.arena(), deadline)?;
            let writing = loop {
                match common.try_begin_put(deadline)? {
                    Some(writing) => break writing,
                    None => wait_for_room()?,
                }
            };
            common.slots.append((common, &common.anchor), writing, &message, token, deadline)?;
            batch.envelopes.pop_front();
            batch.take_bytes(envelope.len);
            batch.leases.drain(..envelope.leases);
        }
        self.arena().tidy_if_due();
        Ok(())
    }

    /// Publishes a short pickle of Python's, if that takes no wait for room. Otherwise nothing has
    /// changed, and the long way will meet the same obstacle or error.
    #[inline]
    pub(crate) fn put_given(&self, pickle: &[u8], deadline: Deadline) -> Option<()> {
        let (common, message) = (&*self.common, Staged::given(pickle)?);
        let token = self.arena().token(deadline).ok()?;
        let writing = common.try_begin_put(deadline).ok()??;
        common.slots.append((common, &common.anchor), writing, &message, token, deadline).ok()?;
        self.arena().tidy_if_due();
        Some(())
    }

    /// Refuses further puts, and wakes everyone.
    pub fn shutdown(&self, deadline: Deadline) -> Result<(), PutError> {
        Ok(self.common.shut_down(self.arena().token(deadline)?, deadline)?)
    }

    /// The deadline is for locks. Unless it `may_be_late`, it must lose nothing that it is owed.
    pub fn subscribe(
        &self,
        may_be_late: bool,
        deadline: Deadline,
    ) -> Result<RawSubscriber, MemoryError> {
        let (generation, token) = (fork::generation(), self.arena().token(deadline)?);
        let Some(place) = self.common.join(token, deadline).map_err(|_| MemoryError::Busy)? else {
            let cause = format!("a broadcast takes {PLACES} subscribers at a time; drop some");
            return Err(MemoryError::Subscription(cause));
        };
        let new =
            RawSubscriber { common: self.common.clone(), place, generation, missed: 0.into() };
        match new.place().next() {
            dropped if dropped == 0 || may_be_late || self.common.overwrites() => Ok(new),
            dropped => Err(MemoryError::Subscription(format!(
                "the broadcast has dropped its first {dropped} messages; call wait_for_subscribers \
                 before the first put, or do without them: subscribe(late=True) in Python, and \
                 subscribe_late in Rust"
            ))),
        }
    }

    /// How many subscribers live.
    pub fn subscribers(&self) -> usize {
        self.common.subscribers()
    }

    /// A wait for `count` subscribers.
    pub fn wait_for_subscribers(&self, count: usize, deadline: Deadline) -> Waiting<'_, PutError> {
        Waiter::new(&self.common, Awaited::Subscribers(count), deadline).into()
    }

    pub(crate) fn wait_for_room(&self, deadline: Deadline) -> Waiting<'_, PutError> {
        Waiter::new(&self.common, Awaited::Room, deadline).into()
    }

    /// What a task of an event loop waits on for room.
    pub(crate) fn pause_for_room(&self) -> Result<Pause, PutError> {
        Ok(self.common.pause(Awaited::Room)?)
    }
}

/// A place on a broadcast. It belongs to the process that took it, since it ends with that process.
#[allow(missing_debug_implementations, reason = "only the binding sees it")]
pub struct RawSubscriber {
    common: Arc<Common>,
    place: usize,
    generation: u32,
    missed: AtomicU64,
}

impl RawSubscriber {
    #[inline]
    fn place(&self) -> &SubscriberPlace<AtomicU64> {
        &self.common.places()[self.place]
    }

    /// Waits for a message, and adds it to `batch`.
    #[inline]
    pub(crate) fn get(&self, batch: &mut MessageBatch, deadline: Deadline) -> Result<(), GetError> {
        loop {
            match self.get_if_any(batch, deadline) {
                Err(GetError::Empty) => {}
                outcome => return outcome,
            }
            Wait::new(&*self.common, Awaited::Message(self.place), deadline).until_ready()?;
        }
    }

    /// Like [`get`](Self::get), but it fails with `Empty` rather than wait.
    #[inline]
    pub(crate) fn get_if_any(
        &self,
        batch: &mut MessageBatch,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        self.check_owner()?;
        let (common, sizes) = (&*self.common, (batch.bytes.len(), batch.leases.len()));
        // The loop goes round again only if a whole put, or another thread's get, has come in between.
        loop {
            let turn = common.turn(self.place())?.ok_or(GetError::Empty)?;
            let is_intact = || common.is_intact(self.place(), turn);
            let read = common.slots.read(common, turn.number, is_intact, batch, deadline);
            if let Ok(Some((envelope, _))) = read
                && common.finish(self.place(), turn)
            {
                if turn.skipped > 0 {
                    self.missed.fetch_add(turn.skipped, Relaxed);
                }
                batch.envelopes.push_back(envelope);
                return Ok(());
            }
            batch.bytes.truncate(sizes.0);
            batch.leases.truncate(sizes.1);
            read?;
        }
    }

    /// Takes the next message, if it is such a pickle as [`RawBroadcast::put_given`] sends.
    #[inline]
    pub(crate) fn get_given<'r>(&self, room: &'r mut ShortPickle) -> Option<&'r [u8]> {
        self.check_owner().ok()?;
        let (common, place) = (&*self.common, self.place());
        let turn = common.turn(place).ok()?.filter(|turn| turn.skipped == 0)?;
        let pickle = common.slots.read_given(turn.number, room)?;
        (common.is_intact(place, turn) && common.finish(place, turn)).then_some(pickle)
    }

    /// Fails in a forked child, whose reading would take messages from its parent.
    #[inline]
    fn check_owner(&self) -> Result<(), MemoryError> {
        if self.generation == fork::generation() {
            return Ok(());
        }
        let cause = "a subscriber works only in the process that made it; pass the broadcast, and \
                     subscribe there";
        Err(MemoryError::Incompatible(cause.into()))
    }

    /// How many messages this subscriber could get now.
    #[inline]
    pub fn unread(&self) -> u64 {
        self.common.unread(self.place())
    }

    /// How many messages this subscriber's gets have skipped.
    pub fn missed(&self) -> u64 {
        self.missed.load(Relaxed)
    }

    pub(crate) fn wait_for_message(&self, deadline: Deadline) -> Waiting<'_, GetError> {
        Waiter::new(&self.common, Awaited::Message(self.place), deadline).into()
    }

    /// What a task of an event loop waits on for a message.
    pub(crate) fn pause_for_message(&self) -> Result<Pause, GetError> {
        Ok(self.common.pause(Awaited::Message(self.place))?)
    }
}

impl Drop for RawSubscriber {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            self.common.leave(self.place());
        }
    }
}
