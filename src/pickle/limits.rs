//! The limits on the [`Value`](super::Value)s of a file that is being loaded or saved.
//!
//! A value is walked by recursion, on a stack that grows as it is needed. So it may nest far deeper
//! than the [`MAX_DEPTH`] that holds for a Rust type, whose own `Drop` would overflow the stack.
//!
//! A *step* is the making of a value or the visit to one. Steps are counted, since a few bytes of a
//! file can ask for any number of them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Error, ErrorKind, MAX_DEPTH};
use crate::sys::watch::Watch;

/// The bytes that a step counts for.
pub(crate) const STEP_COST: usize = 32;
/// Steps are checked against the limit in batches of this many.
const BATCH: u64 = 2048;
/// What a file's values may nest to, unless the caller says otherwise.
const DEFAULT_DEPTH: usize = 20_000;

/// The stack that must be left for one level, and the size of a new piece of stack.
const RED_ZONE: usize = 256 << 10;
const NEW_STACK: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct Limits {
    is_of_a_file: bool,
    pub depth: usize,
    pub size: u64,
    pub watch: Watch,
    /// The steps of all the threads that work on the file, and how many make the next check due.
    steps: AtomicU64,
    next_check: AtomicU64,
}

impl Limits {
    pub(crate) const fn new(depth: Option<usize>, size: u64, watch: Watch) -> Self {
        let depth = if let Some(depth) = depth { depth } else { DEFAULT_DEPTH };
        let (steps, next_check) = (AtomicU64::new(0), AtomicU64::new(BATCH));
        Self { is_of_a_file: true, depth, size, watch, steps, next_check }
    }

    /// For a value that is in no file. It nests no deeper than a Rust type, and its steps are free.
    #[inline]
    pub(crate) fn no_file() -> &'static Self {
        static NO_FILE: Limits = {
            let mut limits = Limits::new(Some(MAX_DEPTH), u64::MAX, Watch::NONE);
            limits.is_of_a_file = false;
            limits
        };
        &NO_FILE
    }

    /// Counts steps, and fails if there have been too many or the work is to stop.
    #[inline]
    pub(crate) fn take_steps(&self, count: usize) -> Result<(), Error> {
        let steps = self.note_steps(count);
        if steps < self.next_check.load(Relaxed) { Ok(()) } else { self.check(steps) }
    }

    /// Counts steps where there is no way to fail, which the next [`take_steps`](Self::take_steps)
    /// then does. Returns how many there have been.
    #[inline]
    pub(crate) fn note_steps(&self, count: usize) -> u64 {
        if self.is_of_a_file {
            self.steps.fetch_add(count as u64, Relaxed) + count as u64
        } else {
            0
        }
    }

    #[cold]
    fn check(&self, steps: u64) -> Result<(), Error> {
        if steps > self.size / STEP_COST as u64 {
            return Err(too_many(self.size));
        }
        self.next_check.store(steps + BATCH, Relaxed);
        Ok(self.watch.advance(0)?)
    }

    /// Fails if a value that lies inside `depth` others may have no parts.
    #[inline]
    pub(crate) fn check_depth(&self, depth: usize) -> Result<(), Error> {
        match depth < self.depth {
            true => Ok(()),
            false if self.is_of_a_file => Err(too_deep(self.depth)),
            false => Err(Error::too_deep()),
        }
    }

    /// Runs `work` on the parts of a value that lies inside `depth` others.
    #[inline]
    pub(crate) fn deeper<T, E: From<Error>>(
        &self,
        depth: usize,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.check_depth(depth)?;
        if self.is_of_a_file && stacker::remaining_stack().is_none_or(|left| left < RED_ZONE) {
            // A report runs Python, which knows where its own stack lies and refuses any other.
            return self.watch.without_reports(|| stacker::grow(NEW_STACK, work));
        }
        work()
    }
}

/// The error for a value that nests deeper than `depth`.
pub fn too_deep(depth: usize) -> Error {
    let message =
        format_args!("it nests deeper than {depth} levels; raise max_depth if that is right");
    Error::new(ErrorKind::Limit, message)
}

/// The error for values that would take more than `size` bytes.
pub fn too_many(size: u64) -> Error {
    let message =
        format_args!("its objects pass the limit of {size} bytes; raise max_size if that is right");
    Error::new(ErrorKind::Limit, message)
}
