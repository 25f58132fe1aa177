//! MATLAB's files, as a dict of their variables. [`v4`] is a row of matrices, and [`v5`] serves
//! versions 5 to 7.

mod numbers;
mod text;
mod v4;
mod v5;
mod values;

use super::env::Env;
use super::error::{Result, error};
use crate::pickle::Value;

pub(super) fn is_mat(head: &[u8]) -> bool {
    v5::order(head).is_some() || v4::Header::read(head).is_ok()
}

pub(super) fn read(bytes: &[u8], env: &Env) -> Result<Value> {
    match v5::order(bytes) {
        Some((_, 0x0200)) => {
            let advice = "read it with an HDF5 library, or save it again with save(name, '-v7')";
            Err(error!(Unsupported, "it is a MATLAB 7.3 file, which is HDF5; {advice}"))
        }
        Some((is_big, _)) => v5::read(&bytes[v5::HEADER..], is_big, env),
        None if bytes.starts_with(b"MATLAB") => {
            Err(error!(Damaged, "it is cut short in its header"))
        }
        None => v4::read(bytes, env),
    }
}
