//! Conversions with serde-pickle's `Value`.

use serde_pickle::{HashableValue, Value as Theirs};

use super::expansion::Expansion;
use super::{Kind, Node, NodeRef, Value};
use crate::pickle::Error;

impl From<Theirs> for Value {
    fn from(value: Theirs) -> Self {
        let unhashed = HashableValue::into_value;
        match value {
            Theirs::None => Self::none(),
            Theirs::Bool(value) => value.into(),
            Theirs::I64(value) => value.into(),
            Theirs::Int(value) => Self::from_int_bytes(&value.to_signed_bytes_le()),
            Theirs::F64(value) => value.into(),
            Theirs::Bytes(bytes) => Self::bytes(bytes),
            Theirs::String(text) => text.into(),
            Theirs::List(items) => Self::list(items),
            Theirs::Tuple(items) => Self::tuple(items),
            Theirs::Set(items) => Self::set(items.into_iter().map(unhashed)),
            Theirs::FrozenSet(items) => Self::frozenset(items.into_iter().map(unhashed)),
            Theirs::Dict(entries) => Self::dict(entries.into_iter().map(|(k, v)| (unhashed(k), v))),
        }
    }
}

/// Fails on what serde-pickle cannot hold: globals, objects, persistent ids and cycles. Keys are
/// sorted, a `bytearray` becomes bytes, and what was shared is copied.
impl TryFrom<Value> for Theirs {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self, Error> {
        convert(value.view(), 0, &Expansion::default())
    }
}

fn convert(view: NodeRef<'_>, depth: usize, limits: &Expansion) -> Result<Theirs, Error> {
    limits.visit(view, depth)?;
    if !matches!(view.node(), Node::Container(..)) {
        return leaf(view);
    }
    let mut items = Vec::new();
    for &item in view.items().iter().chain(view.entries()) {
        items.push(convert(view.child(item), depth + 1, limits)?);
    }
    container(view.kind(), items)
}

fn container(kind: Kind, items: Vec<Theirs>) -> Result<Theirs, Error> {
    let hashable = |item: Theirs| item.into_hashable().map_err(Error::data);
    Ok(match kind {
        Kind::List => Theirs::List(items),
        Kind::Tuple => Theirs::Tuple(items),
        Kind::Set => Theirs::Set(items.into_iter().map(hashable).collect::<Result<_, _>>()?),
        Kind::FrozenSet => {
            Theirs::FrozenSet(items.into_iter().map(hashable).collect::<Result<_, _>>()?)
        }
        _ => {
            let mut items = items.into_iter();
            let pairs = std::iter::from_fn(|| Some((items.next()?, items.next()?)));
            Theirs::Dict(pairs.map(|(k, v)| Ok((hashable(k)?, v))).collect::<Result<_, Error>>()?)
        }
    })
}

fn leaf(view: NodeRef<'_>) -> Result<Theirs, Error> {
    Ok(match (view.node(), view.kind()) {
        (_, Kind::None) => Theirs::None,
        (Node::Bool(value), _) => Theirs::Bool(*value),
        (Node::Int(value), _) => Theirs::I64(*value),
        (Node::Big(bytes), _) => Theirs::Int(num_bigint::BigInt::from_signed_bytes_le(bytes)),
        (Node::Float(value), _) => Theirs::F64(*value),
        (Node::Str(text) | Node::LegacyStr(text), _) => Theirs::String(text.to_string()),
        (_, Kind::Bytes | Kind::ByteArray) => {
            Theirs::Bytes(view.raw().unwrap_or_default().to_vec())
        }
        (_, kind) => {
            return Err(Error::data(format_args!("serde-pickle cannot hold this {kind:?}")));
        }
    })
}
