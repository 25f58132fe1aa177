//! The log: one ticket for each message, in order, in rings of words.
//!
//! ```text
//! ticket:   | length, blocks, flags | weight | time | serial? | pickle ... | blocks ... |
//! jump:     | JUMP | the next segment |
//! ```
//!
//! A writer that finds its ring full makes a larger segment and leaves a jump to it. The ticket
//! after the jump holds the old segment, so that goes once a reader has passed.
//!
//! What travels outside the log is in [`outside`]. Most tickets take the short way in [`plain`].

mod plain;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::batch::{Envelope, MessageBatch};
use super::ends::{Common, ReceiveEnd, SendEnd};
use super::host::Host;
use super::outside;
use super::protocol::{Reading, Writing};
use super::segment::{Ring, WORD, new_segment};
use super::state::{SLOTS, State};
use super::{GetError, PutError};
use crate::shm::{Anchor, Arena, BlockId, Lease, Mark, MemoryError};
use crate::sys::time::{self, Deadline};
use crate::sys::{crash, mmap};

pub use plain::{SHORT_PICKLE, ShortPickle};
pub(super) use plain::{append_plain, take_plain};

const JUMP: u64 = 1 << 63;
const PIPED: u64 = 1 << 62;
const ATTACHED: u64 = 1 << 61;
const SPILLED: u64 = 1 << 60;
const GIVEN: u64 = 1 << 59;
const JUMP_WORDS: u64 = 2;
/// A ticket's words before its pickle, if it has a serial.
const HEADER_WORDS: u64 = 4;
/// Which of them says when it was put, in coarse milliseconds.
const TIME_WORD: u64 = 2;

/// How many words ahead of a cursor the processor is told to fetch.
const LOOK_AHEAD: u64 = 48;

/// Publishes the first message of `batch`, at `now` on the coarse clock. After an error it is
/// still there.
#[inline]
pub(super) fn append<H: Host>(
    writing: &mut Writing<'_, H>,
    (common, end): (&Common, &SendEnd),
    batch: &mut MessageBatch,
    now: u64,
    deadline: Deadline,
) -> Result<(), PutError> {
    let (anchor, envelope, mut tail) = (&common.anchor, batch.envelopes[0], writing.tail);
    let (arena, state) = (anchor.arena(), &anchor.state.log);
    let words = HEADER_WORDS + (envelope.leases + envelope.len.div_ceil(WORD)) as u64;

    // SAFETY: the ledger keeps the tail's segment alive, and we hold the lock that moves the tail.
    let mut ring = unsafe { Ring::at(arena, tail.segment) }?;
    let mut segments = None;
    if !ring.has_room(tail.position, writing.read_up_to(), words + JUMP_WORDS) {
        writing.look_at_head();
        if !ring.has_room(tail.position, writing.read_up_to(), words + JUMP_WORDS) {
            segments = Some(jump(arena, &mut ring, &mut tail, words, deadline)?);
        }
    }

    let mut flags = SPILLED * u64::from(envelope.spilled) + GIVEN * u64::from(envelope.given);
    let for_pipe = state.is_for_pipe(envelope.len);
    let mut serial = 0;
    if for_pipe || envelope.descriptors > 0 {
        serial = state.last_serial.0.load(Relaxed) + 1;
        state.last_serial.0.store(serial, Relaxed);
    }
    if envelope.descriptors > 0 {
        outside::send_descriptors(state, end, serial, batch, envelope.descriptors)?;
        flags |= ATTACHED;
    }
    let pipe =
        for_pipe.then(|| common.for_record(&end.pipe, now)).transpose().map_err(MemoryError::Os)?;
    let claimed = || batch.leases.range(..envelope.leases).chain(segments.iter().flatten());
    let _claiming = (envelope.leases > 0 || segments.is_some())
        .then(|| anchor.claim_all(claimed(), tail.number, deadline))
        .transpose()?;

    // Nothing can fail from here on.
    batch.envelopes.pop_front();
    if envelope.descriptors > 0 {
        batch.descriptors.drain(..envelope.descriptors);
    }
    let pickle = batch.take_bytes(envelope.len);
    if pipe.is_some_and(|pipe| outside::send_record(pipe, serial, pickle)) {
        flags |= PIPED;
    }
    let mut position = tail.position;
    let mut push = |word| {
        ring.word(position).store(word, Relaxed);
        position += 1;
    };
    push(flags | (envelope.leases as u64) << 32 | envelope.len as u64);
    push(envelope.weight);
    push(now);
    if flags & (PIPED | ATTACHED) != 0 {
        push(serial);
    }
    if flags & PIPED == 0 {
        // SAFETY: we hold the write lock, there is room, and the ticket is not yet published.
        unsafe { ring.write(position, pickle) };
        position += pickle.len().div_ceil(WORD) as u64;
    }
    for _ in 0..envelope.leases {
        let Some(lease) = batch.leases.pop_front() else { break };
        ring.word(position).store(lease.block().into(), Relaxed);
        position += 1;
    }
    publish(writing, ring, Mark { position, ..tail }, envelope.weight);
    Ok(())
}

