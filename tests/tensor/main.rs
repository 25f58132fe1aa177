//! The three tensor types, their views, and their travels.

#[path = "../common/mod.rs"]
mod common;

mod casts;
mod numpy;
#[cfg(feature = "named-segments")]
mod segments;
mod states;
mod travel;
mod views;

pickling_queue::init_tests!();
