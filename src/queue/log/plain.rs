//! A short way to write and to read the commonest ticket: one with a pickle and nothing else, that
//! does not wrap around its ring. Each function changes nothing unless it succeeds.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use super::{GIVEN, JUMP_WORDS, consume, publish};
use crate::queue::ends::Common;
use crate::queue::host::Host;
use crate::queue::protocol::{Reading, Writing};
use crate::queue::segment::{self, Ring, WORD};
use crate::shm::Mark;

/// A ticket's words before its pickle, if it has no serial.
const HEADER_WORDS: usize = super::HEADER_WORDS as usize - 1;

/// Room on the stack for the pickle of a small message.
pub type ShortPickle = [MaybeUninit<u8>; SHORT_PICKLE];
/// The bytes of that room.
pub const SHORT_PICKLE: usize = 1024;

/// Publishes `pickle`, at `now` on the coarse clock. Python marks each of its tickets as `given`.
#[inline(always)]
pub(in crate::queue) fn append_plain<H: Host>(
    writing: &mut Writing<'_, H>,
    common: &Common,
    (pickle, given): (&[u8], bool),
    now: u64,
) -> Option<()> {
    let (tail, len) = (writing.tail, pickle.len() as u64);
    // SAFETY: the ledger keeps the tail's segment alive, and we hold the lock that moves the tail.
    let ring = unsafe { Ring::at(common.anchor.arena(), tail.segment) }.ok()?;
    let count = HEADER_WORDS + pickle.len().div_ceil(WORD);
    if !ring.has_room(tail.position, writing.read_up_to(), count as u64 + JUMP_WORDS) {
        return None;
    }
    let ([length, weight, time], rest) =
        ring.in_one_piece(tail.position, count)?.split_first_chunk()?;
    length.store(len + GIVEN * u64::from(given), Relaxed);
    weight.store(len, Relaxed);
    time.store(now, Relaxed);
    // SAFETY: we hold the write lock, there is room, and the ticket is not yet published.
    unsafe { segment::write(rest, pickle) };
    publish(writing, ring, Mark { position: tail.position + count as u64, ..tail }, len);
    Some(())
}

/// Moves the first message's pickle into `room`, if it fits, and is `given` or not as asked.
#[inline(always)]
pub(in crate::queue) fn take_plain<'r, H: Host>(
    reading: &mut Reading<'_, H>,
    common: &Common,
    room: &'r mut ShortPickle,
    given: bool,
) -> Option<&'r [u8]> {
    let head = reading.head;
    // SAFETY: the head's segment is the tail's, or is held by the next ticket after a jump. We hold
    // the lock that moves the head.
    let ring = unsafe { Ring::at(common.anchor.arena(), head.segment) }.ok()?;
    // A block, another flag or a jump sets a high bit, and so looks like a pickle that is too long.
    let len = (ring.word(head.position).load(Relaxed) ^ (GIVEN * u64::from(given))) as usize;
    let room = room.get_mut(..len)?;
    let count = HEADER_WORDS + len.div_ceil(WORD);
    let ([_, weight, _], rest) = ring.in_one_piece(head.position, count)?.split_first_chunk()?;
    // SAFETY: no writer touches a ticket until it is consumed.
    let pickle = unsafe { segment::read(rest, room) };
    let end = Mark { position: head.position + count as u64, ..head };
    consume(reading, common, ring, end, weight.load(Relaxed));
    Some(pickle)
}
