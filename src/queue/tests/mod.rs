//! The proofs that need the crate's insides.

mod crashes;
mod model;

#[allow(unsafe_code, reason = "the lint sees into a macro only in its own crate")]
mod init {
    crate::init_tests!();
}
