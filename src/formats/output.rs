//! What is ready to be written.

use std::io::{self, Write};

use super::error::Result;
use super::joblib;
use crate::pickle::{Encoder, Hole, Value};

/// A file whose contents are known to be in order, so that only writing it can fail.
pub(crate) type WriteJob = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()>>;

/// A pickle, and the large buffers that belong in it.
pub(crate) struct Pieces(pub Vec<u8>, pub Vec<Hole>);

impl Pieces {
    pub(crate) fn new(value: &Value, protocol: u8) -> Result<Self> {
        let (pickle, holes) = Encoder::new().protocol(protocol).to_pieces(value)?;
        Ok(Self(pickle, holes))
    }

    /// Without any padding.
    pub(crate) fn len(&self) -> usize {
        self.0.len() + self.1.iter().map(|hole| hole.bytes.len()).sum::<usize>()
    }

    pub(crate) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (mut done, mut added) = (0, 0);
        for Hole { at, bytes, is_trailer } in &self.1 {
            out.write_all(&self.0[done..*at])?;
            if *is_trailer {
                added += joblib::pad(out, at + added)?;
            }
            out.write_all(bytes)?;
            (done, added) = (*at, added + bytes.len());
        }
        out.write_all(&self.0[done..])
    }

    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        self.write(&mut bytes).expect("a vector takes any write");
        bytes
    }
}
