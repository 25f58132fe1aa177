//! What a file's objects may cost. Time is counted in bytes too.

use pickling_queue::__binding::{thread_time, too_deep, too_many};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyFrozenSet, PyInt, PySlice, PyString, PyTuple};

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

/// Keys are added in runs of this many. A smaller table than this is quick whatever its keys.
pub(super) const KEYS_IN_A_RUN: usize = 256;
/// Far more than an honest key takes, with its share of the table's growth.
const NANOS_FOR_A_KEY: u64 = 2000;
/// What a key has besides, for each built-in part, and for each character or bit of such a part.
const NANOS_FOR_A_PART: u64 = 250;
const NANOS_FOR_A_CHARACTER: u64 = 8;
/// The most that keys have besides, on average. A part of any other class gets all of that, since
/// it may hash itself in Python.
const NANOS_FOR_A_SLOW_KEY: u64 = 100_000;

pub(super) struct Allowance {
    left: u64,
    /// The nanoseconds that earlier keys have not needed.
    spare_time: u64,
    max_size: u64,
    max_depth: usize,
}

impl Allowance {
    pub(super) fn new(max_size: u64, max_depth: usize) -> Self {
        Self { left: max_size, spare_time: 10_000_000, max_size, max_depth }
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

    /// Spends eight bytes for each nanosecond by which adding `keys` to a table has taken too long.
    ///
    /// A file can choose numbers that all look for a place in the same slots, though their hashes
    /// differ. Only the table knows its slots, so that is timed and not worked out.
    pub(super) fn spend_on_probing(&mut self, keys: usize, nanos: u64) -> PyResult<()> {
        let allowed = self.spare_time.saturating_add(keys as u64 * NANOS_FOR_A_KEY);
        self.spare_time = allowed.saturating_sub(nanos);
        self.spend(nanos.saturating_sub(allowed).saturating_mul(8))
    }

    /// Calls `add` with each of `keys`, which will then be in a table of this `size`.
    #[inline]
    pub(super) fn add_keys<K>(
        &mut self,
        size: usize,
        mut keys: impl Iterator<Item = K>,
        mut add: impl FnMut(K) -> PyResult<()>,
    ) -> PyResult<()> {
        if size < KEYS_IN_A_RUN {
            return keys.try_for_each(add);
        }
        let (mut began, mut count) = (thread_time(), KEYS_IN_A_RUN);
        while count == KEYS_IN_A_RUN {
            let mut run = keys.by_ref().take(KEYS_IN_A_RUN);
            count = run.try_fold(0, |count, key| add(key).map(|()| count + 1))?;
            let earlier = std::mem::replace(&mut began, thread_time());
            self.spend_on_probing(count, (began - earlier).as_nanos() as u64)?;
        }
        Ok(())
    }

    /// Spends what it takes to hash and compare `keys`, and sets that time aside for adding them.
    /// Hashing goes through a shared part each time it occurs, and by recursion with no limit.
    pub(super) fn spend_on_keys(&mut self, keys: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, mut open, mut visits) = (keys.py(), vec![keys.try_iter()?], 0u16);
        let mut nanos = 0u64;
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
            nanos = nanos.saturating_add(match is_built_in(&key) {
                true => NANOS_FOR_A_PART + len as u64 * NANOS_FOR_A_CHARACTER,
                false => NANOS_FOR_A_SLOW_KEY,
            });
            visits = visits.wrapping_add(1);
            if visits == 0 {
                py.check_signals()?;
            }
        }
        let most = keys.len()? as u64 * NANOS_FOR_A_SLOW_KEY;
        self.spare_time = self.spare_time.saturating_add(nanos.min(most));
        Ok(())
    }
}

/// Whether hashing `key` surely runs no Python code, unless for its parts.
fn is_built_in(key: &Bound<'_, PyAny>) -> bool {
    key.is_exact_instance_of::<PyString>()
        || key.is_exact_instance_of::<PyBytes>()
        || key.is_exact_instance_of::<PyInt>()
        || key.is_exact_instance_of::<PyFloat>()
        || key.is_exact_instance_of::<PyBool>()
        || key.is_exact_instance_of::<PyTuple>()
        || key.is_exact_instance_of::<PyFrozenSet>()
        || key.is_none()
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
