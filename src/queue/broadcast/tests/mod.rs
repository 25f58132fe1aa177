//! The proofs that need the broadcast's insides.

mod crashes;
mod model;

pub(in crate::queue) use crashes::crash_points;
