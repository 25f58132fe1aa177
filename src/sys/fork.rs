//! Noticing `fork`, from both sides of it.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

static FORKS: AtomicU32 = AtomicU32::new(0);
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The descriptors that a forked child closes.
static UNINHERITED: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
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
            HELD.set(Some(uninherited()));
            H::prepare();
            FORKS.fetch_add(1, SeqCst);
        }
    }
    extern "C" fn parent<H: Hooks>() {
        if !EXEC_FOLLOWS.get() {
            H::parent();
            HELD.take();
        }
    }
    extern "C" fn child<H: Hooks>() {
        if !EXEC_FOLLOWS.get() {
            GENERATION.fetch_add(1, Relaxed);
            H::child();
            for fd in HELD.take().iter_mut().flat_map(|held| held.drain(..)) {
                // SAFETY: its owner sees the new generation, and does not use or close it again.
                unsafe { libc::close(fd) };
            }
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

/// Changes in parent and child whenever this process forks, once the hooks have prepared.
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

fn uninherited() -> MutexGuard<'static, Vec<RawFd>> {
    UNINHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A descriptor that is closed in a forked child, once forks are [watched](watch).
pub(crate) struct Uninherited<T: AsRawFd> {
    owner: ManuallyDrop<T>,
    generation: u32,
}

impl<T: AsRawFd> Uninherited<T> {
    pub(crate) fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut list = uninherited();
        let owner = open()?;
        list.push(owner.as_raw_fd());
        Ok(Self { owner: ManuallyDrop::new(owner), generation: generation() })
    }
}

impl<T: AsRawFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        assert_eq!(self.generation, generation(), "the descriptor was closed by a fork");
        &self.owner
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if self.generation == generation() {
            let mut list = uninherited();
            list.retain(|&fd| fd != self.owner.as_raw_fd());
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}
