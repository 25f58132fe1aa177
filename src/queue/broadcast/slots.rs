//! Where a broadcast's messages lie: message `n` is in slot `n % count` of one block.
//!
//! ```text
//! slot:  | length, blocks, flags | weight | body ... |
//! body:  | pickle ... | four bytes for each block's number ... |
//! ```
//!
//! A body that is too long for its slot lies in a block of its own, and the slot has that block's
//! number instead. Subscribers read a slot while it may be overwritten, so all its words are atomic.

use std::borrow::Cow;
use std::collections::vec_deque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::protocol::{Protocol, Writing};
use crate::queue::batch::{Envelope, MessageBatch};
use crate::queue::segment::WORD;
use crate::queue::{PutError, ShortPickle};
use crate::shm::{Anchor, Arena, BlockId, Lease, Mark, MemoryError, WaitFor, Word};
use crate::sys::time::Deadline;
use crate::sys::{crash, mmap};

const SLOT_WORDS: usize = 64;
const HEADER_WORDS: usize = 2;
const BODY_BYTES: usize = (SLOT_WORDS - HEADER_WORDS) * WORD;
const SPILLED: u64 = 1 << 63;
const GIVEN: u64 = 1 << 62;
const ID: usize = size_of::<BlockId>();

/// With few slots, a quick publisher would come round again during every read.
const FEWEST_SLOTS: usize = 64;
/// How many slots ahead to prefetch. They lie too far apart for the processor to do that unasked.
const LOOK_AHEAD: usize = 4;

/// One slot's words.
pub(super) struct Slot<'a, W>(pub &'a [W]);

impl<W: Word> Slot<'_, W> {
    /// Each store releases, so whoever reads any part also sees that the tail has come this far.
    #[inline]
    pub(super) fn write(&self, envelope: Envelope, body: &[u8]) {
        let Envelope { len, leases, spilled, given, weight, .. } = envelope;
        let flags = SPILLED * u64::from(spilled) + GIVEN * u64::from(given);
        self.0[0].store(flags | (leases as u64) << 32 | len as u64, Release);
        self.0[1].store(weight, Release);
        crash::point("broadcast: slot half written");
        let (whole, rest) = body.as_chunks();
        let last = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let words = whole.iter().map(|&bytes| u64::from_le_bytes(bytes)).chain([last]);
        self.0[HEADER_WORDS..].iter().zip(words).for_each(|(to, word)| to.store(word, Release));
    }

    /// Appends what the slot has of its body to `out`. It may all be torn.
    #[inline]
    pub(super) fn read(&self, out: &mut Vec<u8>) -> Envelope {
        let envelope = self.envelope();
        let len = if is_outside(envelope) { ID } else { body_len(envelope) };
        let start = out.len();
        out.resize(start + len.next_multiple_of(WORD), 0);
        for (to, bytes) in out[start..].as_chunks_mut().0.iter_mut().zip(self.body()) {
            *to = bytes;
        }
        out.truncate(start + len);
        envelope
    }

    #[inline]
    fn body(&self) -> impl Iterator<Item = [u8; WORD]> {
        self.0[HEADER_WORDS..].iter().map(|word| word.load(Acquire).to_le_bytes())
    }

    #[inline]
    fn envelope(&self) -> Envelope {
        let (header, weight) = (self.0[0].load(Acquire), self.0[1].load(Acquire));
        let (len, leases) = (header as u32 as usize, (header >> 32) as usize & 0xff_ffff);
        let (spilled, given) = (header & SPILLED != 0, header & GIVEN != 0);
        Envelope { len, leases, descriptors: 0, spilled, given, has_other_readers: true, weight }
    }
}

