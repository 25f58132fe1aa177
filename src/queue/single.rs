//! One small message at a time, by the shortest way that there is.
//!
//! The steps are those of [`RawQueue::put`] and [`RawQueue::get`], less the bookkeeping of a batch.
//! A message that needs more takes the long way, under the lock that is held already.

use super::batch::{MessageBatch, SpareBatch};
use super::log::{self, ShortPickle};
use super::protocol::{Protocol, Reading, Writing};
use super::raw::RawQueue;
use super::wait::Blocking;
use super::{GetError, PutError};
use crate::sys::time::{self, Deadline};

/// A message that has been taken.
pub(super) enum Taken<'r> {
    Pickle(&'r [u8]),
    Batch(SpareBatch),
}

impl RawQueue {
    /// Publishes the bare message in `batch`.
    #[inline(always)]
    pub(super) fn put_bare(
        &self,
        batch: &mut MessageBatch,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        self.expect_receivers()?;
        let pickle = &batch.bytes[..];
        let mut writing = self.begin_put(pickle.len() as u64, deadline)?;
        let now = time::coarse_millis();
        if self.common.anchor.state.log.is_for_pipe(pickle.len())
            || log::append_plain(&mut writing, &self.common, (pickle, false), now).is_none()
        {
            self.put_the_long_way(writing, batch, now, deadline)?;
        } else {
            drop(writing);
        }
        self.arena().tidy_if_due_at(now);
        Ok(())
    }

    #[inline(never)]
    fn put_the_long_way(
        &self,
        mut writing: Writing<'_, Self>,
        batch: &mut MessageBatch,
        now: u64,
        deadline: Deadline,
    ) -> Result<(), PutError> {
        batch.seal(0);
        log::append(&mut writing, (&self.common, self.send_end()), batch, now, deadline)
    }

    /// Waits for a message, and takes it into `room` if that will do.
    #[inline(always)]
    pub(super) fn get_one<'r>(
        &self,
        room: &'r mut ShortPickle,
        deadline: Deadline,
    ) -> Result<Taken<'r>, GetError> {
        let mut reading = self.begin_get(deadline)?;
        let Some(pickle) = log::take_plain(&mut reading, &self.common, room, false) else {
            return self.get_the_long_way(reading, deadline).map(Taken::Batch);
        };
        reading.finish(deadline);
        Ok(Taken::Pickle(pickle))
    }

    /// Publishes a pickle of Python's, if that takes no wait for room. Otherwise nothing has changed,
    /// and the long way will meet the same obstacle or error.
    #[inline]
    pub(crate) fn put_given(&self, pickle: &[u8], deadline: Deadline) -> Option<()> {
        let weight = pickle.len() as u64;
        if self.is_piped() || !self.status().has_room_for(weight) {
            return None;
        }
        self.expect_receivers().ok()?;
        let (mut writing, now) =
            (self.try_begin_put(weight, deadline).ok()??, time::coarse_millis());
        log::append_plain(&mut writing, &self.common, (pickle, true), now)?;
        drop(writing);
        self.arena().tidy_if_due_at(now);
        Some(())
    }

    /// Takes the first message, if it is such a pickle and fits in `room`.
    #[inline]
    pub(crate) fn get_given<'r>(
        &self,
        room: &'r mut ShortPickle,
        deadline: Deadline,
    ) -> Option<&'r [u8]> {
        let mut reading = self.try_begin_get(deadline).ok()??;
        let pickle = log::take_plain(&mut reading, &self.common, room, true)?;
        reading.finish(deadline);
        Some(pickle)
    }

    #[inline(never)]
    fn get_the_long_way(
        &self,
        reading: Reading<'_, Self>,
        deadline: Deadline,
    ) -> Result<SpareBatch, GetError> {
        let mut batch = MessageBatch::borrow();
        self.take(reading, batch.get(), 1, deadline)?;
        Ok(batch)
    }
}
