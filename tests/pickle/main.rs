//! The codec, checked against CPython and serde-pickle.

#[path = "../common/mod.rs"]
mod common;

mod bad_input;
mod corpus;
mod cpython;
mod golden;
mod objects;
mod positions;
mod properties;
mod reducers;
mod shortcut;
mod streams;
mod value;
