//! The log: one ticket for each message, in order, in rings of words.
//!
//! ```text
//! ticket:   | length, leases, flags | weight | serial? | pickle ... | leased blocks ... |
//! jump:     | JUMP | the next segment |
//! segment:  | first position | size | padding | ring of `size` words ...
//! ```
//!
//! A writer that finds its ring full makes a larger segment and leaves a jump to it. The ticket
//! after the jump holds a lease on the old segment, so that goes once a reader has passed.
//!
//! Two things travel outside the log, and are sent before their ticket is published: a short
//! pickle on the pipe transport, and descriptors. Both carry the ticket's *serial*, which is never
//! reused. So whatever a killed writer left has a lower serial than any later ticket, and is skipped.
//!
//! The pipe holds one byte for the bell, and then records of 256 bytes, which the kernel writes
//! whole or not at all. A reader takes the bell's byte with each record, and leaves the record's
//! last byte as the bell. It reads straight into shared slots, where the next reader finds the
//! records that this one did not consume, by choice or by being killed.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use super::batch::{Batch, Envelope};
use super::ends::{Common, ReceiveEnd, SendEnd};
use super::protocol::{Host, Reading, Writing};
use super::{GetError, PutError};
use crate::shm::{Arena, Block, Lease, Mark, MemoryError, Patience};
use crate::sys::time::Deadline;
use crate::sys::{crash, mmap, pipe, socket};

const WORD: usize = size_of::<u64>();

const JUMP: u64 = 1 << 63;
const PIPED: u64 = 1 << 62;
const ATTACHED: u64 = 1 << 61;
const SPILLED: u64 = 1 << 60;
const JUMP_WORDS: u64 = 2;

/// The sizes of rings, in words. They double from the first up to the second.
const FIRST_RING: u64 = 4 << 10;
const LARGEST_RING: u64 = 128 << 10;
const SEGMENT_HEADER: usize = 8;

/// How many words ahead of a cursor the processor is told to fetch.
const LOOK_AHEAD: u64 = 48;

const RECORD: usize = 256;
/// A slot holds the bell's byte with padding, the serial, and then this much pickle.
const MAX_PIPED: usize = RECORD - 2 * WORD;
/// The most records that one read takes.
const SLOTS: usize = 16;

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct LogState {
    /// Whether short pickles go through the pipe. It never changes.
    pub piped: AtomicU64,
    /// Set from the sending of descriptors until the socket is next known to be empty.
    pub attachments: AtomicU64,
    last_serial: Padded<AtomicU64>,
    /// Where in the arena the ticket after the last one read would start.
    next_ticket: Padded<AtomicU64>,
    slots: Padded<[[AtomicU64; RECORD / WORD]; SLOTS]>,
}

#[repr(C, align(64))]
#[derive(Zeroable)]
struct Padded<T>(T);

/// A ring of words, addressed by position in the log.
#[derive(Clone, Copy)]
struct Ring<'a> {
    first: u64,
    words: &'a [AtomicU64],
}

impl<'a> Ring<'a> {
    /// # Safety
    ///
    /// `segment` must be a segment of `arena` that stays allocated for as long as the ring is used.
    #[inline]
    unsafe fn at(arena: &'a Arena, segment: Block) -> Result<Self, MemoryError> {
        let start = arena.address(segment)?.cast::<AtomicU64>().as_ptr();
        // SAFETY: a segment starts with these two words, and is only ever accessed atomically.
        let [first, size] = unsafe { &*start.cast::<[AtomicU64; 2]>() };
        let (ring, size) = (start.wrapping_add(SEGMENT_HEADER), size.load(Relaxed) as usize);
        // SAFETY: `new_segment` made the block with room for a ring of this size.
        let words = unsafe { std::slice::from_raw_parts(ring, size) };
        Ok(Self { first: first.load(Relaxed), words })
    }

    #[inline]
    fn word(self, position: u64) -> &'a AtomicU64 {
        &self.words[position as usize & (self.words.len() - 1)]
    }

    /// The `count` words from `position`, in two parts if they wrap around.
    #[inline]
    fn span(self, position: u64, count: usize) -> (&'a [AtomicU64], &'a [AtomicU64]) {
        let rest = &self.words[position as usize & (self.words.len() - 1)..];
        let before_end = count.min(rest.len());
        (&rest[..before_end], &self.words[..count - before_end])
    }

    #[inline]
    fn has_room(self, tail: u64, read_up_to: u64, words: u64) -> bool {
        tail - read_up_to.max(self.first) + words + JUMP_WORDS <= self.words.len() as u64
    }
}

