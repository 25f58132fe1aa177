//! A file's contents, read at any place or in order.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use super::env::{Budget, Env, too_large};
use super::error::{Result, error};
use super::parallel::in_parallel;
use crate::pickle::Buffer;
use crate::sys::private::vec_with_room;
use crate::sys::watch::Watch;
use crate::tensor::{ElementType, Placement, Storage};

pub(super) const BUFFER: usize = 64 << 10;
/// How much of a large array each thread reads at a time.
const PARALLEL_PART: usize = 16 << 20;

/// The elements that some bytes hold, if they are big-endian.
pub(super) type Swapped = Option<&'static ElementType>;

/// Bytes that can be read at any place, by any thread.
#[derive(Clone, Copy)]
pub(super) struct Whole<'a> {
    medium: Medium<'a>,
    pub len: u64,
    pub watch: &'a Watch,
}

#[derive(Clone, Copy)]
enum Medium<'a> {
    File(&'a File),
    Bytes(&'a [u8]),
}

impl<'a> Whole<'a> {
    pub(super) fn file(file: &'a File, len: u64, env: &'a Env) -> Self {
        Self { medium: Medium::File(file), len, watch: env.watch() }
    }

    pub(super) fn bytes(bytes: &'a [u8], env: &'a Env) -> Self {
        Self { medium: Medium::Bytes(bytes), len: bytes.len() as u64, watch: env.watch() }
    }

    pub(super) fn cursor(self, position: u64) -> BufReader<SeekableReader<'a>> {
        BufReader::with_capacity(
            BUFFER.min(self.len as usize + 1),
            SeekableReader { whole: self, position },
        )
    }

    /// The `len` bytes from `start`, or as many as there are.
    pub(super) fn part(self, start: u64, len: u64) -> Input<'a> {
        let left = len.min(self.len.saturating_sub(start));
        Input {
            origin: Some((self, start + left)),
            ..Input::exactly(self.reader(start, left), left)
        }
    }

    /// The same, unbuffered.
    pub(super) fn reader(self, start: u64, len: u64) -> impl Read + 'a {
        self.watch.counted(SeekableReader { whole: self, position: start }).take(len)
    }

    /// Reads into `out` on all cores, which share the cost of its page faults.
    fn read_in_parallel(self, start: u64, out: &mut [u8], swapped: Swapped) -> Result<()> {
        let starts = (start..).step_by(PARALLEL_PART);
        let parts = Vec::from_iter(starts.zip(out.chunks_mut(PARALLEL_PART).map(Mutex::new)));
        let outcomes = in_parallel(&parts, self.watch, |(start, part)| {
            let part = &mut **part.lock().expect("one thread takes each part");
            fill(&mut self.reader(*start, u64::MAX), part, swapped)
        });
        outcomes.into_iter().collect()
    }
}

fn fill(reader: &mut impl Read, out: &mut [u8], swapped: Swapped) -> Result<()> {
    reader.read_exact(out)?;
    swapped.into_iter().for_each(|element| element.swap(out));
    Ok(())
}

pub(super) struct SeekableReader<'a> {
    whole: Whole<'a>,
    position: u64,
}

impl Read for SeekableReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let read = match self.whole.medium {
            Medium::File(file) => loop {
                match file.read_at(out, self.position.min(i64::MAX as u64 / 2)) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    read => break read?,
                }
            },
            Medium::Bytes(bytes) => {
                bytes.get(self.position as usize..).unwrap_or_default().read(out)?
            }
        };
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for SeekableReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.whole.len.checked_add_signed(by),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(self.position)
    }
}

/// Contents that are read in order.
pub(super) struct Input<'a> {
    reader: Box<dyn BufRead + 'a>,
    /// The most that can still come.
    left: u64,
    /// Nothing if `left` is simply what there is.
    limit: Option<u64>,
    /// What the input is a part of and where it ends there, if it comes straight from that.
    origin: Option<(Whole<'a>, u64)>,
}

impl<'a> Input<'a> {
    /// What `reader` gives, which is known to be no more than `len` bytes.
    pub(super) fn exactly(reader: impl Read + 'a, len: u64) -> Self {
        let reader = Box::new(BufReader::with_capacity(len.min(BUFFER as u64) as usize, reader));
        Self { reader, left: len, limit: None, origin: None }
    }

