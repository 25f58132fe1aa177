//! torch's tensors in a pickle, and its three kinds of file: [`zip`], [`legacy`] and [`tar`].

pub(super) mod legacy;
mod lower;
mod normaliser;
mod storage;
pub(super) mod tar;
pub(super) mod zip;

pub(super) use lower::{Lowering, Storages};
pub(crate) use normaliser::Normaliser;
#[cfg(feature = "fingerprint")]
pub(crate) use normaliser::Subclass;
pub(super) use normaliser::read_legacy;