/// Copies `bytes` to the start of `words`, which only this thread may be using.
#[inline]
fn store(words: &[AtomicU64], bytes: &[u8]) {
    assert!(bytes.len() <= size_of_val(words));
    // SAFETY: it fits, atomics may be written through a shared reference, and the protocol keeps
    // readers away until the ticket is published.
    unsafe {
        words.as_ptr().cast::<u8>().cast_mut().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
    };
}

/// The bytes of `words`, which nobody may write meanwhile.
#[inline]
fn bytes_of(words: &[AtomicU64]) -> &[u8] {
    // SAFETY: the protocol keeps writers away until the ticket is consumed.
    unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words)) }
}

/// A segment whose ring has `size` words, and takes over at `position`.
fn new_segment(
    arena: &Arc<Arena>,
    position: u64,
    size: u64,
    deadline: Deadline,
) -> Result<Lease, MemoryError> {
    let mut block =
        arena.allocate((SEGMENT_HEADER + size as usize) * WORD, Patience::Lock(deadline))?;
    block.bytes_mut()[..2 * WORD].copy_from_slice(bytemuck::bytes_of(&[position, size]));
    Ok(block.freeze())
}

/// The segment that a log starts in, and the mark of that start.
pub(super) fn first_segment(arena: &Arc<Arena>) -> Result<(Lease, Mark), MemoryError> {
    let segment = new_segment(arena, 0, FIRST_RING, Deadline::Never)?;
    let mark = Mark { segment: segment.block(), ..Mark::default() };
    Ok((segment, mark))
}

/// Publishes the first message of `batch`. After an error it is still there.
#[inline]
pub(super) fn append<H: Host>(
    writing: &mut Writing<'_, H>,
    (common, end): (&Common, &SendEnd),
    batch: &mut Batch,
    deadline: Deadline,
) -> Result<(), PutError> {
    let (anchor, envelope, mut tail) = (&common.anchor, batch.envelopes[0], writing.tail);
    let (arena, state) = (anchor.arena(), &anchor.state.log);
    let words = (3 + envelope.leases + envelope.len.div_ceil(WORD)) as u64;

    // SAFETY: the ledger keeps the tail's segment alive, and we hold the lock that moves the tail.
    let mut ring = unsafe { Ring::at(arena, tail.segment) }?;
    let mut segments = None;
    if !ring.has_room(tail.position, writing.read_up_to(), words) {
        writing.look_at_head();
        if !ring.has_room(tail.position, writing.read_up_to(), words) {
            segments = Some(jump(arena, &mut ring, &mut tail, words, deadline)?);
        }
    }

    let mut flags = if envelope.spilled { SPILLED } else { 0 };
    let for_pipe = state.piped.load(Relaxed) != 0 && (1..=MAX_PIPED).contains(&envelope.len);
    let mut serial = 0;
    if for_pipe || envelope.descriptors > 0 {
        serial = state.last_serial.0.load(Relaxed) + 1;
        state.last_serial.0.store(serial, Relaxed);
    }
    if envelope.descriptors > 0 {
        send_descriptors(state, end, serial, batch, envelope.descriptors)?;
        flags |= ATTACHED;
    }

    // Nothing can fail from here on.
    batch.envelopes.pop_front();
    let pickle = batch.take_bytes(envelope.len);
    if for_pipe && send_record(&end.pipe, serial, pickle) {
        flags |= PIPED;
    }
    let mut position = tail.position;
    let mut push = |word| {
        ring.word(position).store(word, Relaxed);
        position += 1;
    };
    push(flags | (envelope.leases as u64) << 32 | envelope.len as u64);
    push(envelope.weight);
    if flags & (PIPED | ATTACHED) != 0 {
        push(serial);
    }
    if flags & PIPED == 0 {
        let count = pickle.len().div_ceil(WORD);
        let (front, back) = ring.span(position, count);
        let (first, second) = pickle.split_at(pickle.len().min(size_of_val(front)));
        store(front, first);
        if !back.is_empty() {
            store(back, second);
        }
        position += count as u64;
    }
    for _ in 0..envelope.leases {
        let Some(lease) = batch.leases.pop_front() else { break };
        ring.word(position).store(lease.block(), Relaxed);
        position += 1;
        anchor.entrust(lease, tail.number);
        crash::point("put: lease handed to ticket");
    }
    // The new segment's lease must last until the commit makes it the tail's.
    let _new_segment = segments.map(|(old, new)| {
        anchor.entrust(old, tail.number);
        new
    });
    // Readers had these lines last, and the unlock after a later put would wait for them.
    mmap::prefetch_for_write(ring.word(position + LOOK_AHEAD).as_ptr().cast());
    crash::point("put: ticket written");
    let weight = tail.weight.wrapping_add(envelope.weight);
    writing.commit(Mark { number: tail.number + 1, position, weight, ..tail });
    Ok(())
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
) -> Result<(Lease, Lease), MemoryError> {
    let size = (2 * ring.words.len() as u64).min(LARGEST_RING).max((2 * words).next_power_of_two());
    let new = new_segment(arena, tail.position + JUMP_WORDS, size, deadline)?;
    // SAFETY: it is the tail's segment, and the caller holds the lock that moves the tail.
    let old = unsafe { Lease::take(arena, tail.segment) }?;
    ring.word(tail.position).store(JUMP, Relaxed);
    ring.word(tail.position + 1).store(new.block(), Relaxed);
    crash::point("put: jump written");
    (tail.position, tail.segment) = (tail.position + JUMP_WORDS, new.block());
    // SAFETY: the caller keeps `new` until the ledger takes over.
    *ring = unsafe { Ring::at(arena, new.block()) }?;
    Ok((old, new))
}

