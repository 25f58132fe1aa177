//! Reading pickles from a reader, without reading past their ends.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use super::scan::{self, End};
use super::{Decoder, Error};

/// The pickles in a reader, one after another. [`Decoder::stream`] makes one.
///
/// A pickle that does not fit `T` is an error, and the stream goes on. It ends after one whose end
/// cannot be found. Offsets in errors count from the start of the stream.
#[derive(Debug)]
pub struct Stream<'b, R, T> {
    decoder: Decoder<'b>,
    reader: BufReader<R>,
    pickle: Vec<u8>,
    offset: usize,
    lost: bool,
    item: PhantomData<fn() -> T>,
}

impl<'b, R: Read, T: DeserializeOwned> Stream<'b, R, T> {
    pub(super) fn new(decoder: Decoder<'b>, reader: R) -> Self {
        let reader = BufReader::with_capacity(64 << 10, reader);
        Self { decoder, reader, pickle: Vec::new(), offset: 0, lost: false, item: PhantomData }
    }

    /// The one pickle that the reader must hold.
    pub(super) fn only(mut self) -> Result<T, Error> {
        let whole = self.gather()?;
        let value = self.decoder.from_slice(&self.pickle)?;
        self.offset = self.pickle.len();
        if whole && self.has_more()? {
            return Err(Error::trailing_bytes().at(self.offset));
        }
        Ok(value)
    }

    /// The pickle that was read last.
    #[cfg(not(feature = "files"))]
    pub(crate) fn take_last(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.pickle)
    }

    fn peek(&mut self) -> Result<Option<u8>, Error> {
        loop {
            match self.reader.fill_buf() {
                Ok(bytes) => return Ok(bytes.first().copied()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Skips the line ends that an editor or `print` leaves after a pickle.
    fn has_more(&mut self) -> Result<bool, Error> {
        while self.peek()?.is_some_and(|byte| byte.is_ascii_whitespace()) {
            self.reader.consume(1);
            self.offset += 1;
        }
        Ok(self.peek()?.is_some())
    }

    /// Copies opcodes up to `STOP`. Returns false if it stops short; decoding then says why.
    fn gather(&mut self) -> Result<bool, Error> {
        self.pickle.clear();
        Ok(scan::copy_opcodes(&mut self.reader, &mut self.pickle, None, |_| false)? == End::Stop)
    }

    fn read_next(&mut self) -> Result<Option<T>, Error> {
        if std::mem::replace(&mut self.lost, true) || !self.has_more()? {
            return Ok(None);
        }
        self.lost = !self.gather()?;
        let start = self.offset;
        self.offset += self.pickle.len();
        let value = self.decoder.from_slice(&self.pickle);
        value.map(Some).map_err(|error| error.map_offset(|offset| Some(start + offset)))
    }
}

impl<R: Read, T: DeserializeOwned> Iterator for Stream<'_, R, T> {
    type Item = Result<T, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_next().transpose()
    }
}
