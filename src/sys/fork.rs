//! Noticing `fork`, from both sides of it.

use std::cell::Cell;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};

static FORKS: AtomicU32 = AtomicU32::new(0);
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static EXEC_FOLLOWS: Cell<bool> = const { Cell::new(false) };
}

/// What to do around a fork. All three run on the thread that forks.
pub(crate) trait Hooks {
    fn prepare();
    fn parent();
    fn child();
}

/// Installs the process's one set of hooks, and starts counting forks. Later calls do nothing.
pub(crate) fn watch<H: Hooks>() {
    extern "C" fn prepare<H: Hooks>() {
        if !EXEC_FOLLOWS.get() {
            FORKS.fetch_add(1, SeqCst);
            H::prepare();
        }
    }
    extern "C" fn parent<H: Hooks>() {
        if !EXEC_FOLLOWS.get() {
            H::parent();
        }
    }
    extern "C" fn child<H: Hooks>() {
        if !EXEC_FOLLOWS.get() {
            GENERATION.fetch_add(1, Relaxed);
            H::child();
        }
    }
    extern "C" fn install<H: Hooks>() {
        // SAFETY: the handlers are plain functions that live as long as the program.
        let code = unsafe {
            libc::pthread_atfork(Some(prepare::<H>), Some(parent::<H>), Some(child::<H>))
        };
        assert_eq!(code, 0, "out of memory for fork handlers");
    }

    // Unlike `std::sync::Once`, `pthread_once` survives a fork in the middle of it.
    static ONCE: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
    // SAFETY: `ONCE` is a `pthread_once_t` that nothing else touches.
    unsafe { libc::pthread_once(ONCE.as_ptr(), install::<H>) };
}

/// Changes in parent and child whenever this process forks.
pub(crate) fn count() -> u32 {
    FORKS.load(SeqCst)
}

/// Differs in a forked child from what it was in each of its ancestors.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Runs `start`, whose fork is followed at once by `exec`, without the hooks.
pub(super) fn without_hooks<T>(start: impl FnOnce() -> T) -> T {
    EXEC_FOLLOWS.set(true);
    let started = start();
    EXEC_FOLLOWS.set(false);
    started
}