/// Returns false if the pipe is full, and the pickle must stay with its ticket.
#[inline]
fn send_record(pipe: &OwnedFd, serial: u64, pickle: &[u8]) -> bool {
    let mut record = [0; RECORD];
    record[WORD - 1..][..WORD].copy_from_slice(&serial.to_le_bytes());
    record[2 * WORD - 1..][..pickle.len()].copy_from_slice(pickle);
    let sent = pipe::write(pipe, &record);
    crash::point("put: record in pipe");
    sent
}

#[cold]
fn send_descriptors(
    state: &LogState,
    end: &SendEnd,
    serial: u64,
    batch: &mut Batch,
    count: usize,
) -> Result<(), PutError> {
    state.attachments.store(1, Relaxed);
    let descriptors = &batch.descriptors.make_contiguous()[..count];
    socket::send(&end.socket, &serial.to_le_bytes(), descriptors).map_err(|error| {
        match error.raw_os_error() {
            Some(libc::EPIPE | libc::ECONNRESET) => PutError::Disconnected,
            Some(libc::EAGAIN | libc::ETOOMANYREFS) => PutError::Io(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "too many wait unread; receive some, or give the queue a capacity",
            )),
            _ => PutError::Io(error),
        }
    })?;
    crash::point("put: descriptors sent");
    batch.descriptors.drain(..count);
    Ok(())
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
    batch: &mut Batch,
) -> Result<(), GetError> {
    let (arena, mut head) = (common.anchor.arena(), reading.head);
    // SAFETY: the head's segment is the tail's, or is leased by the next ticket after a jump. We
    // hold the lock that consumes tickets.
    let mut ring = unsafe { Ring::at(arena, head.segment) }?;
    if ring.word(head.position).load(Relaxed) == JUMP {
        head.segment = ring.word(head.position + 1).load(Relaxed);
        head.position += JUMP_WORDS;
        // SAFETY: as above, for the segment that the head is about to enter.
        ring = unsafe { Ring::at(arena, head.segment) }?;
    }

    let mut position = head.position;
    let mut pull = || {
        position += 1;
        ring.word(position - 1).load(Relaxed)
    };
    let (flags, weight) = (pull(), pull());
    let serial = if flags & (PIPED | ATTACHED) != 0 { pull() } else { 0 };
    let (len, leases) = (flags as u32 as usize, (flags >> 32) as usize & 0xff_ffff);

    let (start, count) = (batch.bytes.len(), len.div_ceil(WORD));
    if flags & PIPED == 0 {
        let (front, back) = ring.span(position, count);
        batch.bytes.extend_from_slice(bytes_of(front));
        if !back.is_empty() {
            batch.bytes.extend_from_slice(bytes_of(back));
        }
        position += count as u64;
    } else if let Some(record) = receive_record(common, serial, || {
        // Tickets that are nothing but a record in the pipe have three words each.
        let is_record =
            |index: &u64| ring.word(head.position + 3 * index).load(Relaxed) >> 32 == PIPED >> 32;
        (0..reading.known_messages()).take(SLOTS).take_while(is_record).count()
    }) {
        batch.bytes.extend_from_slice(bytes_of(&record[..count]));
    }
    // If someone else has read the pipe, the message is empty and fails to decode.
    batch.bytes.truncate(start + len);
    let len = batch.bytes.len() - start;

    let mut envelope =
        Envelope { len, leases, descriptors: 0, spilled: flags & SPILLED != 0, weight };
    if leases > 0 || flags & ATTACHED != 0 {
        let blocks = (position..position + leases as u64).map(|at| ring.word(at).load(Relaxed));
        let attached = (flags & ATTACHED != 0).then_some((end, serial));
        // SAFETY: the ticket leases these blocks until we consume it.
        envelope.descriptors = unsafe { take_parts(arena, blocks, attached, batch) }?;
        position += leases as u64;
    }
    batch.envelopes.push_back(envelope);
    if reading.known_messages() > 8 {
        mmap::prefetch(ring.word(position + LOOK_AHEAD).as_ptr().cast());
    }
    let next = SEGMENT_HEADER + (position as usize & (ring.words.len() - 1));
    common.anchor.state.log.next_ticket.0.store(head.segment + (next * WORD) as u64, Relaxed);
    crash::point("get: message copied");
    let weight = head.weight.wrapping_add(weight);
    reading.commit(Mark { number: head.number + 1, position, weight, ..head });
    if flags & ATTACHED != 0 {
        discard_packets(&end.socket, serial + 1);
    }
    Ok(())
}

