//! Short strings that messages have had, so that keys and names need no allocation and no hashing.

use std::cell::RefMut;

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::Attempt;
use super::objects::interned;
use crate::gil_cell::GilCell;

const PLACE_BITS: u32 = 9;

/// A text of up to 24 bytes: its length, and three words that cover it between them.
#[derive(Clone, Copy)]
struct Key(usize, [u64; 3]);

impl Key {
    #[inline(always)]
    fn of(utf8: &[u8]) -> Option<Self> {
        let len = utf8.len();
        let words = match len {
            1..4 => [0, len / 2, len - 1].map(|at| utf8[at].into()),
            4..8 => [*utf8.first_chunk()?, [0; 4], *utf8.last_chunk()?]
                .map(|it| u32::from_le_bytes(it).into()),
            8..=24 => {
                [utf8.first_chunk()?, utf8[(len - 8) / 2..].first_chunk()?, utf8.last_chunk()?]
                    .map(|it| u64::from_le_bytes(*it))
            }
            _ => return None,
        };
        Some(Self(len, words))
    }

    /// Word by word. `==` would store the words and load them as vectors, which stalls the processor.
    #[inline(always)]
    fn is(&self, Self(len, words): Self) -> bool {
        self.0 == len && self.1[0] == words[0] && self.1[1] == words[1] && self.1[2] == words[2]
    }

    #[inline(always)]
    fn place(self) -> usize {
        let Self(len, [first, middle, last]) = self;
        let mixed = first ^ middle.rotate_left(21) ^ last.rotate_left(42) ^ len as u64;
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - PLACE_BITS)) as usize
    }
}

type Table = [Option<(Key, Py<PyString>)>; 1 << PLACE_BITS];

pub(super) struct Texts(Option<RefMut<'static, Table>>);

impl Texts {
    #[inline]
    pub(super) fn new(py: Python<'_>) -> Self {
        static TABLE: GilCell<Table> = GilCell::new([const { None }; _]);
        Self(TABLE.try_borrow(py))
    }

    #[inline(always)]
    pub(super) fn get<'py>(
        &mut self,
        py: Python<'py>,
        utf8: &[u8],
    ) -> Attempt<Bound<'py, PyString>> {
        if let (Some(table), Some(key)) = (&self.0, Key::of(utf8))
            && let Some((known, text)) = &table[key.place()]
            && known.is(key)
        {
            return Ok(text.bind(py).clone());
        }
        let text = PyString::from_bytes(py, utf8)?;
        self.keep(utf8, &text);
        Ok(text)
    }

    #[inline]
    fn keep(&mut self, utf8: &[u8], text: &Bound<'_, PyString>) {
        if let (Some(table), Some(key)) = (&mut self.0, Key::of(utf8))
            && let Some((_, old)) = table[key.place()].replace((key, text.clone().unbind()))
        {
            old.drop_ref(text.py());
        }
    }

    /// For the name of an attribute, a module or a global. Later messages get the interned one at once.
    #[inline]
    pub(super) fn intern<'py>(
        &mut self,
        name: &Bound<'py, PyAny>,
    ) -> Attempt<Bound<'py, PyString>> {
        let interned = interned(name.cast_exact()?.clone());
        if !interned.is(name) {
            self.keep(interned.to_str()?.as_bytes(), &interned);
        }
        Ok(interned)
    }
}
