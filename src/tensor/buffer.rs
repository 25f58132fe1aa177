//! `#[serde(with = "pickling_queue::buffer")]`: send a vector of numbers as one block of memory.
//!
//! serde hands a `Vec` over one element at a time. With this attribute it is copied whole, and on
//! a queue a large one goes through shared memory. Python sees `bytes` for a `Vec<u8>`, and a NumPy
//! array for any other [`Element`]. An array of any shape reads as its elements in row-major order.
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

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::layout::Layout;
use super::wire::{Incoming, Outgoing};
use super::{DType, Element, element};
use crate::pickle::object::Dual;
use crate::pickle::{self, Buffer, ReducerError, scope};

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
    if T::DTYPE == DType::U8 {
        return pickle::deserialize_buffer(deserializer, |bytes| {
            scope::spend(bytes.len() as u64)?;
            Ok::<_, ReducerError>(element::cast(DType::U8, bytes)?.to_vec())
        });
    }
    to_vec(&Incoming::deserialize(deserializer)?).map_err(de::Error::custom)
}

fn to_vec<T: Element>(incoming: &Incoming<Buffer>) -> Result<Vec<T>, ReducerError> {
    element::expect::<T>(incoming.layout.dtype())?;
    incoming.spend()?;
    Ok(element::collect(incoming.layout.len(), |out| incoming.gather(out))?)
}

struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}
