//! The queue of bytes: the protocol and the log, on real descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::batch::Batch;
use super::ends::{Common, Origin, ReceiveEnd, SendEnd, State};
use super::named::Published;
use super::protocol::{Bell, Control, Host, Lock, Protocol};
use super::{GetError, PutError, Transport, log, outside, segment};
use crate::shm::{self, Anchor, Arena, Ledger, MemoryError};
use crate::sys::mutex::{Guard, RobustMutex};
use crate::sys::poll::{self, Woken};
use crate::sys::time::Deadline;
use crate::sys::{fork, pipe, socket};

/// A handle with one end of a queue, or both. The typed handles see to it that each end is used
/// only where it is held.
#[derive(Clone)]
pub(super) struct RawQueue {
    pub common: Arc<Common>,
    pub send: Option<Arc<SendEnd>>,
    pub receive: Option<Arc<ReceiveEnd>>,
    /// Only the handles of a named queue's creator have this.
    pub name: Option<Arc<Published>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub capacity: Option<usize>,
    pub capacity_bytes: Option<usize>,
    pub transport: Transport,
}

impl RawQueue {
    pub(super) fn new(options: Options) -> Result<Self, MemoryError> {
        // Read first. A fork that it counts already holds up `home` until that fork is over.
        let origin = Origin::Made { forks: fork::count() };
        let arena = shm::home()?;
        let (_segment, start) = segment::first_segment(&arena)?;
        let anchor = Anchor::<State>::new(&arena, |new| {
            let limit = |limit: Option<usize>| limit.map_or(u64::MAX, |limit| limit as u64).into();
            let control = &mut new.state.control;
            control.capacity = limit(options.capacity);
            control.capacity_bytes = limit(options.capacity_bytes);
            control.write.lock.init();
            control.read.lock.init();
            new.state.log.piped = u64::from(options.transport == Transport::Pipe).into();
            new.ledger.tail.set(start);
            new.ledger.head.set(start);
        })?;

        let ((pipe, pipe_in), (send, receive)) = (pipe::open()?, socket::pair()?);
        socket::widen(&send);
        Ok(Self::assemble(Common { anchor, pipe }, Some((pipe_in, send)), Some(receive), origin))
    }

    fn assemble(
        common: Common,
        send: Option<(OwnedFd, OwnedFd)>,
        receive: Option<OwnedFd>,
        origin: Origin,
    ) -> Self {
        let common = Arc::new(common);
        Self {
            send: send.map(|(pipe, socket)| Arc::new(SendEnd::new(&common, pipe, socket, origin))),
            receive: receive.map(|socket| Arc::new(ReceiveEnd::new(&common, socket, origin))),
            common,
            name: None,
        }
    }

    /// Descriptors from which another process can make this handle: 3 for a receiver, 4 for a
    /// sender and 5 for both. The first keeps the queue alive on the way.
    pub(super) fn export(&self) -> Result<Vec<OwnedFd>, MemoryError> {
        let copies = self.lend_descriptors().into_iter().map(|one| Ok(one.try_clone_to_owned()?));
        std::iter::once(self.common.anchor.export()).chain(copies).collect()
    }

