//! The proofs that need the crate's insides.

mod crashes;
mod layout;
mod model;
pub(crate) mod victims;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// For the tests that start processes, since some count the bytes of the arena that they share.
pub(crate) fn one_at_a_time() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[allow(unsafe_code, reason = "the lint sees into a macro only in its own crate")]
mod init {
    crate::init_tests!();
}
