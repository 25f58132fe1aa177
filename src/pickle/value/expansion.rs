//! The limits on walking a value as a tree.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use super::NodeRef;
use crate::pickle::read::ITEM_COST;
use crate::pickle::scope::Identity;
use crate::pickle::scope::{EXPANSION_FACTOR, EXPANSION_FLOOR};
use crate::pickle::{Error, MAX_DEPTH};

/// Holds a walk to the same limits as reading a pickle into a Rust type.
#[derive(Default)]
pub(super) struct Expansion {
    seen: RefCell<HashSet<Identity>>,
    distinct: Cell<u64>,
    repeated: Cell<u64>,
}

impl Expansion {
    /// Accounts for a visit to `view`, which lies inside `depth` others.
    pub(super) fn visit(&self, view: NodeRef<'_>, depth: usize) -> Result<(), Error> {
        let size = match view.raw() {
            Some(bytes) => bytes.len() as u64,
            None if !view.holds_others() => 0,
            None if depth >= MAX_DEPTH => return Err(Error::too_deep()),
            None => (view.items().len() + view.entries().len() + 4) as u64 * ITEM_COST,
        };
        if size <= ITEM_COST {
            return Ok(()); // Its container has paid for it.
        }
        let first = self.seen.borrow_mut().insert(view.identity());
        let total = if first { &self.distinct } else { &self.repeated };
        total.set(total.get() + size);
        if self.repeated.get() > EXPANSION_FLOOR + EXPANSION_FACTOR * self.distinct.get() {
            return Err(Error::too_large());
        }
        Ok(())
    }
}
