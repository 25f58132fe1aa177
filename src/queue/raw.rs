//! The queue of bytes: the protocol and the log, on real descriptors.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::batch::MessageBatch;
use super::ends::{Common, Origin, ReceiveEnd, SendEnd};
use super::host::{Bell, Host, Stop};
use super::named::{self, Published};
use super::protocol::{Protocol, Reading, Writing};
use super::state::{ForUsers, State};
use super::wait::{Blocking, SleepHost};
use super::{GetError, NameError, PutError, Transport, log, segment};
use crate::shm::{self, Anchor, Arena, MemoryError, Voucher};
use crate::sys::time::{self, Deadline};
use crate::sys::{fork, pipe, socket, timerfd};

/// A handle with one end of a queue, or both. The typed handles see to it that each end is used
/// only where it is held.
#[derive(Clone)]
#[allow(missing_debug_implementations, reason = "only the binding sees it")]
pub struct RawQueue {
    pub(super) common: Arc<Common>,
    pub(super) send: Option<Arc<SendEnd>>,
    pub(super) receive: Option<Arc<ReceiveEnd>>,
    /// Only the handles of a named queue's creator have this.
    pub(super) name: Option<Arc<Published>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueOptions {
    pub capacity: Option<usize>,
    pub capacity_bytes: Option<usize>,
    pub transport: Transport,
}

impl RawQueue {
    /// The deadline is for the arena's lock.
    pub(crate) fn new(options: QueueOptions, deadline: Deadline) -> Result<Self, MemoryError> {
        // Read first. A fork that it counts already holds up `home` until that fork is over.
        let origin = Origin::Made { forks: fork::count() };
        let (segment, start) = segment::first_segment(&shm::home()?, deadline)?;
        let anchor = Anchor::<State>::new(&segment, deadline, |new| {
            let limit = |limit: Option<usize>| limit.map_or(u64::MAX, |limit| limit as u64).into();
            let state = &mut new.state;
            state.control.capacity = limit(options.capacity);
            state.control.capacity_bytes = limit(options.capacity_bytes);
            state.control.write.lock.init();
            state.control.read.lock.init();
            state.for_users.tally.init();
            state.log.piped = u64::from(options.transport == Transport::Pipe).into();
            new.ledger.tail.set(start);
            new.ledger.head.set(start);
        })?;

        let ((pipe, pipe_in), (send, receive)) = (pipe::open()?, socket::pair()?);
        socket::widen(&send);
        let common = Common::new(anchor, pipe, timerfd::open()?)?;
        Ok(Self::assemble(common, Some((pipe_in, send)), Some(receive), origin)?)
    }

    fn assemble(
        common: Common,
        send: Option<(OwnedFd, OwnedFd)>,
        receive: Option<OwnedFd>,
        origin: Origin,
    ) -> io::Result<Self> {
        let common = Arc::new(common);
        let send = send.map(|(pipe, socket)| SendEnd::new(&common, pipe, socket, origin));
        let receive = receive.map(|socket| ReceiveEnd::new(&common, socket, origin));
        let (send, receive) = (send.transpose()?.map(Arc::new), receive.transpose()?.map(Arc::new));
        Ok(Self { common, send, receive, name: None })
    }

    /// Descriptors from which another process can make this handle: 4 for a half and 5 for both.
    /// The first keeps the queue alive on the way.
    pub(super) fn export(&self) -> Result<Vec<OwnedFd>, MemoryError> {
        self.voucher()?.followed_by(self.lend_descriptors()?)
    }

    /// The first of the exported descriptors.
    pub(crate) fn voucher(&self) -> Result<Voucher, MemoryError> {
        self.common.anchor.export()
    }

    /// The exported descriptors after the first, which the handle has anyway: the alarm, one end of
    /// the pipe, and a socket for each end of the queue.
    pub(crate) fn lend_descriptors(&self) -> io::Result<Vec<BorrowedFd<'_>>> {
        let pipe = self.send.as_ref().map_or(&self.common.pipe, |end| &end.pipe);
        let mut descriptors = vec![self.common.alarm()?, pipe.get()?];
        if let Some(end) = &self.send {
            end.departure.note_copy();
            descriptors.push(end.socket.get()?);
        }
        if let Some(end) = &self.receive {
            end.departure.note_copy();
            descriptors.push(end.socket.get()?);
        }
        Ok(descriptors)
    }

    /// The handle that a voucher and the descriptors that another lent stand for.
    pub fn import(descriptors: Vec<OwnedFd>) -> Result<Self, MemoryError> {
        let (count, mut rest) = (descriptors.len(), descriptors.into_iter());
        let (Some(voucher), Some(alarm), Some(pipe), 4..=5) =
            (rest.next(), rest.next(), rest.next(), count)
        else {
            return Err(MemoryError::Incompatible(format!("{count} descriptors are not a queue")));
        };
        let refusal = || MemoryError::Incompatible("it is a broadcast, and not a queue".into());
        let anchor = Anchor::<()>::import(voucher)?.cast().ok_or_else(refusal)?;
        let (pipe, send) = match pipe::read_end_of(&pipe)? {
            Some(read_end) => (read_end, Some(pipe).zip(rest.next())),
            None => (pipe, None),
        };
        Ok(Self::assemble(Common::new(anchor, pipe, alarm)?, send, rest.next(), Origin::Received)?)
    }

    pub(crate) fn publish(self, name: &str) -> Result<Self, NameError> {
        let served = self.clone();
        let published = Published::new(name, move || served.export())?;
        self.common.anchor.label.set_name(name);
        Ok(Self { name: Some(published.into()), ..self })
    }

