//! Zip archives, which torch's files and `.npz` files are.

use std::io::{self, BufReader, Read, Write};

use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::env::Budget;
use super::error::{Error, Result, error};
use super::input::{Input, SeekableReader, Whole};
use super::output::Snapshots;

impl From<ZipError> for Error {
    fn from(cause: ZipError) -> Self {
        match cause {
            ZipError::Io(cause) => cause.into(),
            ZipError::UnsupportedArchive(why) => {
                error!(Unsupported, "its zip cannot be read: {why}")
            }
            _ => error!(Damaged, "its zip is cut short or damaged: {cause}"),
        }
    }
}

pub(super) struct Archive<'a> {
    zip: ZipArchive<BufReader<SeekableReader<'a>>>,
    whole: Whole<'a>,
    checks_sums: bool,
}

impl<'a> Archive<'a> {
    pub(super) fn open(whole: Whole<'a>, checks_sums: bool) -> Result<Self> {
        let mut archive = Self { zip: ZipArchive::new(whole.cursor(0))?, whole, checks_sums };
        archive.check_directory()?;
        Ok(archive)
    }

    /// The directory has no checksum, so one flipped bit could drop or rename an entry. But each
    /// entry also has its name in front of it.
    fn check_directory(&mut self) -> Result<()> {
        let (whole, count) = (self.whole, self.zip.len());
        let damaged = |problem: &str| Err(error!(Damaged, "its zip's directory {problem}"));
        let (mut first, mut end) = (u64::MAX, self.zip.central_directory_start());
        for index in 0..count {
            let entry = self.zip.by_index_raw(index)?;
            let (local, listed) = (entry.header_start(), entry.central_header_start());
            let ([len, extra, comment], name) = header_at::<3>(whole, listed + 28, 12)?;
            if header_at::<1>(whole, local + 26, 2)?.1 != name {
                return damaged(&format!("has {} under another name", name.escape_ascii()));
            }
            (first, end) = (first.min(local), end + 46 + len + extra + comment);
        }
        let mark_at = |place| whole.part(place, 4).array::<4>();
        if mark_at(end)?[2] < 5 || (first != 0 && mark_at(0)? == *b"PK\x03\x04") {
            return damaged("lacks an entry, or has one name twice");
        }
        Ok(())
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.zip.file_names().filter_map(|name| Some(name.ok()?.into())).collect()
    }

    /// The entry of this name, whose size is spent from `budget`.
    pub(super) fn find(&mut self, name: String, budget: &Budget) -> Result<Option<Entry<'a>>> {
        let Some(index) = self.zip.index_for_name(&name) else { return Ok(None) };
        let file = self.zip.by_index_raw(index)?;
        let is_deflated = file.compression() == CompressionMethod::Deflated;
        if file.encrypted() || !(is_deflated || file.compression() == CompressionMethod::Stored) {
            return Err(error!(
                Unsupported,
                "{name} is encrypted, or compressed with other than deflate"
            ));
        }
        budget.spend(file.size())?;
        let (start, stored) = (file.data_start().unwrap_or(u64::MAX), file.compressed_size());
        let (whole, len, crc) =
            (self.whole, file.size(), if self.checks_sums { file.crc32() } else { 0 });
        Ok(Some(Entry { name, len, whole, start, stored, is_deflated, crc }))
    }
}

/// The `N` lengths at `place`, and the name that follows them after a `gap`. The first is its own.
fn header_at<const N: usize>(
    whole: Whole<'_>,
    place: u64,
    gap: u64,
) -> Result<([u64; N], Vec<u8>)> {
    let (mut lengths, mut fields) = ([0; N], whole.part(place, 2 * N as u64));
    for len in &mut lengths {
        *len = u16::from_le_bytes(fields.array()?).into();
    }
    Ok((lengths, whole.part(place + 2 * N as u64 + gap, lengths[0]).rest()?))
}

/// Where an entry lies, so that any thread can read it.
pub(super) struct Entry<'a> {
    pub name: String,
    pub len: u64,
    whole: Whole<'a>,
    start: u64,
    stored: u64,
    is_deflated: bool,
    /// Zero if torch was told not to work it out, or if it is not to be checked.
    crc: u32,
}

impl Entry<'_> {
    /// What `read` makes of the contents, which it must take to their end.
    pub(super) fn read<T>(&self, read: impl FnOnce(&mut Input<'_>) -> Result<T>) -> Result<T> {
        let stored = self.stored.min(self.whole.len.saturating_sub(self.start));
        let mut input = if self.is_deflated {
            let inflated =
                flate2::bufread::DeflateDecoder::new(self.whole.part(self.start, stored));
            Input::capped(self.checked(inflated), &Budget::new(self.len), self.whole.watch)
        } else {
            Input::exactly(
                self.checked(self.whole.reader(self.start, stored)),
                stored.min(self.len),
            )
        };
        read(&mut input)
            .and_then(|value| input.end().map(|()| value))
            .map_err(|error| error.within(&self.name))
    }

    fn checked<R: Read>(&self, reader: R) -> Checked<R> {
        Checked { reader: reader.take(self.len), sum: Default::default(), expected: self.crc }
    }
}

/// Fails with its last bytes if their checksum is wrong.
struct Checked<R> {
    reader: io::Take<R>,
    sum: crc32fast::Hasher,
    expected: u32,
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(out)?;
        self.sum.update(&out[..len]);
        match self.reader.limit() {
            0 if ![0, self.sum.clone().finalize()].contains(&self.expected) => Err(
                io::Error::other("the checksum is wrong; to load it anyway, turn checksums off"),
            ),
            1.. if len == 0 && !out.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(len),
        }
    }
}

/// Writes each name with its contents, which come in parts. They are stored and aligned, so that a
/// reader can map them.
pub(super) fn write<'a, const PARTS: usize>(
    out: &mut dyn Write,
    entries: impl Iterator<Item = (String, [&'a [u8]; PARTS])>,
) -> io::Result<()> {
    let mut archive = Snapshots::new(ZipWriter::new_stream(FailsOnce(Some(out))));
    for (name, parts) in entries {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        let options = options.with_alignment(64).large_file(len >= u32::MAX as usize);
        archive.out.start_file(name, options)?;
        parts.iter().try_for_each(|part| archive.write_all(part))?;
    }
    Ok(archive.out.finish().map(drop)?)
}

/// Drops all that follows its first error. A zip's writer tries to finish when it is dropped, and
/// prints any error that this meets.
struct FailsOnce<'a>(Option<&'a mut dyn Write>);

impl Write for FailsOnce<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(out) = self.0.take() {
            out.write_all(bytes)?;
            self.0 = Some(out);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), Write::flush)
    }
}
