//! Keeping a dataset's samples in the arena, once for all processes.
//!
//! [`table`] is the protocol, [`store`] lays it out in the arena, and [`dataset`] is Rust's face on
//! that. Python's `cached` uses the same store.

mod dataset;
#[allow(unsafe_code)]
mod store;
mod table;
#[cfg(test)]
pub(crate) mod tests;

pub use dataset::Cached;
pub use store::{CacheError, CacheStats, Store};
