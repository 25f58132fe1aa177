//! Noticing `fork`, from both sides of it.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::checked::{self, Closed, FileIdentity};

static FORKS: AtomicU32 = AtomicU32::new(0);
static GENERATION: AtomicU32 = AtomicU32::new(0);

type Descriptors = Vec<(RawFd, FileIdentity)>;

/// The descriptors that a forked child closes.
static UNINHERITED: Mutex<Descriptors> = Mutex::new(Vec::new());

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Descriptors>>> = const { Cell::new(None) };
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
            for (fd, file) in HELD.take().iter_mut().flat_map(|held| held.drain(..)) {
                // SAFETY: `fd` is only asked what it stands for, which is harmless if it is closed.
                if checked::stands_for(&unsafe { BorrowedFd::borrow_raw(fd) }, file) {
                    // SAFETY: `fd`'s owner sees the new generation, and does not touch it again.
                    unsafe { libc::close(fd) };
                }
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
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Runs `start`, whose fork is followed at once by `exec`, without the hooks.
pub(super) fn without_hooks<T>(start: impl FnOnce() -> T) -> T {
    EXEC_FOLLOWS.set(true);
    let started = start();
    EXEC_FOLLOWS.set(false);
    started
}

fn uninherited() -> MutexGuard<'static, Descriptors> {
    UNINHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A descriptor that is closed in a forked child, once forks are [watched](watch).
pub(crate) struct Uninherited<T: AsFd> {
    owner: ManuallyDrop<T>,
    identity: FileIdentity,
    generation: u32,
}

impl<T: AsFd> Uninherited<T> {
    pub(crate) fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut list = uninherited();
        let owner = open()?;
        let identity = checked::identity(&owner)?;
        list.push((owner.as_fd().as_raw_fd(), identity));
        Ok(Self { owner: ManuallyDrop::new(owner), identity, generation: generation() })
    }

    /// The descriptor's owner, unless a fork or the program has closed it.
    pub(crate) fn get(&self) -> Result<&T, Closed> {
        let is_open =
            self.generation == generation() && checked::stands_for(&*self.owner, self.identity);
        if is_open { Ok(&self.owner) } else { Err(Closed) }
    }
}

impl<T: AsFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if self.generation == generation() {
            let mut list = uninherited();
            list.retain(|&(_, file)| file != self.identity);
            if self.get().is_ok() {
                // SAFETY: the owner is not used again.
                unsafe { ManuallyDrop::drop(&mut self.owner) };
            }
        }
    }
}