impl Slot<'_, AtomicU64> {
    /// What to prefetch. For the last few slots it lies past the block, which does no harm.
    #[inline]
    fn ahead(&self) -> *const u8 {
        self.0.as_ptr().wrapping_add(LOOK_AHEAD * SLOT_WORDS).cast()
    }

    /// Copies a message that is only a pickle of Python's, and lies in the slot. It may all be torn.
    #[inline]
    fn read_given<'r>(&self, room: &'r mut ShortPickle) -> Option<&'r [u8]> {
        // A block or another flag sets a high bit, and so looks like a pickle that is too long.
        let len = (self.0[0].load(Acquire) ^ GIVEN) as usize;
        let words = (len <= BODY_BYTES).then(|| &mut room[..len.next_multiple_of(WORD)])?;
        for (to, bytes) in words.as_chunks_mut().0.iter_mut().zip(self.body()) {
            *to = bytes.map(MaybeUninit::new);
        }
        // SAFETY: the ring's slots have bodies of `BODY_BYTES`, so the loop has written `len` or more.
        Some(unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), len) })
    }
}

#[inline]
fn body_len(envelope: Envelope) -> usize {
    envelope.len + ID * envelope.leases
}

#[inline]
fn is_outside(envelope: Envelope) -> bool {
    body_len(envelope) > BODY_BYTES
}

/// A message as it goes into a slot. It is made before the lock is taken.
pub(super) struct Staged<'a> {
    envelope: Envelope,
    leases: vec_deque::Iter<'a, Lease>,
    body: Cow<'a, [u8]>,
    outside: Option<Lease>,
}

impl<'a> Staged<'a> {
    /// A message that is only a pickle of Python's, if a slot has room for that.
    #[inline]
    pub(super) fn given(pickle: &'a [u8]) -> Option<Self> {
        let (len, weight) = (pickle.len(), pickle.len() as u64);
        let envelope = Envelope { len, weight, given: true, ..Envelope::default() };
        let staged = Self { envelope, leases: <_>::default(), body: pickle.into(), outside: None };
        (!is_outside(envelope)).then_some(staged)
    }

    /// The first message of `batch`.
    #[inline]
    pub(super) fn new(
        batch: &'a MessageBatch,
        arena: &Arc<Arena>,
        deadline: Deadline,
    ) -> Result<Self, MemoryError> {
        let envelope = batch.envelopes[0];
        let mut body = Cow::Borrowed(&batch.bytes[batch.start..][..envelope.len]);
        let leases = batch.leases.range(..envelope.leases);
        for lease in leases.clone() {
            body.to_mut().extend(lease.block().to_le_bytes());
        }
        let mut outside = None;
        if is_outside(envelope) {
            let copy = outside.insert(arena.copy_in(&body, deadline)?);
            body = copy.block().to_le_bytes().to_vec().into();
        }
        Ok(Self { envelope, leases, body, outside })
    }
}

/// A hold on the block of slots.
pub(super) struct SlotRing(Lease);

impl SlotRing {
    /// The slots for a broadcast that keeps `capacity` messages.
    pub(super) fn new(
        arena: &Arc<Arena>,
        capacity: usize,
        deadline: Deadline,
    ) -> Result<Self, MemoryError> {
        let len = capacity.saturating_add(1).max(FEWEST_SLOTS).saturating_mul(SLOT_WORDS * WORD);
        Ok(Self(arena.allocate(len, WaitFor::Lock(deadline))?.freeze()))
    }

    /// The slots of the broadcast with this anchor.
    pub(super) fn of<S>(anchor: &Anchor<S>) -> Result<Self, MemoryError> {
        let block = anchor.ledger.tail.snapshot().segment;
        // SAFETY: an anchor holds its tail's segment, which for a broadcast never changes.
        unsafe { Lease::take(anchor.arena(), block, Deadline::Never) }.map(Self)
    }

    pub(super) fn lease(&self) -> &Lease {
        &self.0
    }

    #[inline]
    pub(super) fn count(&self) -> u64 {
        (self.0.len() / (SLOT_WORDS * WORD)) as u64
    }

