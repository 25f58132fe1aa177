//! Tensors, in the three states that a block of memory can be in.

pub mod buffer;
mod cast;
mod dtype;
#[allow(unsafe_code)]
mod element;
mod error;
mod exclusive;
mod frozen;
mod incoming;
mod layout;
#[cfg(feature = "named-segments")]
mod named;
#[cfg(feature = "ndarray-0_17")]
mod ndarray;
mod number;
pub(crate) mod numpy;
mod scalars;
#[cfg(feature = "named-segments")]
#[allow(unsafe_code)]
mod segment;
#[allow(unsafe_code)]
mod shared;
mod storage;
mod torch;
mod view;
mod wire;

pub use dtype::{DType, ELEMENT_TYPES, ElementType};
pub use element::Element;
pub use error::TensorError;
pub use exclusive::TensorMut;
pub use frozen::Tensor;
pub use layout::RawView;
pub use shared::SharedTensor;
#[cfg(feature = "files")]
pub(crate) use storage::Placement;
pub use storage::SHARED_FROM;
pub(crate) use storage::{Storage, private_copy};
#[cfg(feature = "files")]
pub(crate) use torch::{FROM_TORCH, TORCH_STORAGE};
pub(crate) use wire::{views_its_buffer, with_elements_alone};
