//! The limits on the [`Value`](super::Value)s of a file that is being loaded or saved.
//!
//! A value is walked by recursion, on a stack that grows as it is needed. So it may nest far deeper
//! than the [`MAX_DEPTH`] that holds for a Rust type, whose own `Drop` would overflow the stack.
//!
//! A *step* is the making of a value or the visit to one. Steps are counted, since a few bytes of a
//! file can ask for any number of them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Error, ErrorKind, MAX_DEPTH};
use crate::sys::watch;

/// The bytes that a step counts for.
pub(crate) const STEP_COST: usize = 32;
/// A thread reports its steps in batches of this many.
const BATCH: usize = 2048;

/// The stack that must be left for one level, and the size of a new piece of stack.
const RED_ZONE: usize = 256 << 10;
const NEW_STACK: usize = 8 << 20;

#[derive(Clone)]
pub(crate) struct Limits {
    pub depth: usize,
    pub size: u64,
    /// Those of all the threads that work on the file.
    steps: Arc<AtomicU64>,
}

thread_local! {
    static CURRENT: RefCell<Option<Limits>> = const { RefCell::new(None) };
    /// The current limits' depth, where it is quick to reach.
    static DEPTH: Cell<Option<usize>> = const { Cell::new(None) };
    static UNREPORTED: Cell<usize> = const { Cell::new(0) };
}

impl Limits {
    /// What a file's values may nest to, unless the caller says otherwise.
    pub(crate) const DEFAULT_DEPTH: usize = 20_000;

    pub(crate) fn new(depth: Option<usize>, size: u64) -> Self {
        Self { depth: depth.unwrap_or(Self::DEFAULT_DEPTH), size, steps: Arc::default() }
    }

    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Runs `work` under these limits.
    pub(crate) fn apply<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Limits>, usize);

        fn install(limits: Option<Limits>, unreported: usize) -> (Option<Limits>, usize) {
            DEPTH.set(limits.as_ref().map(|limits| limits.depth));
            let outer = CURRENT.try_with(|current| current.replace(limits)).ok().flatten();
            (outer, UNREPORTED.replace(unreported))
        }

        impl Drop for Restore {
            fn drop(&mut self) {
                install(self.0.take(), self.1);
            }
        }

        let (outer, unreported) = install(Some(self), 0);
        let _restore = Restore(outer, unreported);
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

/// Counts steps, and fails if there have been too many or the work is to stop.
#[inline]
pub(crate) fn take_steps(count: usize) -> Result<(), Error> {
    let unreported = UNREPORTED.get().saturating_add(count);
    UNREPORTED.set(if unreported < BATCH { unreported } else { 0 });
    if unreported < BATCH { Ok(()) } else { report(unreported as u64) }
}

/// Counts steps where there is no way to fail. The next [`take_steps`] does that.
#[inline]
pub(crate) fn note_steps(count: usize) {
    UNREPORTED.set(UNREPORTED.get().saturating_add(count));
}

#[cold]
fn report(count: u64) -> Result<(), Error> {
    let Some(Limits { size, steps, .. }) = Limits::current() else { return Ok(()) };
    if steps.fetch_add(count, Relaxed).saturating_add(count) > size / STEP_COST as u64 {
        return Err(too_many(size));
    }
    Ok(watch::advance(0)?)
}

/// Runs `work` on the parts of a value that lies inside `depth` others.
#[inline]
pub(crate) fn deeper<T, E: From<Error>>(
    depth: usize,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    match DEPTH.get() {
        None if depth >= MAX_DEPTH => Err(Error::too_deep().into()),
        Some(limit) if depth >= limit => Err(too_deep(limit).into()),
        Some(_) if stacker::remaining_stack().is_none_or(|left| left < RED_ZONE) => {
            // A report runs Python, which knows where its own stack lies and refuses any other.
            watch::helping(watch::current(), || stacker::grow(NEW_STACK, work))
        }
        _ => work(),
    }
}
