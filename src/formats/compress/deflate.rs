//! zlib and gzip, on all cores.
//!
//! The input is cut into blocks, and each is deflated alone and ended on a byte. Laid end to end
//! they are one ordinary stream. The output does not depend on the number of cores.

use std::io::{self, Write};

use flate2::{Compress, Compression, FlushCompress};

use crate::formats::parallel::in_parallel;
use crate::sys::watch::Watch;

const BLOCK: usize = 1 << 20;
const BLOCKS_AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Wrapper {
    Zlib,
    Gzip,
}

pub(super) struct Deflater<'a> {
    out: &'a mut dyn Write,
    wrapper: Wrapper,
    level: Compression,
    watch: &'a Watch,
    /// The blocks that are gathered, to be deflated side by side.
    pending: Vec<u8>,
    adler: simd_adler32::Adler32,
    crc: flate2::Crc,
}

impl<'a> Deflater<'a> {
    pub(super) fn new(
        out: &'a mut dyn Write,
        wrapper: Wrapper,
        level: u32,
        watch: &'a Watch,
    ) -> io::Result<Self> {
        out.write_all(match wrapper {
            Wrapper::Zlib => &[0x78, 0x5e],
            // Deflate, with no name, no time and no known system.
            Wrapper::Gzip => &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff],
        })?;
        let (pending, adler, crc) = Default::default();
        Ok(Self { out, wrapper, level: Compression::new(level), watch, pending, adler, crc })
    }

    fn emit(&mut self) -> io::Result<()> {
        let bytes = &self.pending;
        match self.wrapper {
            Wrapper::Zlib => self.adler.write(bytes),
            Wrapper::Gzip => self.crc.update(bytes),
        }
        let (blocks, level, watch) = (Vec::from_iter(bytes.chunks(BLOCK)), self.level, self.watch);
        let packed = in_parallel(&blocks, watch, |block| {
            watch.advance(0)?;
            deflate(block, level)
        });
        self.pending.clear();
        packed.into_iter().try_for_each(|block| self.out.write_all(&block?))
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.emit()?;
        // An empty block that is marked as the last.
        self.out.write_all(&[3, 0])?;
        match self.wrapper {
            Wrapper::Zlib => self.out.write_all(&self.adler.finish().to_be_bytes()),
            Wrapper::Gzip => {
                self.out.write_all(bytemuck::bytes_of(&[self.crc.sum(), self.crc.amount()]))
            }
        }
    }
}

impl Write for Deflater<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const FULL: usize = BLOCK * BLOCKS_AT_ONCE;
        if self.pending.len() == FULL {
            self.emit()?;
        }
        let bytes = &bytes[..bytes.len().min(FULL - self.pending.len())];
        self.pending.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn deflate(block: &[u8], level: Compression) -> io::Result<Vec<u8>> {
    // More than the worst case, so that one call does it all.
    let mut packed = Vec::with_capacity(block.len() + block.len() / 4 + 64);
    Compress::new(level, false).compress_vec(block, &mut packed, FlushCompress::Sync)?;
    Ok(packed)
}
