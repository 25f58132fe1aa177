//! Arrays of numbers that pass between processes without a copy, in three states.
//!
//! | Type | Who may write it |
//! | --- | --- |
//! | [`TensorMut`] | Its one holder, who then freezes it |
//! | [`Tensor`] | Nobody, so it is cheap to clone, view and send |
//! | [`SharedTensor`] | Every holder, in any process |
//!
//! A tensor knows its [`DType`] at run time. Its elements are read as the matching Rust type, which is an
//! [`Element`]. A wrong type or shape is a [`TensorError`].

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

pub use dtype::DType;
pub use element::Element;
pub use error::TensorError;
pub use exclusive::TensorMut;
pub use frozen::Tensor;
pub use shared::SharedTensor;
#[cfg(feature = "files")]
pub(crate) use storage::Placement;
pub(crate) use storage::{Storage, private_copy};
#[cfg(feature = "files")]
pub(crate) use torch::{FROM_TORCH, TORCH_STORAGE};
pub(crate) use wire::{views_its_buffer, with_elements_alone};

// For the binding.
#[doc(hidden)]
pub use {dtype::ELEMENT_TYPES, dtype::ElementType, layout::RawView, storage::SHARED_FROM};