/// Publishes the ticket of `weight` that has been written up to the position of `end`.
#[inline(always)]
fn publish<H: Host>(writing: &mut Writing<'_, H>, ring: Ring<'_>, end: Mark, weight: u64) {
    // Readers had these lines last, and the unlock after a later put would wait for them.
    mmap::prefetch_for_write(ring.word(end.position + LOOK_AHEAD).as_ptr().cast());
    crash::point("put: ticket written");
    writing.commit(Mark { number: end.number + 1, weight: end.weight.wrapping_add(weight), ..end });
}

/// Moves `ring` and `tail` to a new segment with room for `words`. Returns leases on the old
/// segment and the new. No reader looks at the jump unless a ticket is published after it.
#[cold]
fn jump<'a>(
    arena: &'a Arc<Arena>,
    ring: &mut Ring<'a>,
    tail: &mut Mark,
    words: u64,
    deadline: Deadline,
) -> Result<[Lease; 2], MemoryError> {
    let new = new_segment(arena, tail.position + JUMP_WORDS, ring.next_size(words), deadline)?;
    // SAFETY: it is the tail's segment, and the caller holds the lock that moves the tail.
    let old = unsafe { Lease::take(arena, tail.segment, deadline) }?;
    ring.word(tail.position).store(JUMP, Relaxed);
    ring.word(tail.position + 1).store(new.block().into(), Relaxed);
    crash::point("put: jump written");
    (tail.position, tail.segment) = (tail.position + JUMP_WORDS, new.block());
    // SAFETY: the caller keeps `new` until the ledger takes over.
    *ring = unsafe { Ring::at(arena, new.block()) }?;
    Ok([old, new])
}

/// Asks the processor for the place where the next ticket is likely to appear.
#[inline]
pub(super) fn prefetch_next(common: &Common) {
    let offset = common.anchor.state.log.next_ticket.0.load(Relaxed);
    if let Ok(address) = common.anchor.arena().address(offset) {
        mmap::prefetch(address.as_ptr());
    }
}

/// Moves the first message into `batch`. After an error it is still in the queue.
#[inline]
pub(super) fn take<H: Host>(
    reading: &mut Reading<'_, H>,
    (common, end): (&Common, &ReceiveEnd),
    batch: &mut MessageBatch,
    deadline: Deadline,
) -> Result<(), GetError> {
    let (arena, mut head) = (common.anchor.arena(), reading.head);
    // SAFETY: there is a message, and we hold the lock that consumes it.
    let ring = unsafe { ring_of_first(arena, &mut head) }?;

    let mut position = head.position;
    let mut pull = || {
        position += 1;
        ring.word(position - 1).load(Relaxed)
    };
    let (flags, weight, _time) = (pull(), pull(), pull());
    let serial = if flags & (PIPED | ATTACHED) != 0 { pull() } else { 0 };
    let (len, leases) = (flags as u32 as usize, (flags >> 32) as usize & 0xff_ffff);

    let (start, count) = (batch.bytes.len(), len.div_ceil(WORD));
    if flags & PIPED == 0 {
        // SAFETY: no writer touches a ticket until it is consumed.
        unsafe { ring.read(position, count, &mut batch.bytes) };
        position += count as u64;
    } else {
        // A ticket that is nothing but a record in the pipe has only its header.
        let flags_at =
            |index: u64| ring.word(head.position + HEADER_WORDS * index).load(Relaxed) >> 32;
        let ahead = (0..reading.known_messages()).take(SLOTS);
        let waiting = || ahead.clone().take_while(|&index| flags_at(index) == PIPED >> 32).count();
        let record = outside::receive_record(common, serial, waiting).map_err(MemoryError::Os)?;
        for word in record.iter().take(count) {
            batch.bytes.extend_from_slice(&word.load(Relaxed).to_le_bytes());
        }
    }
    // If someone else has read the pipe, the message is empty and fails to decode.
    batch.bytes.truncate(start + len);
    let len = batch.bytes.len() - start;

    let (spilled, given) = (flags & SPILLED != 0, flags & GIVEN != 0);
    let mut envelope = Envelope { len, leases, spilled, given, weight, ..Envelope::default() };
    if leases > 0 || flags & ATTACHED != 0 {
        let blocks =
            (position..position + leases as u64).map(|at| ring.word(at).load(Relaxed) as BlockId);
        let attached = (flags & ATTACHED != 0).then_some((end, serial));
        // SAFETY: the ticket holds these blocks until we consume it.
        envelope.descriptors = unsafe { take_parts(arena, blocks, attached, batch, deadline) }?;
        position += leases as u64;
    }
    batch.envelopes.push_back(envelope);
    let left_behind = Some(reading.head.segment).filter(|&segment| segment != head.segment);
    consume(reading, common, ring, Mark { position, ..head }, weight);
    for place in batch.leases.len() - leases..batch.leases.len() {
        common.anchor.unclaim(&batch.leases[place], head.number);
    }
    left_behind.into_iter().for_each(|segment| arena.suspect(segment));
    if flags & ATTACHED != 0 {
        outside::discard_packets(end.socket.unchecked(), serial + 1);
    }
    Ok(())
}

