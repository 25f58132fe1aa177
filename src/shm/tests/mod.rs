//! The proofs that need the arena's insides.

mod exhaustion;
mod model;
mod runs;
#[cfg(feature = "tokio")]
mod tasks;
mod tidying;
