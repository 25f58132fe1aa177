//! Running an iterator of jobs.

use std::collections::VecDeque;
use std::fmt;
use std::iter::{Fuse, FusedIterator};

use crossbeam_channel::Receiver;
use serde::Serialize;

use super::job::{ANSWERED, Finished, Reply};
use super::{JobError, Pool};
use crate::pickle::{ReducerSet, Standard};

/// The results of [`Pool::map`](super::Pool::map) or
/// [`Pool::map_unordered`](super::Pool::map_unordered).
#[must_use = "no job runs until a result is asked for"]
pub struct Map<'a, I: Iterator, O, R = Standard> {
    pool: &'a Pool<I::Item, O, R>,
    jobs: Fuse<I>,
    reply: Reply<I::Item, O>,
    finished: Receiver<Finished<I::Item, O>>,
    is_ordered: bool,
    submitted: u64,
    yielded: u64,
    /// The results from number `yielded` on, as far as they have come.
    early: VecDeque<Option<Outcome<I, O>>>,
}

type Outcome<I, O> = Result<O, JobError<<I as Iterator>::Item>>;

impl<'a, I: Iterator, O, R> Map<'a, I, O, R> {
    pub(super) fn new(pool: &'a Pool<I::Item, O, R>, jobs: I, is_ordered: bool) -> Self {
        let ((reply, finished), early) = (crossbeam_channel::unbounded(), VecDeque::new());
        Self {
            pool,
            jobs: jobs.fuse(),
            reply,
            finished,
            is_ordered,
            submitted: 0,
            yielded: 0,
            early,
        }
    }

    fn outstanding(&self) -> usize {
        (self.submitted - self.yielded) as usize
    }

    fn next_in_order(&mut self) -> Outcome<I, O> {
        loop {
            if let Some(outcome) = self.early.front_mut().and_then(Option::take) {
                self.early.pop_front();
                return outcome;
            }
            let (number, outcome) = self.finished.recv().expect(ANSWERED);
            self.early.resize_with(self.outstanding(), || None);
            self.early[(number - self.yielded) as usize] = Some(outcome);
        }
    }
}

impl<I: Iterator<Item: Serialize>, O, R: ReducerSet> Iterator for Map<'_, I, O, R> {
    type Item = Result<O, JobError<I::Item>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.outstanding() < self.pool.jobs.backlog()
            && let Some(job) = self.jobs.next()
        {
            self.pool.submit_to(job, self.submitted, self.reply.clone());
            self.submitted += 1;
        }
        if self.outstanding() == 0 {
            return None;
        }
        let outcome = if self.is_ordered {
            self.next_in_order()
        } else {
            self.finished.recv().expect(ANSWERED).1
        };
        self.yielded += 1;
        Some(outcome)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), more) = (self.jobs.size_hint(), self.outstanding());
        (least.saturating_add(more), most.and_then(|most| most.checked_add(more)))
    }
}

impl<I: Iterator<Item: Serialize>, O, R: ReducerSet> FusedIterator for Map<'_, I, O, R> {}

impl<I: Iterator, O, R> Drop for Map<'_, I, O, R> {
    fn drop(&mut self) {
        if self.outstanding() > 0 {
            self.pool.withdraw(&self.reply);
        }
    }
}

impl<I: Iterator, O, R> fmt::Debug for Map<'_, I, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Map");
        fields.field("submitted", &self.submitted).field("yielded", &self.yielded);
        fields.finish_non_exhaustive()
    }
}
