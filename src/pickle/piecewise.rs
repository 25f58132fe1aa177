//! Reading one pickle from the middle of a file, with a pause after each `BUILD` and before each long
//! run of bytes.
//!
//! Nothing is read past the pause or the end, so the caller can read what lies there itself.

use std::io::BufRead;

use super::limits::Limits;
use super::opcode::*;
use super::ops::{OldOp, Op};
use super::read::tape::{Data, Id};
use super::read::{self, Checkpoint, Source, Tape};
use super::scan::{self, End};
use super::scope::{self, Reading};
use super::{Buffer, Decoder, Error, Value, value};

/// A shorter run of bytes stays in the pickle.
const LONG_RUN: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Piecewise {
    pickle: Vec<u8>,
    /// The runs that were [taken out](Self::take_run) of the pickle.
    runs: Vec<Buffer>,
    tape: Tape,
    checkpoint: Checkpoint,
    /// How many opcodes are not on the tape yet.
    unread: usize,
    /// Whether the pickle names a class or a persistent id.
    has_names: bool,
    /// Whether the pickle has a persistent id, or an opcode that CPython no longer writes.
    has_old_opcodes: bool,
    is_whole: bool,
    /// How much of the limit on expansion the states at its pauses have used.
    spent: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pause {
    Built,
    /// The caller must [keep](Piecewise::keep_run) it or [take](Piecewise::take_run) it.
    Before(Run),
    /// At `STOP`, or wherever it stops making sense; decoding then says why.
    Ended,
}

/// A long `bytes` or `bytearray`, which is what the reader has next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Run {
    pub len: usize,
    code: u8,
}

impl Piecewise {
    /// The next pickle of `reader`.
    pub(crate) fn read(reader: &mut impl BufRead, limits: &Limits) -> Result<Value, Error> {
        Self::gathered(reader)?.finish(limits)
    }

    fn gathered(reader: &mut impl BufRead) -> Result<Self, Error> {
        let mut pickle = Self::default();
        loop {
            match pickle.gather(reader, |_| {})? {
                Pause::Built => {}
                Pause::Before(run) => pickle.keep_run(run, reader)?,
                Pause::Ended => return Ok(pickle),
            }
        }
    }

    /// Whether a whole pickle names no class or function.
    pub(crate) fn is_plain(mut pickle: &[u8]) -> bool {
        Self::gathered(&mut pickle).is_ok_and(|all| !all.has_names)
    }

    /// Reads on to the next pause, and shows each operation to `follow`.
    pub(crate) fn gather(
        &mut self,
        reader: &mut impl BufRead,
        mut follow: impl FnMut(Op<'_>),
    ) -> Result<Pause, Error> {
        let end = loop {
            let mut is_frame = false;
            let end = scan::copy_opcodes(
                reader,
                &mut self.pickle,
                Some(LONG_RUN),
                #[cfg_attr(not(debug_assertions), inline(always))]
                |op| {
                    self.unread += 1;
                    follow(op);
                    match op {
                        Op::Frame => is_frame = true,
                        Op::Global => self.has_names = true,
                        Op::Some => self.has_old_opcodes = true,
                        Op::Persistent
                        | Op::Old(OldOp::Global | OldOp::Inst | OldOp::Persistent, _) => {
                            (self.has_names, self.has_old_opcodes) = (true, true);
                        }
                        Op::Old(..) => self.has_old_opcodes = true,
                        _ => {}
                    }
                    matches!(op, Op::Frame | Op::Build)
                },
            )?;
            if !is_frame {
                break end;
            }
            // A frame's length would count what has not been gathered yet.
            self.pickle.iter_mut().rev().take(8).for_each(|digit| *digit = 0);
        };
        self.is_whole = end == End::Stop;
        Ok(match end {
            End::Paused => Pause::Built,
            End::Run { code, len } => Pause::Before(Run { len, code }),
            End::Stop | End::Lost => Pause::Ended,
        })
    }

    /// Reads `run` into the pickle.
    pub(crate) fn keep_run(&mut self, run: Run, reader: &mut impl BufRead) -> Result<(), Error> {
        Ok(scan::copy_bytes(reader, &mut self.pickle, run.len)?)
    }

    /// Makes `run` an out-of-band buffer. The caller has read its `bytes`.
    pub(crate) fn take_run(&mut self, run: Run, bytes: Buffer) {
        self.pickle.truncate(self.pickle.len() - if run.code == BINBYTES { 5 } else { 9 });
        self.pickle.push(NEXT_BUFFER);
        self.pickle.extend((run.code != BYTEARRAY8).then_some(READONLY_BUFFER));
        self.runs.push(bytes);
    }

    /// The state of the object that was just built, if `is_wanted` holds for its class's module and name.
    pub(crate) fn built(
        &mut self,
        is_wanted: impl Fn(&str, &str) -> bool,
        limits: &Limits,
    ) -> Result<Option<Value>, Error> {
        self.resume(limits)?;
        let Some(Data::Object(index)) = self.tape.top().map(|top| self.tape.data(top)) else {
            return Ok(None);
        };
        let object = self.tape.objects[index as usize];
        let is_wanted =
            self.tape.global(&self.pickle, object.class).is_some_and(|(m, n)| is_wanted(m, n));
        object.state.filter(|_| is_wanted).map(|state| self.value(state, limits)).transpose()
    }

    /// Appends `number` to the object that was just built, by which it can be told later.
    pub(crate) fn append_to_built(&mut self, number: u32) {
        self.pickle.push(BININT);
        self.pickle.extend(number.to_le_bytes().into_iter().chain([APPEND]));
    }

    /// Whether the pickle has been gathered up to its `STOP`.
    pub(crate) fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Whether the pickle has only what CPython writes in protocols 4 and 5, and no persistent id.
    pub(crate) fn is_modern(&self) -> bool {
        !self.has_old_opcodes
    }

    /// The pickle, if it is nothing but built-in data and nothing was taken out of it.
    pub(crate) fn plain(&self) -> Option<&[u8]> {
        (!self.has_names && self.runs.is_empty()).then_some(&self.pickle)
    }

    /// Counts the new opcodes against the `limits`. On the tape, each is about two steps' worth.
    pub(crate) fn count_opcodes(&mut self, limits: &Limits) -> Result<(), Error> {
        limits.take_steps(2 * std::mem::take(&mut self.unread))
    }

    /// The pickle and its out-of-band buffers.
    pub(crate) fn into_parts(self) -> (Vec<u8>, Vec<Buffer>) {
        (self.pickle, self.runs)
    }

    pub(crate) fn finish(mut self, limits: &Limits) -> Result<Value, Error> {
        let root = self.resume(limits)?;
        let cut_short = || Error::truncated("the input ends too soon").at(self.pickle.len());
        let root = root.ok_or_else(cut_short)?;
        self.value(root, limits)
    }

    fn resume(&mut self, limits: &Limits) -> Result<Option<Id>, Error> {
        self.count_opcodes(limits)?;
        read::resume(&mut self.tape, &self.pickle, self.runs.len(), &mut self.checkpoint, limits)
    }

    fn value(&mut self, id: Id, limits: &Limits) -> Result<Value, Error> {
        let allowance = Decoder::new().allowance(self.pickle.len()).saturating_sub(self.spent);
        let _reading = Reading { stable: [(0, 0); 2], allowance }.begin();
        let source = Source::new(&self.tape, &self.pickle, &self.runs, limits);
        let value = value::read(&source, id, 0);
        self.spent += allowance - scope::allowance_left();
        value
    }
}
