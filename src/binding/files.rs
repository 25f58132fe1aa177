//! Saving and fingerprinting what Python has pickled.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::Path;

#[cfg(feature = "fingerprint")]
use crate::fingerprint::{Canonical, Fingerprint};
use crate::formats::arrays::identity;
use crate::formats::load::FileSource;
use crate::formats::output::{Pieces, WriteJob};
use crate::formats::safetensors::Metadata;
use crate::formats::{Env, Error, Loader, Result, Saver};
use crate::pickle::{Buffer, Decoder, Value};
use crate::sys::watch::Watch;
use crate::tensor::Placement;

/// Bytes that Python owns. They must stay as they are while they are held.
pub type PythonBytes = Box<dyn AsRef<[u8]> + Send + Sync>;

/// What a pickle has of NumPy's and torch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    /// Nothing.
    NoArrays,
    /// Only arrays of numbers, in the form that a plain pickle is to have them in.
    PlainArrays,
    /// Anything.
    Anything,
}

/// A pickle that Python made, with its out-of-band buffers. Nothing done with it needs the arena.
#[derive(Debug)]
pub struct Pickled {
    pickle: Buffer,
    buffers: Vec<Buffer>,
    holding: Holding,
    /// For a global's `module.name`, the module and the name that it has in a canonical form.
    pub renames: HashMap<String, (String, String)>,
}

fn private(watch: Watch) -> Env {
    Env::new(Placement::Private, watch)
}

/// The metadata of a safetensors file.
pub fn metadata_in(source: FileSource<'_>, watch: Watch) -> Result<Metadata, Error> {
    Loader::new().metadata(source, &private(watch))
}

impl Pickled {
    /// The pickle is of protocol 5.
    pub fn new(pickle: PythonBytes, buffers: Vec<PythonBytes>, holding: Holding) -> Self {
        let buffers = buffers.into_iter().map(Buffer::foreign).collect();
        Self { pickle: Buffer::foreign(pickle), buffers, holding, renames: HashMap::new() }
    }

    /// About how many bytes a file of the object has, before it is compressed.
    pub fn size(&self) -> usize {
        let distinct = HashSet::<_>::from_iter(self.buffers.iter().map(identity));
        self.pickle.len() + distinct.into_iter().map(|(_, len)| len).sum::<usize>()
    }

    /// Saves the object, with NumPy's arrays kept apart from torch's tensors.
    pub fn save(
        &self,
        mut saver: Saver,
        path: &Path,
        metadata: &Metadata,
        watch: Watch,
    ) -> Result<(), Error> {
        saver.keeps_arrays = true;
        saver.save_with(path, &private(watch), |saver, env| self.prepare(saver, metadata, env))
    }

    /// Like [`save`](Self::save), to a stream.
    pub fn save_to(
        &self,
        mut saver: Saver,
        out: &mut dyn Write,
        metadata: &Metadata,
        watch: Watch,
    ) -> Result<(), Error> {
        saver.keeps_arrays = true;
        saver.save_to_with(out, &private(watch), |saver, env| self.prepare(saver, metadata, env))
    }

    fn prepare(&self, saver: Saver, metadata: &Metadata, env: &Env) -> Result<WriteJob> {
        // Arrays on the same memory are written once, which takes a new pickle.
        let mut seen = HashSet::new();
        let is_final = self.holding != Holding::Anything
            && metadata.is_empty()
            && saver.takes_pickles(self.holding == Holding::PlainArrays)
            && self.buffers.iter().all(|buffer| seen.insert(identity(buffer)));
        if !is_final {
            saver.prepare_value(&self.value(env)?, metadata, env)
        } else if self.buffers.is_empty() {
            let pickle = self.pickle.clone();
            Ok(Box::new(move |out| out.write_all(&pickle)))
        } else {
            let pieces = Pieces::in_band(&self.pickle, &self.buffers)?;
            Ok(Box::new(move |out| pieces.write(out)))
        }
    }

    fn value(&self, env: &Env) -> Result<Value> {
        Ok(Decoder::new().within(&env.limits).buffers(&self.buffers).from_slice(&self.pickle)?)
    }

    #[cfg(feature = "fingerprint")]
    fn renamed_value(&self, env: &Env) -> Result<Value> {
        let value = self.value(env)?;
        Ok(if self.renames.is_empty() { value } else { value.renamed(&self.renames) })
    }

    /// The object's fingerprint.
    #[cfg(feature = "fingerprint")]
    pub fn fingerprint(&self, options: Canonical, watch: Watch) -> Result<Fingerprint, Error> {
        let env = &private(watch);
        options.digest(&self.renamed_value(env)?, env)
    }

    /// The object's canonical pickle.
    #[cfg(feature = "fingerprint")]
    pub fn canonical(&self, options: Canonical, watch: Watch) -> Result<Vec<u8>, Error> {
        let env = &private(watch);
        options.pickle(&self.renamed_value(env)?, env)
    }
}
