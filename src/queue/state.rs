//! A queue's state in shared memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use bytemuck::Zeroable;

use super::crowd;
use super::holders::Holders;
use super::host::Control;
use super::segment::WORD;
use crate::shm::Line;
use crate::sys::mutex::RobustMutex;
use crate::sys::tally::Tally;

/// The bytes of one record in the [pipe](super::outside).
pub(super) const RECORD: usize = 256;
/// A slot holds the bell's byte with padding, the serial, and then this much pickle.
pub(super) const MAX_PIPED: usize = RECORD - 2 * WORD;
/// The most records that one read takes.
pub(super) const SLOTS: usize = 16;

pub(super) type PipeSlots = [[AtomicU64; RECORD / WORD]; SLOTS];

/// All of a queue that lies in the arena, but for its ledger and the log's segments.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct State {
    pub control: Control<AtomicU64, RobustMutex>,
    /// How many senders' and receivers' ends were dropped, with the top bit set if none is left.
    pub departures: [AtomicU64; 2],
    /// How many sending ends are [counted](super::senders).
    pub senders: AtomicI64,
    /// How often the room bell has been rung. Each of its packets holds its number.
    pub room_rings: Line<AtomicU64>,
    pub for_users: ForUsers,
    pub places: Line<[AtomicU64; crowd::PLACES]>,
    pub log: LogState,
}

/// What all of a queue's handles share, for a higher layer to use. The queue never reads it.
#[repr(C)]
#[derive(Zeroable)]
pub(crate) struct ForUsers {
    pub flag: AtomicU64,
    pub tally: Tally,
    pub holders: Holders,
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct LogState {
    /// Whether short pickles go through the pipe. It never changes.
    pub piped: AtomicU64,
    /// Set from the sending of descriptors until the socket is next known to be empty.
    pub attachments: AtomicU64,
    pub last_serial: Line<AtomicU64>,
    /// Where in the arena the ticket after the last one read would start.
    pub next_ticket: Line<AtomicU64>,
    pub slots: Line<PipeSlots>,
}

impl LogState {
    /// Whether a pickle of this length goes through the pipe.
    #[inline(always)]
    pub(super) fn is_for_pipe(&self, len: usize) -> bool {
        self.piped.load(Relaxed) != 0 && (1..=MAX_PIPED).contains(&len)
    }
}
