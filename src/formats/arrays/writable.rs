//! Writing arrays so that Python's own unpickler makes writable ones.

use std::collections::HashMap;

use super::View;
use crate::pickle::{Buffer, Value};

/// What tells one storage from another.
pub(crate) fn identity(data: &Buffer) -> (usize, usize) {
    (data.as_ptr().addr(), data.len())
}

/// Arrays as calls that give writable ones, with each storage written once.
#[derive(Default)]
pub(crate) struct WritableArrays(HashMap<(usize, usize), Value>);

impl WritableArrays {
    pub(crate) fn lower(&mut self, view: &View) -> Value {
        let writable = || Value::object("builtins.bytearray", [view.data.clone()], None);
        view.to_array_on(self.0.entry(identity(&view.data)).or_insert_with(writable).clone())
    }
}
