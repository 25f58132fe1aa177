//! The compressors that may wrap a whole file.

mod deflate;

use std::io::{self, BufRead, Read, Write};
use std::ops::RangeInclusive;

use liblzma::stream::{LzmaOptions, Stream};
use lz4_flex::frame::FrameDecoder;

use self::deflate::{Deflater, Wrapper};
use super::error::{Error, Result, error};
use super::output::Snapshots;
use crate::sys::watch::Watch;

/// A compressor around a whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// None.
    None,
    /// `.z`
    Zlib,
    /// `.gz`
    Gzip,
    /// `.bz2`
    Bz2,
    /// `.xz`
    Xz,
    /// `.lzma`
    Lzma,
    /// `.lz4`. It has one speed, whatever the level.
    Lz4,
    /// `.zst`. Its levels go from 1 to 22.
    Zstd,
}

/// The most that a file may ask xz or zstd to set aside. Their highest levels ask for 65 and 128 MiB.
const MAX_WINDOW: u64 = 512 << 20;

/// Text may begin with "x^" too. A whole zlib stream, or hundreds of its bytes, is not printable.
fn is_text(head: &[u8]) -> bool {
    let whole_letters = head.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let is_printable = |letter: char| !letter.is_control() || letter.is_whitespace();
    head.len() - whole_letters.len() < 4 && whole_letters.chars().all(is_printable)
}

impl Compression {
    pub(super) fn of_extension(extension: &str) -> Option<Self> {
        Some(match extension {
            "z" | "zlib" => Self::Zlib,
            "gz" | "gzip" => Self::Gzip,
            "bz2" => Self::Bz2,
            "xz" => Self::Xz,
            "lzma" => Self::Lzma,
            "lz4" => Self::Lz4,
            "zst" | "zstd" => Self::Zstd,
            _ => return None,
        })
    }

    pub(super) fn of_content(head: &[u8]) -> Self {
        match *head {
            // The flags of zlib's four levels. Others, as in the text "x ", ask for a dictionary.
            [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] if !is_text(head) => Self::Zlib,
            [0x1f, 0x8b, ..] => Self::Gzip,
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, ..] => Self::Bz2,
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Xz,
            [0x5d, 0, ..] => Self::Lzma,
            [0x04, 0x22, 0x4d, 0x18, ..] => Self::Lz4,
            // pzstd starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::None,
        }
    }

    pub(super) fn reader<'a>(self, inner: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        let lzma = |inner, stream| Box::new(liblzma::bufread::XzDecoder::new_stream(inner, stream));
        Ok(match self {
            Self::None => Box::new(inner),
            Self::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(inner)),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(inner)),
            Self::Bz2 => Box::new(bzip2::bufread::MultiBzDecoder::new(inner)),
            Self::Xz => {
                lzma(inner, Stream::new_stream_decoder(MAX_WINDOW, liblzma::stream::CONCATENATED)?)
            }
            Self::Lzma => lzma(inner, Stream::new_lzma_decoder(MAX_WINDOW)?),
            Self::Lz4 => {
                Box::new(Lz4Frames { decoder: FrameDecoder::new(MoreDue(inner)), is_done: false })
            }
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(inner)?;
                decoder.window_log_max(MAX_WINDOW.ilog2())?;
                Box::new(decoder)
            }
        })
    }

    fn levels(self) -> RangeInclusive<u32> {
        match self {
            Self::Bz2 => 1..=9,
            Self::Lz4 => 0..=16,
            Self::Zstd => 1..=22,
            _ => 0..=9,
        }
    }

    pub(super) fn check(self, level: u32) -> Result<()> {
        let (least, most) = self.levels().into_inner();
        if self == Self::None || self.levels().contains(&level) {
            return Ok(());
        }
        Err(error!(Unsupported, "{self:?} has no level {level}; use {least} to {most}"))
    }

    /// Has `write` write through the compressor, and finishes it.
    pub(super) fn write(
        self,
        level: u32,
        out: &mut dyn Write,
        watch: &Watch,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        macro_rules! through {
            ($encoder:expr) => {{
                let mut encoder = Snapshots::new($encoder);
                write(&mut encoder)?;
                encoder.out.finish()?;
            }};
        }
        let run = || {
            match self {
                Self::None => write(out)?,
                Self::Zlib => through!(Deflater::new(out, Wrapper::Zlib, level, watch)?),
                Self::Gzip => through!(Deflater::new(out, Wrapper::Gzip, level, watch)?),
                Self::Bz2 => {
                    through!(bzip2::write::BzEncoder::new(out, bzip2::Compression::new(level)))
                }
                Self::Xz => through!(liblzma::write::XzEncoder::new(out, level)),
                Self::Lzma => {
                    let stream = Stream::new_lzma_encoder(&LzmaOptions::new_preset(level)?)?;
                    through!(liblzma::write::XzEncoder::new_stream(out, stream));
                }
                Self::Lz4 => {
                    let frame = lz4_flex::frame::FrameInfo::new().content_checksum(true);
                    through!(lz4_flex::frame::FrameEncoder::with_frame_info(frame, out));
                }
                Self::Zstd => {
                    let mut encoder = zstd::Encoder::new(out, level as i32)?;
                    encoder.include_checksum(true)?;
                    through!(encoder);
                }
            }
            Ok(())
        };
        run().map_err(Error::of_stream)
    }
}

/// Every frame, each to its end mark. The decoder alone stops after the first, and takes a cut
/// between two blocks for the end.
struct Lz4Frames<R: BufRead> {
    decoder: FrameDecoder<MoreDue<R>>,
    is_done: bool,
}

impl<R: BufRead> Read for Lz4Frames<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.is_done || out.is_empty() {
                return Ok(0);
            }
            match self.decoder.read(out)? {
                0 => self.is_done = self.decoder.get_mut().0.fill_buf()?.is_empty(),
                read => return Ok(read),
            }
        }
    }
}

/// A reader whose end is an error.
struct MoreDue<R>(R);

impl<R: Read> Read for MoreDue<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match self.0.read(out)? {
            0 if !out.is_empty() => Err(io::Error::other("its lz4 frame is cut short")),
            read => Ok(read),
        }
    }
}
