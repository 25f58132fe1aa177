//! What a file's objects may cost. Time is counted in bytes too.

use pickling_queue::__binding::{too_deep, too_many};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFrozenSet, PyInt, PySlice, PyString, PyTuple};

use super::refused;

/// About what each takes in CPython, without the text or bytes that the file spells out.
pub(super) mod cost {
    pub(in super::super) const REFERENCE: u64 = 24;
    pub(in super::super) const NUMBER: u64 = 32;
    /// A string, bytes, a tuple or a list.
    pub(in super::super) const SEQUENCE: u64 = 64;
    /// A dict, a set, or whatever a call makes.
    pub(in super::super) const OBJECT: u64 = 216;
}

pub(super) struct Allowance {
    left: u64,
    max_size: u64,
    max_depth: usize,
}

impl Allowance {
    pub(super) fn new(max_size: u64, max_depth: usize) -> Self {
        Self { left: max_size, max_size, max_depth }
    }

    #[inline]
    pub(super) fn spend(&mut self, bytes: u64) -> PyResult<()> {
        self.left = self.left.checked_sub(bytes).ok_or_else(|| refused(too_many(self.max_size)))?;
        Ok(())
    }

    #[inline]
    pub(super) fn check_depth(&self, depth: u32) -> PyResult<u32> {
        if depth as usize > self.max_depth {
            Err(refused(too_deep(self.max_depth)))
        } else {
            Ok(depth)
        }
    }

    /// Spends what it takes to hash and compare `keys`. That goes through a shared part each time
    /// it occurs, and by recursion with no limit.
    pub(super) fn spend_on_keys(&mut self, keys: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, mut open, mut visits) = (keys.py(), vec![keys.try_iter()?], 0u16);
        while let Some(parts) = open.last_mut() {
            let Some(key) = parts.next().transpose()? else {
                open.pop();
                continue;
            };
            let len = if key.is_exact_instance_of::<PyString>()
                || key.is_exact_instance_of::<PyBytes>()
            {
                key.len()?
            } else if key.is_exact_instance_of::<PyInt>() && key.extract::<i64>().is_err() {
                key.call_method0("bit_length")?.extract()?
            } else {
                open.extend(parts_of(&key)?.map(|parts| parts.try_iter()).transpose()?);
                self.check_depth(open.len() as u32 - 1)?;
                0
            };
            self.spend(cost::REFERENCE + len as u64 / 16)?;
            visits = visits.wrapping_add(1);
            if visits == 0 {
                py.check_signals()?;
            }
        }
        Ok(())
    }
}

/// What a key's hash is made of, if it has parts.
fn parts_of<'py>(key: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(if key.is_exact_instance_of::<PyTuple>() || key.is_exact_instance_of::<PyFrozenSet>() {
        Some(key.clone())
    } else if let Ok(subclass) = key.cast::<PyTuple>() {
        Some(PyTuple::new(key.py(), subclass.iter())?.into_any())
    } else if key.is_exact_instance_of::<PySlice>() {
        let ends = (key.getattr("start")?, key.getattr("stop")?, key.getattr("step")?);
        Some(ends.into_pyobject(key.py())?.into_any())
    } else {
        None
    })
}
