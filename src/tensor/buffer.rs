//! `#[serde(with = "pickling_queue::buffer")]`: send a vector of numbers as one block of memory.
//!
//! serde hands a `Vec` over one element at a time. With this attribute it is copied whole, and on
//! a queue a large one goes through shared memory. Python sees `bytes` for a `Vec<u8>`, and a NumPy
//! array for any other [`Element`]. It reads an array or a tensor of that dtype with one axis.
//!
//! ```
//! use pickling_queue::PicklingQueue;
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! struct Frame {
//!     #[serde(with = "pickling_queue::buffer")]
//!     pixels: Vec<f32>,
//! }
//!
//! let queue = PicklingQueue::<Frame>::new()?;
//! queue.put(Frame { pixels: vec![0.5; 1 << 20] })?;
//! assert_eq!(queue.get()?.pixels.len(), 1 << 20);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::incoming::Incoming;
use super::layout::Layout;
use super::wire::Outgoing;
use super::{DType, Element, element};
use crate::pickle::object::{BUFFER, Dual};
use crate::pickle::{Buffer, ReducerError, scope};

/// Writes `elements` as one block.
pub fn serialize<T: Element, S: Serializer>(
    elements: &[T],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let data = Bytes(bytemuck::cast_slice(elements));
    if T::DTYPE == DType::U8 {
        return data.serialize(serializer);
    }
    let layout = Layout::row_major(T::DTYPE, &[elements.len()]).map_err(ser::Error::custom)?;
    Outgoing { layout: &layout, data }.serialize_dual(serializer)
}

/// Reads a block into a vector.
pub fn deserialize<'de, T: Element, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let block = match T::DTYPE {
        DType::U8 => deserializer.deserialize_newtype_struct(BUFFER, BytesOrArray(PhantomData))?,
        _ => to_vec(&Incoming::deserialize(deserializer)?),
    };
    block.map_err(de::Error::custom)
}

struct BytesOrArray<T>(PhantomData<T>);

impl<'de, T: Element> Visitor<'de> for BytesOrArray<T> {
    type Value = Result<Vec<T>, ReducerError>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes, or an array of them")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<Self::Value, D::Error> {
        // Under `flatten`, serde gives an array's parts only to a type that takes anything.
        if inner.is_human_readable() {
            inner.deserialize_any(self)
        } else {
            inner.deserialize_bytes(self)
        }
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        scope::spend(bytes.len() as u64).map_err(E::custom)?;
        Ok(element::cast(DType::U8, bytes).map(<[T]>::to_vec).map_err(Into::into))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        self.visit_bytes(&Vec::deserialize(SeqAccessDeserializer::new(items))?)
    }

    fn visit_map<M: MapAccess<'de>>(self, parts: M) -> Result<Self::Value, M::Error> {
        Ok(to_vec(&Incoming::deserialize(MapAccessDeserializer::new(parts))?))
    }
}

fn to_vec<T: Element>(incoming: &Incoming<Buffer>) -> Result<Vec<T>, ReducerError> {
    element::expect::<T>(incoming.layout.dtype())?;
    if let shape @ ([] | [_, _, ..]) = incoming.layout.shape() {
        let advice = "read it as a Tensor, or flatten it first";
        return Err(
            format!("a Vec needs one axis, and this has the shape {shape:?}; {advice}").into()
        );
    }
    incoming.spend()?;
    Ok(element::collect(incoming.layout.len(), |out| incoming.gather(out))?)
}

struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}
