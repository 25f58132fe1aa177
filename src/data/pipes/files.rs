//! Files and their paths.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::data::Result;

/// Every file below `folder`, in the order of their names' bytes, on any machine.
///
/// It follows links. It leaves out what is hidden, such as `.DS_Store`, and the `__MACOSX` folders
/// that unzipping leaves. What cannot be read is an error that names it, and the list goes on.
pub fn list_files<P: AsRef<Path>>(folder: P) -> impl Iterator<Item = Result<PathBuf>> + use<P> {
    let is_wanted = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(entry.path());
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    entries.filter_entry(is_wanted).filter_map(|entry| match entry {
        Ok(entry) => entry.file_type().is_file().then(|| Ok(entry.into_path())),
        // A hidden link that leads nowhere, such as an editor's lock, never reaches the filter.
        Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => None,
        Err(error) => Some(Err(error.into())),
    })
}

fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX")
}

pub(super) fn open(path: PathBuf) -> Result<(PathBuf, File)> {
    match File::open(&path) {
        Ok(file) => Ok((path, file)),
        Err(error) => Err(format!("cannot open {}: {error}", path.display()).into()),
    }
}

/// A part of a path such as `train/cat/001.jpg`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathPart {
    /// `001.jpg`
    Name,
    /// `001`
    Stem,
    /// `jpg`
    Extension,
    /// `cat` for 0, `train` for 1, and so on.
    Folder(usize),
}

impl PathPart {
    pub(super) fn of(self, path: &Path) -> Option<&OsStr> {
        match self {
            Self::Name => path.file_name(),
            Self::Stem => path.file_stem(),
            Self::Extension => path.extension(),
            Self::Folder(up) => path.ancestors().skip(1).nth(up)?.file_name(),
        }
    }

    pub(super) fn text_of(self, path: &Path) -> Result<String> {
        let shown = path.display();
        let part = self.of(path).ok_or_else(|| format!("{shown} has no {self:?}"))?;
        Ok(part.to_str().ok_or_else(|| format!("the {self:?} of {shown} is not UTF-8"))?.into())
    }
}

/// An item that is a path, or a pair that starts with one.
pub trait HasPath {
    /// The path.
    fn path(&self) -> &Path;
}

impl HasPath for PathBuf {
    fn path(&self) -> &Path {
        self
    }
}

impl<T> HasPath for (PathBuf, T) {
    fn path(&self) -> &Path {
        &self.0
    }
}