    /// The queue of this name. While its creator is slow to answer, `goes_on` is asked often.
    pub fn open(name: &str, goes_on: &mut dyn FnMut() -> bool) -> Result<Self, NameError> {
        Ok(Self::import(named::fetch(name, goes_on)?)?)
    }

    /// Gives up the queue's name, if this process created it with one.
    pub fn unlink(&self) {
        self.name.iter().for_each(|name| name.withdraw());
    }

    pub(super) fn split(self) -> (Self, Self) {
        (Self { receive: None, ..self.clone() }, Self { send: None, ..self })
    }

    /// A handle with only these of the ends that this one has. With neither, it holds no name.
    pub fn with_ends(&self, send: bool, receive: bool) -> Self {
        let Self { common, send: sender, receive: receiver, name } = self.clone();
        let (send, receive) = (sender.filter(|_| send), receiver.filter(|_| receive));
        let name = name.filter(|_| send.is_some() || receive.is_some());
        Self { common, send, receive, name }
    }

    /// Whether it has the sending end.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.send.is_some()
    }

    /// Whether it has the receiving end.
    #[inline]
    pub fn can_receive(&self) -> bool {
        self.receive.is_some()
    }

    pub(crate) fn for_users(&self) -> &ForUsers {
        &self.common.anchor.state.for_users
    }

    /// Refuses further puts, and wakes everyone.
    pub fn shutdown(&self, deadline: Deadline) -> Result<(), PutError> {
        self.shut_down(deadline)?;
        if !self.can_ring_for_room() {
            // This leaves the room bell readable for good, so it must follow the commit. After a kill
            // in between, a writer sleeps only until the next get, as it would have anyway.
            let bell = self.send_end().socket.get().map_err(MemoryError::Os)?;
            socket::stop_reading(&bell).map_err(MemoryError::Os)?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arc<Arena> {
        self.common.anchor.arena()
    }

    #[inline]
    pub(super) fn send_end(&self) -> &SendEnd {
        self.send.as_ref().expect("only a sender writes")
    }

    #[inline]
    pub(super) fn receive_end(&self) -> &ReceiveEnd {
        self.receive.as_ref().expect("only a receiver reads")
    }

    /// Whether short pickles go through the pipe.
    #[inline]
    pub(super) fn is_piped(&self) -> bool {
        self.common.anchor.state.log.piped.load(Relaxed) != 0
    }

    /// Publishes the messages of `batch` in order, under one lock if there is room for all.
    /// After an error, those that were not published are still in it.
    pub(crate) fn put(&self, batch: &mut MessageBatch, deadline: Deadline) -> Result<(), PutError> {
        self.put_with(batch, deadline, |weight| self.begin_put(weight, deadline))
    }

    /// The first step of each put.
    #[inline(always)]
    pub(super) fn expect_receivers(&self) -> Result<(), PutError> {
        self.send_end().presence.claim(&self.common.anchor);
        if !self.is_hung_up(Bell::Room) {
            return Ok(());
        }
        self.check(Bell::Room)?;
        Err(if self.is_shut() { PutError::Shutdown } else { PutError::Disconnected })
    }

    /// Like [`put`](Self::put), but it waits only for locks, and else fails with `Full`. It is
    /// for a caller whose program may close any descriptor, so it checks the pipe every time.
    #[inline]
    pub(crate) fn put_if_room(
        &self,
        batch: &mut MessageBatch,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        if self.is_piped() {
            self.send_end().pipe.get().map_err(MemoryError::Os)?;
        }
        let begin = |weight| self.try_begin_put(weight, deadline)?.ok_or(Stop::WouldWait);
        self.put_with(batch, deadline, begin)
    }

    #[inline]
    fn put_with<'a>(
        &'a self,
        batch: &mut MessageBatch,
        deadline: Deadline,
        begin: impl Fn(u64) -> Result<Writing<'a, Self>, Stop>,
    ) -> Result<(), PutError> {
        let mut now = None;
        while let Some(first) = batch.envelopes.front() {
            self.expect_receivers()?;
            let mut writing = begin(first.weight)?;
            let now = *now.insert(time::coarse_millis());
            loop {
                log::append(&mut writing, (&self.common, self.send_end()), batch, now, deadline)?;
                if !batch.envelopes.front().is_some_and(|next| writing.has_room(next.weight)) {
                    break;
                }
                writing.announce()?;
            }
        }
        if let Some(now) = now {
            self.arena().tidy_if_due_at(now);
        }
        Ok(())
    }

    /// Waits for a message, and moves up to `limit` into `batch` under one lock.
    #[inline]
    pub(crate) fn get(
        &self,
        batch: &mut MessageBatch,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        self.take(self.begin_get(deadline)?, batch, limit, deadline)
    }

    /// Like [`get`](Self::get), but it waits only for locks, and else fails with `Empty`. It too
    /// checks the pipe every time.
    #[inline]
    pub(crate) fn get_if_any(
        &self,
        batch: &mut MessageBatch,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        if self.is_piped() {
            self.common.pipe.get().map_err(MemoryError::Os)?;
        }
        let reading = self.try_begin_get(deadline)?.ok_or(GetError::Empty)?;
        self.take(reading, batch, limit, deadline)
    }

    #[inline]
    pub(super) fn take(
        &self,
        mut reading: Reading<'_, Self>,
        batch: &mut MessageBatch,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        let ends = (&*self.common, self.receive_end());
        log::take(&mut reading, ends, batch, deadline)?;
        // A later message that cannot be taken stays for the next call to report.
        while batch.envelopes.len() < limit
            && reading.has_message()
            && log::take(&mut reading, ends, batch, deadline).is_ok()
        {}
        reading.finish(deadline);
        Ok(())
    }
}
