//! Keeping what is rare out of the way of what is common.

use std::ops::{Deref, DerefMut};

/// Tells the compiler that a branch is seldom taken.
#[cold]
#[inline]
pub(super) fn cold_path() {}

/// A box that is seldom there.
///
/// Dropping an `Option<Box<T>>` is a call, even if it is `None`, once `T` has much to drop.
/// Dropping an empty `ColdBox` is a comparison.
pub(crate) struct ColdBox<T>(pub Option<Box<T>>);

impl<T> Drop for ColdBox<T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn free<T>(_: Box<T>) {}

        if let Some(value) = self.0.take() {
            free(value);
        }
    }
}

impl<T> Deref for ColdBox<T> {
    type Target = Option<Box<T>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for ColdBox<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
