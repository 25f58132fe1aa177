//! Telling formats apart.

use std::path::Path;

use super::compress::Compression;
use super::error::{Result, error};
use super::{joblib, mat, npy, safetensors};

/// A kind of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// A plain pickle. Reading one also reads joblib's files, and torch's legacy stream.
    Pickle,
    /// joblib's, from 0.10 on.
    Joblib,
    /// torch's zip, its default since 1.6.
    Torch,
    /// torch's tar of 2016, which `torch.load` refuses by default. No extension asks for it.
    TorchTar,
    /// Middlebury optical flow. It is only read.
    Flo,
    /// MATLAB 4 to 7. It is only read.
    Mat,
    /// A CSV of class names. It is only read.
    Categories,
    /// safetensors: a dict of tensors.
    Safetensors,
    /// NumPy's `.npy`: one array.
    Npy,
    /// NumPy's `.npz`: a dict of arrays.
    Npz,
}

/// How many bytes are enough to tell by.
pub(super) const HEAD: u64 = 512;
/// How many are enough for [`Format::with_an_end`].
pub(super) const SHORT_HEAD: u64 = 10;

impl Format {
    /// Nothing if it has no mark of its own, as pickles and text have none.
    pub(super) fn of_content(head: &[u8]) -> Result<Option<Self>> {
        let refuse = |what: &str, advice: &str| Err(error!(Unsupported, "it is {what}; {advice}"));
        Ok(Some(match head {
            _ if safetensors::is_safetensors(head) => Self::Safetensors,
            // Or a `.npz`, which only the names inside tell.
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Torch,
            [b'P', b'I', b'E', b'H', ..] => Self::Flo,
            [b'Z', b'F', b'0', b'x', ..] => return Err(joblib::too_old()),
            _ if head.starts_with(npy::MAGIC) => Self::Npy,
            _ if head.starts_with(b"\x89HDF") => return refuse("an HDF5 file", "use h5py"),
            _ if head.starts_with(b"version https://git-lfs") => {
                return refuse("a Git LFS pointer, and not the file itself", "run `git lfs pull`");
            }
            _ if is_tar(head) => Self::TorchTar,
            _ if mat::is_mat(head) => Self::Mat,
            _ => return Ok(None),
        }))
    }

    /// The format, if it is one whose end can be found by reading on. A pickle's `head` may be cut
    /// short at a full stop.
    pub(super) fn with_an_end(head: &[u8]) -> Option<Self> {
        /// The opcodes with which a pickle of protocol 0 or 1 can begin.
        const FIRST: &[u8] = b"()]}cFGIJKLMNSTUVX";

        let is_pickle = match *head {
            _ if head.starts_with(npy::MAGIC) => return Some(Self::Npy),
            _ if safetensors::is_safetensors(head) || head.starts_with(b"MATLAB") => false,
            [0x80, 2..=5, third, ..] => third != b'.',
            // MATLAB 4's codes for numbers of two bytes.
            [b'(' | b')', 0, ..] => false,
            [first, ..] => FIRST.contains(&first),
            [] => false,
        };
        (is_pickle && Compression::of_content(head) == Compression::None).then_some(Self::Pickle)
    }

    /// What a name such as `model.pt` or `data.pkl.gz` asks for.
    pub(super) fn of_name(path: &Path) -> (Option<Self>, Option<Compression>) {
        let (extensions, compression) = extensions_of(path);
        let format = match extensions.first().map(String::as_str) {
            // By custom, a checkpoint's `.tar` is whatever `torch.save` writes.
            Some("pt" | "pth" | "ckpt" | "bin" | "tar") => Self::Torch,
            Some("joblib" | "jbl") => Self::Joblib,
            Some("pkl" | "pickle" | "pck" | "p") => Self::Pickle,
            Some("flo") => Self::Flo,
            Some("mat") => Self::Mat,
            Some("categories") => Self::Categories,
            Some("safetensors") => Self::Safetensors,
            Some("npy") => Self::Npy,
            Some("npz") => Self::Npz,
            _ => return (None, compression),
        };
        (Some(format), compression)
    }

    /// The extension, if it is that of a format which holds nothing but arrays.
    pub(super) fn arrays_only(self) -> Option<&'static str> {
        match self {
            Self::Safetensors => Some("safetensors"),
            Self::Npy => Some("npy"),
            Self::Npz => Some("npz"),
            _ => None,
        }
    }
}

/// A name's extensions from the last to the first, apart from a compressor's.
fn extensions_of(path: &Path) -> (Vec<String>, Option<Compression>) {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let mut extensions = Vec::from_iter(name.split('.').skip(1).map(String::from));
    let compression = extensions.last().and_then(|last| Compression::of_extension(last));
    extensions.truncate(extensions.len() - compression.iter().len());
    extensions.reverse();
    (extensions, compression)
}

/// The extension of `path`, if it is well known as that of a format which is not written here.
pub(super) fn foreign_extension(path: &Path) -> Option<String> {
    const FOREIGN: &str = "arrow avro bmp csv db feather flac gguf gif h5 hdf hdf5 html ipc jpeg jpg \
        json jsonl keras mp3 mp4 msgpack nc ndjson nii onnx orc parquet pb pdf png pq sqlite tflite \
        tfrecord tif tiff toml tsv txt wav webp xls xlsx xml yaml yml zarr zip";
    let last = extensions_of(path).0.into_iter().next();
    last.filter(|last| FOREIGN.split(' ').any(|known| known == last))
}

/// The sum rules out a pickle that happens to have the mark.
fn is_tar(head: &[u8]) -> bool {
    let Some(block) = head.first_chunk::<512>().filter(|block| block[257..].starts_with(b"ustar"))
    else {
        return false;
    };
    let sum = |bytes: &[u8]| bytes.iter().copied().map(u32::from).sum::<u32>();
    let expected = sum(block) - sum(&block[148..156]) + 8 * u32::from(b' ');
    tar::Header::from_byte_slice(block).cksum().is_ok_and(|stated| stated == expected)
}
