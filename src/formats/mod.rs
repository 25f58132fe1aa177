//! Files: pickles, torch's and joblib's, and a few of datasets. This needs the feature `files`.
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

mod arrays;
#[doc(hidden)]
pub mod binding;
mod categories;
mod compression;
mod deflate;
mod error;
#[cfg(feature = "fingerprint")]
mod fingerprint;
mod flo;
mod format;
mod input;
mod joblib;
mod load;
mod loaded;
mod mat;
mod normal;
mod parallel;
mod plain;
mod save;
mod torch;
mod view;

pub use compression::Compression;
pub use error::{Error, ErrorKind};
#[cfg(feature = "fingerprint")]
pub use fingerprint::{Canonical, Fingerprint, fingerprint};
pub use format::Format;
pub use load::{Loader, load};
pub use save::{Saver, save};
