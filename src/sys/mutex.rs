//! A mutex in shared memory that the kernel releases when its holder dies.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::time::Duration;

use bytemuck::Zeroable;
use crossbeam_utils::Backoff;
use nix::sys::time::TimeSpec;

use super::crash;
use super::time::{self, Deadline};

/// `pthread_mutex_clocklock`, which waits for a lock by a clock of the caller's choice.
type ClockLock = unsafe extern "C" fn(
    *mut libc::pthread_mutex_t,
    libc::clockid_t,
    *const libc::timespec,
) -> libc::c_int;

/// Looks up [`ClockLock`] at run time. glibc has had it since 2.30, and a build also runs on 2.28.
fn clock_lock() -> Option<ClockLock> {
    const NOT_LOOKED_UP: *mut c_void = std::ptr::without_provenance_mut(1);
    // Unlike a `OnceLock`, this is never found half set by a forked child.
    static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(NOT_LOOKED_UP);

    let mut address = ADDRESS.load(Relaxed);
    if address == NOT_LOOKED_UP {
        // SAFETY: the name is a C string.
        address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"pthread_mutex_clocklock".as_ptr()) };
        ADDRESS.store(address, Relaxed);
    }
    // SAFETY: `address` is null, or the address of a function of this type.
    unsafe { std::mem::transmute::<*mut c_void, Option<ClockLock>>(address) }
}

/// Without [`ClockLock`], a waiter sleeps this long between tries. `pthread_mutex_timedlock` would
/// not do: it goes by the wall clock, so setting that back would lengthen a timeout.
const RETRY_AFTER: Duration = Duration::from_micros(100);

/// An unlock wakes one waiter. If that one is then stopped, the rest would sleep on a free lock,
/// so nobody sleeps longer than this without looking again.
const SLICE: Duration = Duration::from_millis(2);

/// A robust, process-shared pthread mutex.
///
/// It guards no data of its own. What it protects is changed by single stores that each leave a
/// valid state, so taking over from a dead holder needs no repair.
#[repr(C)]
pub(crate) struct RobustMutex {
    raw: UnsafeCell<libc::pthread_mutex_t>,
    recoveries: AtomicU32,
    contentions: AtomicU32,
}

// SAFETY: all zeros is an unlocked default mutex, and counts of zero.
unsafe impl Zeroable for RobustMutex {}
// SAFETY: a pthread mutex is made to be used from several threads.
unsafe impl Sync for RobustMutex {}

impl RobustMutex {
    /// Makes a zeroed mutex robust and process-shared, where it lies.
    pub(crate) fn init(&mut self) {
        let mut attributes = MaybeUninit::<libc::pthread_mutexattr_t>::uninit();
        let attributes = attributes.as_mut_ptr();
        let results = [
            // SAFETY: the pointer is valid for writing.
            unsafe { libc::pthread_mutexattr_init(attributes) },
            // SAFETY: the attributes were initialised above.
            unsafe { libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED) },
            // SAFETY: as above.
            unsafe { libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST) },
            // SAFETY: as above, and `&mut self` shows that nobody is using the mutex.
            unsafe { libc::pthread_mutex_init(self.raw.get(), attributes) },
        ];
        assert_eq!(results, [0; 4], "Linux has robust mutexes");
    }

    /// Takes the lock if nobody holds it, this thread included.
    #[inline]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_>> {
        // SAFETY: the mutex is initialised, and the guard's borrow keeps it in place while held.
        self.acquired(unsafe { libc::pthread_mutex_trylock(self.raw.get()) })
    }

    /// Whether someone holds the lock, or died holding it. If not, all that holders did can be seen.
    pub(crate) fn is_held(&self) -> bool {
        self.futex_word() != 0
    }

    /// The id of the thread that holds the lock, which may have let go by the time this returns.
    pub(crate) fn holder(&self) -> Option<u32> {
        Some(self.futex_word() & libc::FUTEX_TID_MASK).filter(|&thread| thread != 0)
    }

    fn futex_word(&self) -> u32 {
        // SAFETY: glibc's mutex starts with its futex word, which is only ever changed atomically.
        unsafe { AtomicU32::from_ptr(self.raw.get().cast()) }.load(Acquire)
    }

    /// Takes the lock, unless the deadline passes or `wanted` turns false first.
    #[inline]
    pub(crate) fn lock(&self, deadline: Deadline, wanted: impl Fn() -> bool) -> Option<Guard<'_>> {
        self.try_lock().or_else(|| self.lock_contended(deadline, wanted))
    }

    #[cold]
    fn lock_contended(&self, deadline: Deadline, wanted: impl Fn() -> bool) -> Option<Guard<'_>> {
        let (deadline, backoff) = (deadline.for_lock(), Backoff::new());
        while wanted() {
            let guard = if !backoff.is_completed() {
                backoff.snooze();
                self.try_lock()
            } else if deadline.has_passed() {
                return self.try_lock();
            } else {
                self.lock_for(deadline.slice(SLICE))
            };
            if guard.is_some() {
                self.contentions.fetch_add(1, Relaxed);
                return guard;
            }
        }
        None
    }

    fn lock_for(&self, time: Duration) -> Option<Guard<'_>> {
        let Some(clock_lock) = clock_lock() else {
            std::thread::sleep(time.min(RETRY_AFTER));
            return self.try_lock();
        };
        let end = TimeSpec::from(time::now() + time);
        // SAFETY: as in `try_lock`, and `end` outlives the call.
        self.acquired(unsafe { clock_lock(self.raw.get(), libc::CLOCK_MONOTONIC, end.as_ref()) })
    }

    #[inline]
    fn acquired(&self, code: libc::c_int) -> Option<Guard<'_>> {
        match code {
            0 => {}
            libc::EOWNERDEAD => self.recover(),
            _ => return None,
        }
        Some(Guard { mutex: self, this_thread: PhantomData })
    }

    #[cold]
    fn recover(&self) {
        crash::point("recover: lock taken over");
        // SAFETY: this thread holds the mutex, and was told that the last holder died.
        unsafe { libc::pthread_mutex_consistent(self.raw.get()) };
        crash::point("recover: lock made consistent");
        self.recoveries.fetch_add(1, Relaxed);
    }

    /// How often the lock was taken over from a dead holder.
    pub(crate) fn recoveries(&self) -> u64 {
        self.recoveries.load(Relaxed).into()
    }

    /// How often the lock was got only after waiting for it.
    pub(crate) fn contentions(&self) -> u64 {
        self.contentions.load(Relaxed).into()
    }
}

/// Holds a [`RobustMutex`] until dropped.
pub(crate) struct Guard<'a> {
    mutex: &'a RobustMutex,
    this_thread: PhantomData<*const ()>,
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: a guard exists only on the thread that holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.mutex.raw.get()) };
    }
}