    /// All of those but the first, which the handle has anyway.
    pub(super) fn lend_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut descriptors = vec![self.common.pipe.as_fd()];
        if let Some(end) = &self.send {
            end.departure.note_copy();
            descriptors.extend([end.pipe.as_fd(), end.socket.as_fd()]);
        }
        if let Some(end) = &self.receive {
            end.departure.note_copy();
            descriptors.push(end.socket.as_fd());
        }
        descriptors
    }

    pub(super) fn import(descriptors: Vec<OwnedFd>) -> Result<Self, MemoryError> {
        let (count, mut rest) = (descriptors.len(), descriptors.into_iter());
        let (Some(voucher), Some(pipe), 3..=5) = (rest.next(), rest.next(), count) else {
            return Err(MemoryError::Incompatible(format!("{count} descriptors are not a queue")));
        };
        let send = if count >= 4 { rest.next().zip(rest.next()) } else { None };
        let common = Common { anchor: Anchor::import(voucher)?, pipe };
        Ok(Self::assemble(common, send, rest.next(), Origin::Received))
    }

    pub(super) fn split(self) -> (Self, Self) {
        (Self { receive: None, ..self.clone() }, Self { send: None, ..self })
    }

    #[inline]
    pub(super) fn arena(&self) -> &Arc<Arena> {
        self.common.anchor.arena()
    }

    #[inline]
    fn send_end(&self) -> &SendEnd {
        self.send.as_ref().expect("only a sender writes")
    }

    #[inline]
    pub(super) fn receive_end(&self) -> &ReceiveEnd {
        self.receive.as_ref().expect("only a receiver reads")
    }

    /// Publishes the messages of `batch` in order, under one lock if there is room for all.
    /// After an error, those that were not published are still in it.
    #[inline]
    pub(super) fn put(&self, batch: &mut Batch, deadline: Deadline) -> Result<(), PutError> {
        while let Some(first) = batch.envelopes.front() {
            if self.is_hung_up(Bell::Room) {
                return Err(if self.is_shut() {
                    PutError::Shutdown
                } else {
                    PutError::Disconnected
                });
            }
            let mut writing = self.begin_put(first.weight, deadline)?;
            loop {
                log::append(&mut writing, (&self.common, self.send_end()), batch, deadline)?;
                if !batch.envelopes.front().is_some_and(|next| writing.has_room(next.weight)) {
                    break;
                }
            }
        }
        self.arena().tidy_if_due();
        Ok(())
    }

    /// Waits for a message, and moves up to `limit` into `batch` under one lock.
    #[inline]
    pub(super) fn get(
        &self,
        batch: &mut Batch,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        let (mut reading, ends) = (self.begin_get(deadline)?, (&*self.common, self.receive_end()));
        log::take(&mut reading, ends, batch)?;
        // A later message that cannot be taken stays for the next call to report.
        while batch.envelopes.len() < limit
            && reading.has_message()
            && log::take(&mut reading, ends, batch).is_ok()
        {}
        reading.finish(deadline);
        Ok(())
    }

    pub(super) fn bell(&self, bell: Bell) -> BorrowedFd<'_> {
        match bell {
            Bell::Message => self.common.pipe.as_fd(),
            Bell::Room => self.send_end().socket.as_fd(),
        }
    }
}

impl Lock for RobustMutex {
    type Guard<'a> = Guard<'a>;

    #[inline]
    fn lock(&self, deadline: Deadline, wanted: impl Fn() -> bool) -> Option<Guard<'_>> {
        self.lock(deadline, wanted)
    }
}

impl Host for RawQueue {
    type Word = AtomicU64;
    type Lock = RobustMutex;

    #[inline]
    fn ledger(&self) -> &Ledger<AtomicU64> {
        &self.common.anchor.ledger
    }

    #[inline]
    fn control(&self) -> &Control<AtomicU64, RobustMutex> {
        &self.common.anchor.state.control
    }

    #[cold]
    fn ring(&self, bell: Bell, silent: bool) {
        if bell == Bell::Room {
            // It fails only if the socket is full, and so readable, or the senders are gone.
            let _ = socket::send(&self.receive_end().socket, &[0], &[] as &[OwnedFd]);
            return;
        }
        if !silent {
            // Records must follow exactly one byte. No message is pending, or it would be rung.
            pipe::drain(&self.common.pipe);
        }
        pipe::write(&self.send_end().pipe, &[0]);
    }

    fn drain(&self, bell: Bell) {
        if bell == Bell::Room {
            while socket::discard(&self.send_end().socket) {}
            return;
        }
        pipe::drain(&self.common.pipe);
        // A dead ticket's packet may hold a sender, and so hide that all the others are gone.
        if self.has_litter() {
            outside::discard_packets(&self.receive_end().socket, u64::MAX);
            self.common.anchor.state.log.attachments.store(0, Relaxed);
        }
    }

    fn sleep(&self, bell: Bell, deadline: Deadline) -> Woken {
        let spinner = match bell {
            Bell::Message => &self.receive_end().spinner,
            Bell::Room => &self.send_end().spinner,
        };
        spinner.sleep(|| poll::wait([self.bell(bell)], deadline))
    }

    #[inline]
    fn is_hung_up(&self, bell: Bell) -> bool {
        match bell {
            Bell::Message => self.send.is_none() && self.common.senders_are_gone(),
            Bell::Room => self.receive.is_none() && self.send_end().is_deserted(&self.common),
        }
    }

    fn spin(&self, bell: Bell, deadline: Deadline, ready: impl Fn() -> bool) -> bool {
        match bell {
            Bell::Message => {
                let ready = || {
                    // Both cache lines are then on their way at once.
                    log::prefetch_next(&self.common);
                    ready()
                };
                self.receive_end().spinner.spin_reading(deadline, ready, || self.len())
            }
            Bell::Room => {
                // Each look takes a cache line from the reader, who has this backlog to get through.
                let delay = Duration::from_nanos((self.len() * 20).min(20_000));
                self.send_end().spinner.spin(deadline, delay, ready)
            }
        }
    }

    fn has_litter(&self) -> bool {
        self.common.anchor.state.log.attachments.load(Relaxed) != 0
    }
}
