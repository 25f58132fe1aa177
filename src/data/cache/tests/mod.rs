//! The proofs that need the cache's insides.

mod crashes;
mod model;

pub(crate) use crashes::POINTS;
