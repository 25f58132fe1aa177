//! The parts of a message that go through the kernel.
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
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::PutError;
use super::batch::MessageBatch;
use super::ends::{Common, SendEnd};
use super::segment::WORD;
use super::state::{LogState, RECORD};
use crate::sys::{crash, pipe, socket, time};

/// Returns false if the pipe is full, and the pickle must stay with its ticket.
#[inline]
pub(super) fn send_record(pipe: BorrowedFd<'_>, serial: u64, pickle: &[u8]) -> bool {
    let mut record = [0; RECORD];
    record[WORD - 1..][..WORD].copy_from_slice(&serial.to_le_bytes());
    record[2 * WORD - 1..][..pickle.len()].copy_from_slice(pickle);
    let sent = pipe::write(&pipe, &record);
    crash::point("put: record in pipe");
    sent
}

/// What is sent with descriptors: the serial, and how many they are.
type Packet = [u64; PACKET_WORDS];
const PACKET_WORDS: usize = 2;

/// Sends copies of the first `count` descriptors of `batch`.
#[cold]
pub(super) fn send_descriptors(
    state: &LogState,
    end: &SendEnd,
    serial: u64,
    batch: &mut MessageBatch,
    count: usize,
) -> Result<(), PutError> {
    state.attachments.store(1, Relaxed);
    let descriptors = &batch.descriptors.make_contiguous()[..count];
    let socket = end.socket.get().map_err(PutError::Io)?;
    let packet: Packet = [serial, count as u64];
    socket::send(&socket, bytemuck::bytes_of(&packet), descriptors).map_err(|error| match error
        .raw_os_error()
    {
        Some(libc::EPIPE | libc::ECONNRESET) => PutError::Disconnected,
        Some(libc::EAGAIN | libc::ETOOMANYREFS) => PutError::Io(io::Error::new(
            io::ErrorKind::QuotaExceeded,
            "too many wait unread; receive some, or give the queue a capacity",
        )),
        _ => PutError::Io(error),
    })?;
    crash::point("put: descriptors sent");
    Ok(())
}

/// The pickle's words in the record with this serial, read now unless an earlier reader did so.
/// `waiting` gives a number of records that the pipe is sure to hold, counting from this one.
/// If someone else has read the pipe, there are no words.
#[inline]
pub(super) fn receive_record(
    common: &Common,
    serial: u64,
    waiting: impl Fn() -> usize,
) -> io::Result<&[AtomicU64]> {
    let slots = &common.anchor.state.log.slots.0;
    loop {
        if let Some(slot) = slots.iter().find(|slot| slot[1].load(Relaxed) == serial) {
            return Ok(&slot[2..]);
        }
        // Records come in order, so the slots hold none that is still wanted.
        let words = slots[..waiting().max(1)].as_flattened();
        // A kill can cut a read short only at a page fault, so both ends are touched first.
        std::hint::black_box((words[0].load(Relaxed), words[words.len() - 1].load(Relaxed)));
        if !pipe::read_into(&common.for_record(&common.pipe, time::coarse_millis())?, words) {
            return Ok(&[]);
        }
        crash::point("get: records in slots");
    }
}

/// Duplicates of the descriptors that were sent with this serial. They stay in the socket too.
pub(super) fn peek_descriptors(socket: BorrowedFd<'_>, serial: u64) -> io::Result<Vec<OwnedFd>> {
    discard_packets(socket, serial);
    let mut packet = Packet::default();
    let descriptors = socket::peek_descriptors(&socket, bytemuck::bytes_of_mut(&mut packet))?;
    // Linux says so if this process has no room for them all. gVisor just gives fewer.
    if descriptors.len() as u64 != packet[1] {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    Ok(descriptors)
}

/// Throws away the packets with a serial below `serial`, descriptors and all. Needs the read lock.
pub(super) fn discard_packets(socket: BorrowedFd<'_>, serial: u64) {
    let mut tag = [0; WORD];
    while socket::peek(&socket, &mut tag)
        && u64::from_le_bytes(tag) < serial
        && socket::discard(&socket)
    {}
}
