//! Reading one pickle from the middle of a file, with a pause after each `BUILD`.
//!
//! Nothing is read past the pause or the end, so the caller can read what lies there itself.

use std::io::BufRead;

use super::opcode::{APPEND, BININT, BINPERSID, BUILD, FRAME, GLOBAL, INST, PERSID, STACK_GLOBAL};
use super::read::tape::{Data, Id};
use super::read::{self, Progress, Source, Tape};
use super::scan::{self, End};
use super::scope::{self, Reading};
use super::{Decoder, Error, Value, value};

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

    /// Reads on to the next pause.
    pub(crate) fn gather(&mut self, reader: &mut impl BufRead) -> Result<Pause, Error> {
        let end = scan::copy_opcodes(reader, &mut self.pickle, |code, argument| {
            match code {
                // A frame's length would count what has not been gathered yet.
                FRAME => argument.fill(0),
                GLOBAL | STACK_GLOBAL | INST | PERSID | BINPERSID => self.has_names = true,
                _ => {}
            }
            code == BUILD
        })?;
        Ok(if end == End::Paused { Pause::Built } else { Pause::Ended })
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
    pub(crate) fn append_to_built(&mut self, number: u32) {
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
