//! Cutting a range into pieces that double in size.

use std::ops::Range;

/// The piece that `offset` lies in, where the first is `first` long, a power of two.
#[inline]
pub(super) fn piece_of(first: u64, offset: u64) -> usize {
    (u64::BITS - (offset >> first.trailing_zeros()).leading_zeros()) as usize
}

#[inline]
pub(super) fn piece(first: u64, index: usize) -> Range<u64> {
    let end = first << index;
    if index == 0 { 0..end } else { end / 2..end }
}