/// Consumes the ticket of `weight` that has been read up to the position of `end`.
#[inline(always)]
fn consume<H: Host>(
    reading: &mut Reading<'_, H>,
    common: &Common,
    ring: Ring<'_>,
    end: Mark,
    weight: u64,
) {
    if reading.known_messages() > 8 {
        mmap::prefetch(ring.word(end.position + LOOK_AHEAD).as_ptr().cast());
    }
    common.anchor.state.log.next_ticket.0.store(ring.offset(end.position), Relaxed);
    crash::point("get: message copied");
    reading.commit(Mark { number: end.number + 1, weight: end.weight.wrapping_add(weight), ..end });
}

/// The ring that holds the first unread ticket. `head` is moved past a jump to it.
///
/// # Safety
///
/// `head` must be the head of a queue in `arena` with an unread ticket, and the caller must hold the
/// read lock for as long as it uses the ring.
#[inline]
unsafe fn ring_of_first<'a>(arena: &'a Arena, head: &mut Mark) -> Result<Ring<'a>, MemoryError> {
    // SAFETY: the head's segment is the tail's, or is held by the next ticket after a jump.
    let ring = unsafe { Ring::at(arena, head.segment) }?;
    if ring.word(head.position).load(Relaxed) != JUMP {
        return Ok(ring);
    }
    head.segment = ring.word(head.position + 1).load(Relaxed) as BlockId;
    head.position += JUMP_WORDS;
    // SAFETY: as above, for the segment that the head is about to enter.
    unsafe { Ring::at(arena, head.segment) }
}

/// How long the first unread message has waited, if there is one and the read lock can be had.
pub(super) fn age_of_oldest(queue: &Anchor<State>, deadline: Deadline) -> Option<Duration> {
    let has_message = || queue.ledger.head.number() < queue.ledger.tail.number();
    let _guard =
        queue.state.control.read.lock.lock(deadline, has_message).filter(|_| has_message())?;
    let mut head = queue.ledger.head.get();
    // SAFETY: there is a message, and we hold the read lock.
    let ring = unsafe { ring_of_first(queue.arena(), &mut head) }.ok()?;
    let put_at = ring.word(head.position + TIME_WORD).load(Relaxed);
    Some(Duration::from_millis(time::coarse_millis().saturating_sub(put_at)))
}

/// Adds a message's leases and descriptors to `batch`, all or none, and counts the descriptors.
///
/// # Safety
///
/// `blocks` must be blocks of `arena` that a ticket holds throughout the call.
#[inline(never)]
unsafe fn take_parts(
    arena: &Arc<Arena>,
    blocks: impl Iterator<Item = BlockId>,
    attached: Option<(&ReceiveEnd, u64)>,
    batch: &mut MessageBatch,
    deadline: Deadline,
) -> Result<usize, GetError> {
    let mut descriptors = Vec::new();
    if let Some((end, serial)) = attached {
        let socket = end.socket.get().map_err(GetError::Io)?;
        descriptors = outside::peek_descriptors(socket, serial).map_err(GetError::Io)?;
        crash::point("get: descriptors peeked");
    }
    let earlier = batch.leases.len();
    for block in blocks {
        // SAFETY: the caller vouches for the block, and a ticket never holds an exclusive one.
        let lease = unsafe { Lease::take(arena, block, deadline) };
        let lease = lease.inspect_err(|_| batch.leases.truncate(earlier))?;
        batch.leases.push_back(lease);
    }
    let count = descriptors.len();
    batch.descriptors.extend(descriptors);
    Ok(count)
}