/// Adds a message's leases and descriptors to `batch`, all or none, and counts the descriptors.
///
/// # Safety
///
/// `blocks` must be blocks of `arena` that a ticket holds throughout the call.
#[inline(never)]
unsafe fn take_parts(
    arena: &Arc<Arena>,
    blocks: impl Iterator<Item = Block>,
    attached: Option<(&ReceiveEnd, u64)>,
    batch: &mut Batch,
) -> Result<usize, GetError> {
    let mut descriptors = Vec::new();
    if let Some((end, serial)) = attached {
        discard_packets(&end.socket, serial);
        descriptors =
            socket::peek_descriptors(&end.socket, &mut [0; WORD]).map_err(GetError::Io)?;
        crash::point("get: descriptors peeked");
    }
    let earlier = batch.leases.len();
    for block in blocks {
        // SAFETY: the caller vouches for the block, and a ticket never holds an exclusive one.
        let lease = unsafe { Lease::take(arena, block) };
        let lease = lease.inspect_err(|_| batch.leases.truncate(earlier))?;
        batch.leases.push_back(lease);
    }
    let count = descriptors.len();
    batch.descriptors.extend(descriptors);
    Ok(count)
}

/// The pickle's words in the record with this serial, read now unless an earlier reader did so.
/// `waiting` gives a number of records that the pipe is sure to hold, counting from this one.
#[inline]
fn receive_record(
    common: &Common,
    serial: u64,
    waiting: impl Fn() -> usize,
) -> Option<&[AtomicU64]> {
    let slots = &common.anchor.state.log.slots.0;
    loop {
        if let Some(slot) = slots.iter().find(|slot| slot[1].load(Relaxed) == serial) {
            return Some(&slot[2..]);
        }
        // Records come in order, so the slots hold none that is still wanted.
        let words = slots[..waiting().max(1)].as_flattened();
        // A kill can cut a read short only at a page fault, so both ends are touched first.
        std::hint::black_box((words[0].load(Relaxed), words[words.len() - 1].load(Relaxed)));
        if !pipe::read_into(&common.pipe, words) {
            return None;
        }
        crash::point("get: records in slots");
    }
}

/// Closes the descriptors of all tickets with a serial below `serial`. Needs the read lock.
pub(super) fn discard_packets(socket: &OwnedFd, serial: u64) {
    let mut tag = [0; WORD];
    while socket::peek(socket, &mut tag)
        && u64::from_le_bytes(tag) < serial
        && socket::discard(socket)
    {}
}