    /// What `reader` gives, up to what is left of `budget`.
    pub(super) fn capped(reader: impl Read + 'a, budget: &Budget, watch: &Watch) -> Self {
        let reader = Box::new(BufReader::with_capacity(BUFFER, watch.uncounted(reader)));
        Self { reader, left: budget.left(), limit: Some(budget.limit), origin: None }
    }

    /// What `reader` gives, with no reading ahead. It has `len` bytes, and may give `limit`.
    pub(super) fn stream(
        reader: impl BufRead + 'a,
        len: Option<u64>,
        limit: Option<u64>,
        watch: &Watch,
    ) -> Self {
        let limit = limit.filter(|&limit| len.is_none_or(|len| limit < len));
        let left = limit.or(len).unwrap_or(u64::MAX);
        Self { reader: Box::new(watch.counted(reader)), left, limit, origin: None }
    }

    /// The most that can still come.
    pub(super) fn left(&self) -> u64 {
        self.left
    }

    /// The first bytes, without taking them.
    pub(super) fn peek(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        (&mut self.reader).take(len).read_to_end(&mut head)?;
        let rest = std::mem::replace(&mut self.reader, Box::new(io::empty()));
        self.reader = Box::new(io::Cursor::new(head.clone()).chain(rest));
        Ok(head)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// A little-endian `i64` that counts something.
    pub(super) fn count(&mut self) -> Result<usize> {
        let count = i64::from_le_bytes(self.array()?);
        count.try_into().map_err(|_| error!(Damaged, "it has a count of {count}"))
    }

    /// Reads `count` elements of `size` bytes into a storage.
    pub(super) fn storage(
        &mut self,
        (count, size): (usize, usize),
        swapped: Swapped,
        env: &Env,
    ) -> Result<Buffer> {
        let (len, left) = (count as u128 * size as u128, self.left);
        match self.limit {
            _ if len <= left.into() => {}
            Some(limit) => return Err(too_large(limit).into()),
            None => {
                return Err(error!(
                    Damaged,
                    "it is cut short: {len} bytes are due, and {left} are left"
                ));
            }
        }
        let is_parallel = env.placement == Placement::Private && len >= 2 * PARALLEL_PART as u128;
        match self.origin.filter(|_| is_parallel) {
            Some((whole, end)) => {
                let (start, len) = (end - left, len as u64);
                *self = whole.part(start + len, left - len);
                Storage::filled(len as usize, env.placement, |out| {
                    whole.read_in_parallel(start, out, swapped)
                })
            }
            None => {
                Storage::streamed(len as usize, env.placement, |part| fill(self, part, swapped))
            }
        }
    }

    pub(super) fn rest(&mut self) -> Result<Vec<u8>> {
        let mut bytes = vec_with_room(if self.limit.is_none() { self.left as usize } else { 0 })?;
        self.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Skips whitespace, and says whether anything follows. A decompressor checks its sum as it
    /// reaches the end.
    pub(super) fn skip_blanks(&mut self) -> Result<bool> {
        loop {
            let bytes = self.fill_buf()?;
            let (blanks, is_end) = (bytes.len() - bytes.trim_ascii_start().len(), bytes.is_empty());
            if blanks == 0 {
                return Ok(!is_end);
            }
            self.consume(blanks);
        }
    }

    /// Fails unless only whitespace is left.
    pub(super) fn end(&mut self) -> Result<()> {
        let advice = "if it holds several values, open it, and load each in turn from that stream";
        if self.skip_blanks()? {
            Err(error!(Damaged, "more bytes follow its end; {advice}"))
        } else {
            Ok(())
        }
    }

    /// Starts the limit afresh. The input must have one.
    pub(super) fn limit_to(&mut self, budget: &Budget) {
        (self.left, self.limit) = (budget.left(), Some(budget.limit));
    }
}

impl Read for Input<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let read = self.reader.read(out)?;
        self.left =
            self.left.checked_sub(read as u64).ok_or_else(|| too_large(self.limit.unwrap_or(0)))?;
        Ok(read)
    }
}

impl BufRead for Input<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let bytes = self.reader.fill_buf()?;
        match bytes.len().min(self.left.try_into().unwrap_or(usize::MAX)) {
            0 if !bytes.is_empty() => Err(too_large(self.limit.unwrap_or(0))),
            len => Ok(&bytes[..len]),
        }
    }

    fn consume(&mut self, len: usize) {
        self.reader.consume(len);
        self.left = self.left.saturating_sub(len as u64);
    }
}