    #[inline]
    fn slot(&self, number: u64) -> Slot<'_, AtomicU64> {
        let first = (number % self.count()) as usize * SLOT_WORDS;
        let start = self.0.as_ptr().cast::<AtomicU64>().wrapping_add(first);
        // SAFETY: the slot lies in the block, which is aligned, and is only ever used as atomics.
        Slot(unsafe { std::slice::from_raw_parts(start, SLOT_WORDS) })
    }

    /// Publishes `message` as the process with this `token`, and drops what is no longer kept.
    #[inline]
    pub(super) fn append<H: Protocol, S>(
        &self,
        (host, anchor): (&H, &Anchor<S>),
        mut writing: Writing<'_, H>,
        message: &Staged<'_>,
        token: u64,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        let drop_expired = |writing: &Writing<'_, H>| {
            writing
                .expired()
                .into_iter()
                .for_each(|head| self.expire(host, anchor, head, deadline));
        };
        // There is one only if the last publisher was killed.
        drop_expired(&writing);
        let (envelope, number) = (message.envelope, writing.tail.number);
        let blocks = message.leases.clone().chain(&message.outside);
        let claiming = (envelope.leases > 0 || message.outside.is_some())
            .then(|| anchor.claim_all(blocks, number, deadline))
            .transpose()?;
        let slot = self.slot(number);
        slot.write(envelope, &message.body);
        writing.commit(token, envelope.weight)?;
        mmap::prefetch_for_write(slot.ahead());
        drop(claiming);
        drop_expired(&writing);
        Ok(())
    }

    /// Moves the head past the message at `head`. The caller holds the lock, so its slot is intact.
    #[inline]
    fn expire<S>(&self, host: &impl Protocol, anchor: &Anchor<S>, head: Mark, deadline: Deadline) {
        let envelope = self.slot(head.number).envelope();
        let mut held = Vec::new();
        if envelope.leases > 0 || is_outside(envelope) {
            // Blocks that are let go under a lease are reused at once. Others wait for a sweep.
            let mut batch = MessageBatch::default();
            let read = self.read(host, head.number, || true, &mut batch, deadline);
            held.extend(batch.leases.into_iter().chain(read.ok().flatten().and_then(|it| it.1)));
        }
        let weight = head.weight.wrapping_add(envelope.weight);
        anchor.ledger.head.set(Mark { number: head.number + 1, weight, ..head });
        crash::point("broadcast: head moved");
        held.iter().for_each(|lease| anchor.expire(lease, head.number));
    }

    /// A message's pickle, if it is only a short one of Python's. It may all be torn.
    #[inline]
    pub(super) fn read_given<'r>(
        &self,
        number: u64,
        room: &'r mut ShortPickle,
    ) -> Option<&'r [u8]> {
        let slot = self.slot(number);
        mmap::prefetch(slot.ahead());
        slot.read_given(room)
    }

    /// Adds a message's pickle and leases to `batch`, and gives its envelope and the block of its
    /// body. There are none if a publisher has dropped it meanwhile. The caller then cuts off what
    /// was added, as it does after an error.
    #[inline]
    pub(super) fn read(
        &self,
        host: &impl Protocol,
        number: u64,
        is_intact: impl FnOnce() -> bool,
        batch: &mut MessageBatch,
        deadline: Deadline,
    ) -> Result<Option<(Envelope, Option<Lease>)>, MemoryError> {
        let (start, slot) = (batch.bytes.len(), self.slot(number));
        mmap::prefetch(slot.ahead());
        let envelope = slot.read(&mut batch.bytes);
        crash::point("subscriber: slot copied");
        if !is_intact() {
            return Ok(None);
        }
        let lease = |id: &[u8; ID]| {
            let (block, is_held) = (BlockId::from_le_bytes(*id), || host.holds_blocks_of(number));
            // SAFETY: the slot was whole, so the message named this block, and no message holds
            // an exclusive one.
            unsafe { Lease::take_if(self.0.arena(), block, is_held, deadline) }
        };
        let mut outside = None;
        if is_outside(envelope) {
            let Some(body) = lease(&batch.bytes[start..].as_chunks().0[0])? else {
                return Ok(None);
            };
            batch.bytes.truncate(start);
            batch.bytes.extend_from_slice(outside.insert(body).bytes());
        }
        for id in batch.bytes[start + envelope.len..].as_chunks().0 {
            let Some(lease) = lease(id)? else { return Ok(None) };
            batch.leases.push_back(lease);
        }
        batch.bytes.truncate(start + envelope.len);
        Ok(Some((envelope, outside)))
    }
}
