//! Reading the arguments of a call that a file names.

use super::error::{Error, error};
use crate::pickle::Value;

/// The items of a tuple or list that has exactly `N`.
pub(super) fn parts<const N: usize>(tuple: &Value) -> Option<[Value; N]> {
    (tuple.items().len() == N)
        .then(|| std::array::from_fn(|place| tuple.item(place).unwrap_or_default()))
}

pub(super) fn number<T: TryFrom<i64>>(value: &Value) -> Option<T> {
    value.as_i64()?.try_into().ok()
}

/// A shape or its strides. An old `torch.Size` is a call with the tuple.
pub(super) fn numbers<T: TryFrom<i64>>(value: &Value) -> Option<Vec<T>> {
    let tuple =
        if value.name() == Some("torch.Size") { value.args()?.item(0)? } else { value.clone() };
    let is_sequence =
        matches!(tuple.kind(), crate::pickle::Kind::Tuple | crate::pickle::Kind::List);
    (is_sequence && tuple.items().len() <= 64)
        .then(|| tuple.items().map(|item| number(&item)).collect())?
}

pub(super) fn malformed(name: &str) -> Error {
    error!(Damaged, "{name} has arguments of the wrong kind")
}
