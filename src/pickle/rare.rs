//! Keeping what is rare out of the way of what is common.

use std::ops::{Deref, DerefMut};

/// Tells the compiler that a branch is seldom taken.
#[cold]
#[inline]
pub(super) fn seldom() {}

/// A box that is seldom there.
///
/// Dropping an `Option<Box<T>>` is a call, even if it is `None`, once `T` has much to drop. For this
/// it is a comparison.
pub(crate) struct Rare<T>(pub Option<Box<T>>);

impl<T> Drop for Rare<T> {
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

impl<T> Deref for Rare<T> {
    type Target = Option<Box<T>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Rare<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
