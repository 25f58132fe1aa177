//! Reading one pickle from the middle of a file, with a pause after each `BUILD`.
//!
//! Nothing is read past the pause or the end, so the caller can read what lies there itself: torch
//! follows pickles with raw data, and joblib splices it in between their opcodes.

use std::io::{self, BufRead, Read};

use super::opcode::{self, APPEND, Argument, BININT, BUILD, FRAME, STOP};
use super::opcode::{BINPERSID, GLOBAL, INST, PERSID, STACK_GLOBAL};
use super::read::tape::{Data, Id};
use super::read::{self, Progress, Source, Tape};
use super::scope::{self, Reading};
use super::{Decoder, Error, Value, value};
use crate::sys::private::NoMemory;

#[derive(Default)]
pub(crate) struct Piecewise {
    pickle: Vec<u8>,
    tape: Tape,
    progress: Progress,
    /// Whether it names a class or a persistent id.
    has_names: bool,
    /// How much of the limit on expansion the states at its pauses have used.
    spent: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pause {
    Built,
    /// At `STOP`, or wherever it stops making sense; decoding then says why.
    Ended,
}

impl Piecewise {
    /// The next pickle of `reader`.
    pub(crate) fn read(reader: &mut impl BufRead) -> Result<Value, Error> {
        let mut pickle = Self::default();
        while pickle.gather(reader)? == Pause::Built {}
        pickle.finish()
    }

    /// Whether a whole pickle names no class or function.
    pub(crate) fn is_plain(mut pickle: &[u8]) -> bool {
        let mut all = Self::default();
        all.gather(&mut pickle).is_ok() && !all.has_names
    }

    pub(crate) fn gather(&mut self, reader: &mut impl BufRead) -> Result<Pause, Error> {
        // Where the next opcode starts, which may be past what has been taken.
        let (start, mut next) = (self.pickle.len(), self.pickle.len());
        loop {
            let (taken, buffer) = (self.pickle.len(), reader.fill_buf()?);
            if buffer.is_empty() {
                return Ok(Pause::Ended);
            }
            // A pause may be near, so little is taken at first.
            let wanted = buffer.len().min(256.max(taken - start));
            self.pickle.extend_from_slice(&buffer[..wanted]);
            let pause = self.scan(&mut next);
            if pause.is_some() {
                self.pickle.truncate(next);
            }
            reader.consume(self.pickle.len() - taken);
            if let Some(pause) = pause {
                return Ok(pause);
            }
            if self.pickle.get(next).is_some_and(|&code| is_line(code)) {
                reader.read_until(b'\n', &mut self.pickle)?;
            } else if let Some(missing) = next.checked_sub(self.pickle.len()) {
                // Memory grows with the bytes that really come, not with the length that was claimed.
                match reader.take(missing as u64).read_to_end(&mut self.pickle) {
                    Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                        return Err(io::Error::from(NoMemory(next as u64)).into());
                    }
                    read => read?,
                };
            }
        }
    }

    /// Moves `next` over the opcodes whose length can be told.
    fn scan(&mut self, next: &mut usize) -> Option<Pause> {
        while let Some((&mut code, rest)) = self.pickle.get_mut(*next..)?.split_first_mut() {
            let len = match opcode::argument(code) {
                Some(Argument::Fixed(0)) | None => 0,
                Some(Argument::Fixed(8)) if code == FRAME => {
                    // A frame's length would count what has not been gathered yet.
                    rest.get_mut(..8)?.fill(0);
                    8
                }
                Some(Argument::Fixed(size)) => size.into(),
                Some(Argument::Counted(1)) => 1 + usize::from(*rest.first()?),
                Some(Argument::Counted(size)) => {
                    let digits = rest.get(..size.into())?.iter().rev();
                    digits
                        .fold(0, |len, &digit| len << 8 | usize::from(digit))
                        .saturating_add(size.into())
                }
                Some(Argument::Lines(lines)) => {
                    let mut ends = rest.iter().enumerate().filter(|&(_, &byte)| byte == b'\n');
                    ends.nth(usize::from(lines) - 1)?.0 + 1
                }
            };
            *next = next.saturating_add(1).saturating_add(len);
            match code {
                BUILD => return Some(Pause::Built),
                GLOBAL | STACK_GLOBAL | INST | PERSID | BINPERSID => self.has_names = true,
                _ if code == STOP || opcode::argument(code).is_none() => return Some(Pause::Ended),
                _ => {}
            }
        }
        None
    }

    /// The state of the object that was just built, if `is_wanted` holds for its class's module and name.
    pub(crate) fn built(
        &mut self,
        is_wanted: impl Fn(&str, &str) -> bool,
    ) -> Result<Option<Value>, Error> {
        read::resume(&mut self.tape, &self.pickle, &mut self.progress)?;
        let Some(Data::Object(index)) = self.tape.top().map(|top| self.tape.data(top)) else {
            return Ok(None);
        };
        let object = self.tape.objects[index as usize];
        let is_wanted =
            self.tape.global(&self.pickle, object.class).is_some_and(|(m, n)| is_wanted(m, n));
        object.state.filter(|_| is_wanted).map(|state| self.value(state)).transpose()
    }

    /// Appends `number` to the object that was just built, by which it can be told later.
    pub(crate) fn mark(&mut self, number: u32) {
        self.pickle.push(BININT);
        self.pickle.extend(number.to_le_bytes().into_iter().chain([APPEND]));
    }

    /// The whole pickle, if it is nothing but built-in data.
    pub(crate) fn plain(&self) -> Option<&[u8]> {
        (!self.has_names).then_some(&self.pickle)
    }

    pub(crate) fn finish(mut self) -> Result<Value, Error> {
        let root = read::resume(&mut self.tape, &self.pickle, &mut self.progress)?;
        let cut_short = || Error::truncated("the input ends too soon").at(self.pickle.len());
        let root = root.ok_or_else(cut_short)?;
        self.value(root)
    }

    fn value(&mut self, id: Id) -> Result<Value, Error> {
        let allowance = Decoder::new().allowance(&self.pickle).saturating_sub(self.spent);
        let _reading = Reading { stable: [(0, 0); 2], allowance }.begin();
        let value =
            value::read(&Source { tape: &self.tape, input: &self.pickle, buffers: &[] }, id, 0);
        self.spent += allowance - scope::allowance_left();
        value
    }
}

fn is_line(code: u8) -> bool {
    matches!(opcode::argument(code), Some(Argument::Lines(_)))
}
