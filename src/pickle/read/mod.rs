//! Reading, in two passes.
//!
//! A pickle is a program for a stack machine, and says what a value is only after its parts. So
//! [`machine`] first runs it into a flat [`Tape`] of nodes that point into the input, with no
//! recursion and, once warm, no allocation. Then [`de`] walks the tape for serde. Plain data takes
//! the shortcut in [`direct`]. Only [`short`] and [`unread`] may use `unsafe`.

mod access;
mod arrays;
mod calls;
mod cursor;
mod de;
mod direct;
mod fields;
mod instances;
mod machine;
mod parts;
#[allow(unsafe_code)]
mod short;
mod standard;
pub(super) mod tape;
mod text;
mod times;
#[allow(unsafe_code)]
mod unread;
mod untyped;

pub(crate) use arrays::{Arrays, Elements, ReadArrays, Scalar};
pub(super) use cursor::{ITEM_COST, Source};
pub(crate) use direct::read_plain;
#[cfg(feature = "files")]
pub(super) use machine::{Checkpoint, resume};
pub(super) use machine::{parse, parse_value};
pub(super) use tape::Tape;
