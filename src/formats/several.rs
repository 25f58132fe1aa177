//! Reading a file that may hold several pickles in a row, one at a time.

use std::fs::File;
use std::path::Path;

use super::compress::Compression;
use super::env::Env;
use super::error::{Error, Result};
use super::format::{Format, HEAD};
use super::input::{Input, Whole};
use super::joblib::Spliced;
use super::load::{Contents, Loader, default_budget};
use super::{safetensors, torch};
use crate::pickle::{Buffer, Value};

/// One of a file's values.
pub(crate) enum Part {
    /// A pickle that the decoder reads as it is, and its out-of-band buffers.
    Pickle(Vec<u8>, Vec<Buffer>),
    Value(Value),
}

/// The values of a file of any format. There are none after an error.
pub(crate) struct Several {
    /// Nothing at the end.
    source: Option<Source>,
}

enum Source {
    Pickles(Input<'static>, u64),
    Other(Value),
}

impl Several {
    pub(crate) fn open(file: File, path: &Path) -> Result<Self> {
        let about = file.metadata().map_err(Error::of_stream)?;
        let again = file.try_clone().map_err(Error::of_stream)?;
        // Only each pickle is in memory, so only each has a limit.
        let env = &Env::default();
        let mut input = Input::capped(again, &env.budget, env.watch());
        let mut head = input.peek(HEAD)?;
        let compression = Compression::of_content(&head);
        if compression != Compression::None && !safetensors::is_safetensors(&head) {
            input = Input::capped(compression.reader(input)?, &env.budget, env.watch());
            head = input.peek(HEAD)?;
        }
        let named = Format::of_name(path).0;
        let source = if named == Some(Format::Categories) || Format::of_content(&head)?.is_some() {
            let read = |whole: Whole<'_>| {
                Loader::new().read_whole(whole, named, env, Contents::into_value)
            };
            Source::Other(match about.is_file() {
                true => read(Whole::file(&file, about.len(), env))?,
                false => read(Whole::bytes(&input.rest()?, env))?,
            })
        } else {
            Source::Pickles(input, about.len())
        };
        Ok(Self { source: Some(source) })
    }

    fn read_next(&mut self) -> Result<Option<Part>> {
        let (mut input, len) = match self.source.take() {
            None => return Ok(None),
            Some(Source::Other(value)) => return Ok(Some(Part::Value(value))),
            Some(Source::Pickles(input, len)) => (input, len),
        };
        if !input.skip_blanks()? {
            return Ok(None);
        }
        let env = &Env::default().limited(default_budget(len), None, u64::MAX);
        input.limit_to(&env.budget);
        let next = Spliced::read(&mut input, env)?;
        let is_legacy = next.pickle.plain().is_some_and(torch::legacy::is_magic);
        let part = if is_legacy && input.skip_blanks()? {
            Part::Value(torch::read_legacy(&mut input, env)?)
        } else if next.needs_normalising() || !next.pickle.is_whole() {
            Part::Value(next.finish(env)?)
        } else {
            let (pickle, buffers) = next.pickle.into_parts();
            Part::Pickle(pickle, buffers)
        };
        self.source = Some(Source::Pickles(input, len));
        Ok(Some(part))
    }
}

impl Iterator for Several {
    type Item = Result<Part>;

    fn next(&mut self) -> Option<Result<Part>> {
        self.read_next().transpose()
    }
}
