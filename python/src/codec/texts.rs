//! Short strings that messages have had, so that keys and names need no allocation and no hashing.

use std::cell::RefMut;
use std::hash::BuildHasher;

use pyo3::prelude::*;
use pyo3::types::PyString;
use rustc_hash::FxBuildHasher;

use super::Attempt;
use super::objects::interned;
use crate::gil_cell::GilCell;

const LONGEST: usize = 23;
const PLACES: usize = 512;

struct Entry {
    bytes: [u8; LONGEST],
    len: u8,
    text: Py<PyString>,
}

type Table = [Option<Entry>; PLACES];

pub(super) struct Texts(Option<RefMut<'static, Table>>);

impl Texts {
    #[inline]
    pub(super) fn new(py: Python<'_>) -> Self {
        static TABLE: GilCell<Table> = GilCell::new([const { None }; PLACES]);
        Self(TABLE.try_borrow(py))
    }

    #[inline(always)]
    fn place(&mut self, utf8: &[u8]) -> Option<&mut Option<Entry>> {
        let table = self.0.as_mut().filter(|_| utf8.len() <= LONGEST)?;
        Some(&mut table[FxBuildHasher.hash_one(utf8) as usize % PLACES])
    }

    #[inline(always)]
    pub(super) fn get<'py>(
        &mut self,
        py: Python<'py>,
        utf8: &[u8],
    ) -> Attempt<Bound<'py, PyString>> {
        let Some(place) = self.place(utf8) else { return Ok(PyString::from_bytes(py, utf8)?) };
        if let Some(entry) = place.as_ref().filter(|it| &it.bytes[..it.len.into()] == utf8) {
            return Ok(entry.text.bind(py).clone());
        }
        Ok(PyString::from_bytes(py, utf8).inspect(|text| keep(place, utf8, text))?)
    }

    /// For the name of an attribute, a module or a global. Later messages get the interned one at once.
    #[inline]
    pub(super) fn intern<'py>(
        &mut self,
        name: &Bound<'py, PyAny>,
    ) -> Attempt<Bound<'py, PyString>> {
        let interned = interned(name.cast_exact()?.clone());
        if !interned.is(name) {
            let utf8 = interned.to_str()?.as_bytes();
            self.place(utf8).into_iter().for_each(|place| keep(place, utf8, &interned));
        }
        Ok(interned)
    }
}

#[inline]
fn keep(place: &mut Option<Entry>, utf8: &[u8], text: &Bound<'_, PyString>) {
    let mut bytes = [0; LONGEST];
    bytes[..utf8.len()].copy_from_slice(utf8);
    let entry = Entry { bytes, len: utf8.len() as u8, text: text.clone().unbind() };
    place.replace(entry).into_iter().for_each(|old| old.text.drop_ref(text.py()));
}
