//! What is ready to be written.

use std::io::{self, Write};

use super::env::Env;
use super::error::Result;
use crate::pickle::{Buffer, Encoder, Hole, Value, with_buffers_in_band};

/// A file whose contents are known to be in order, so that only writing it can fail.
pub(crate) type WriteJob = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()>>;

/// Hands on a copy of what it is given, for a writer that reads its input twice: once for a
/// checksum. One of Python's threads may be changing an array while it is saved.
pub(crate) struct Snapshots<W> {
    pub out: W,
    copy: Vec<u8>,
}

impl<W> Snapshots<W> {
    pub(crate) fn new(out: W) -> Self {
        Self { out, copy: Vec::new() }
    }
}

impl<W: Write> Write for Snapshots<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        /// A copy of this size is still in the cache when it is read.
        const PART: usize = 256 << 10;

        bytes[..bytes.len().min(PART)].clone_into(&mut self.copy);
        self.out.write_all(&self.copy).map(|()| self.copy.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// A pickle whose large buffers have not been copied into it.
pub(crate) struct Pieces {
    pub pickle: Vec<u8>,
    /// In order, each run of bytes that was left out, with the offset at which it belongs.
    pub inserts: Vec<(usize, Buffer)>,
}

impl Pieces {
    pub(crate) fn new(value: &Value, protocol: u8, env: &Env) -> Result<Self> {
        let (pickle, holes) =
            Encoder::new().protocol(protocol).to_pieces(value, None, &env.limits)?;
        let inserts = holes.into_iter().filter_map(|(at, hole)| match hole {
            Hole::Bytes(bytes) => Some((at, bytes)),
            Hole::AfterStandIn(_) => None,
        });
        Ok(Self { pickle, inserts: inserts.collect() })
    }

    /// A finished pickle, with its out-of-band `buffers` put into it as `bytearray`s.
    pub(crate) fn in_band(pickle: &[u8], buffers: &[Buffer]) -> Result<Self> {
        let (pickle, holes) = with_buffers_in_band(pickle, buffers.iter().map(|it| it.len()))?;
        Ok(Self { pickle, inserts: holes.into_iter().zip(buffers.iter().cloned()).collect() })
    }

    pub(crate) fn len(&self) -> usize {
        self.pickle.len() + self.inserts.iter().map(|(_, bytes)| bytes.len()).sum::<usize>()
    }

    pub(crate) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut done = 0;
        for (at, bytes) in &self.inserts {
            out.write_all(&self.pickle[done..*at])?;
            out.write_all(bytes)?;
            done = *at;
        }
        out.write_all(&self.pickle[done..])
    }

    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        self.write(&mut bytes).expect("a vector takes any write");
        bytes
    }
}
