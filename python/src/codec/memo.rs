//! The objects that a walk has written, and their numbers in the pickle's memo.

use std::collections::HashMap;

use pyo3::prelude::*;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

/// Looking through this many is quicker than hashing, and most messages have no more.
const FEW: usize = 8;

#[derive(Default)]
pub(super) struct Memo<'py> {
    /// In order. Holding them keeps their addresses from being used again.
    objects: SmallVec<[Bound<'py, PyAny>; FEW]>,
    /// The numbers of all of them by their addresses, once they are more than a few.
    numbers: HashMap<usize, u32, FxBuildHasher>,
}

impl<'py> Memo<'py> {
    #[inline(always)]
    pub(super) fn number_of(&self, object: &Bound<'py, PyAny>) -> Option<u32> {
        if self.numbers.is_empty() {
            return self.objects.iter().position(|it| it.is(object)).map(|at| at as u32);
        }
        self.numbers.get(&object.as_ptr().addr()).copied()
    }

    /// Gives `object` the next number. Returns false if it has one already, or none is left.
    #[inline(always)]
    pub(super) fn add(&mut self, object: &Bound<'py, PyAny>) -> bool {
        let is_new = match u32::try_from(self.objects.len()) {
            Ok(number) if (number as usize) < FEW => self.number_of(object).is_none(),
            Ok(number) => self.index(object, number),
            Err(_) => false,
        };
        self.objects.push(object.clone());
        is_new
    }

    fn index(&mut self, object: &Bound<'py, PyAny>, number: u32) -> bool {
        if self.numbers.is_empty() {
            self.numbers.reserve(4 * FEW);
            self.numbers.extend(self.objects.iter().map(|it| it.as_ptr().addr()).zip(0..));
        }
        self.numbers.insert(object.as_ptr().addr(), number).is_none()
    }
}
