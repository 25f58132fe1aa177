//! Files: pickles, torch's, joblib's, NumPy's, safetensors, and a few of datasets. This needs the
//! feature `files`.
//!
//! [`load()`] tells the format from the content, and runs no code. Tensors land in shared memory,
//! ready to send. [`save()`] picks the format by extension, and leaves the old file or the new one
//! whatever happens. `docs/files.md` lists the formats.
//!
//! ```
//! use pickling_queue::{Tensor, load, save};
//! use std::collections::BTreeMap;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.pt");
//! let weights = BTreeMap::from([("bias".to_string(), Tensor::from_slice(&[0.5f32], &[1])?)]);
//! save(&path, &weights)?; // `torch.load` reads this
//! assert_eq!(load::<BTreeMap<String, Tensor>>(&path)?, weights);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each group uses only those above it.
mod error;
mod libraries;
mod parallel;

mod env;

mod input;
pub(crate) mod output;
mod parts;

mod archive;
mod compress;

pub(crate) mod arrays;

mod categories;
mod flo;
mod mat;
mod npy;
pub(crate) mod safetensors;
pub(crate) mod torch;

pub(crate) mod plain;

mod joblib;

mod format;

pub(crate) mod load;
mod save;

pub(crate) mod several;

pub use compress::Compression;
pub(crate) use env::Env;
pub(crate) use error::Result;
pub use error::{Error, ErrorKind};
pub use format::Format;
pub(crate) use load::Contents;
pub use load::{Loader, load, metadata_in};
pub use save::{Saver, save};
