//! Telling formats apart.

use std::path::Path;

use super::compress::Compression;
use super::error::{Result, error};
use super::{joblib, mat};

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
    /// torch's tar of 2016.
    TorchTar,
    /// Middlebury optical flow. It is only read.
    Flo,
    /// MATLAB 4 to 7. It is only read.
    Mat,
    /// A CSV of class names. It is only read.
    Categories,
}

/// How many bytes are enough to tell by.
pub(super) const HEAD: u64 = 512;

impl Format {
    /// Nothing if it has no mark of its own, as pickles and text have none.
    pub(super) fn of_content(head: &[u8]) -> Result<Option<Self>> {
        let refuse = |what: &str, advice: &str| Err(error!(Unsupported, "it is {what}; {advice}"));
        Ok(Some(match head {
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Torch,
            [b'P', b'I', b'E', b'H', ..] => Self::Flo,
            [b'Z', b'F', b'0', b'x', ..] => return Err(joblib::too_old()),
            _ if head.starts_with(b"\x93NUMPY") => return refuse("a .npy file", "use numpy.load"),
            _ if head.starts_with(b"\x89HDF") => return refuse("an HDF5 file", "use h5py"),
            _ if head.starts_with(b"version https://git-lfs") => {
                return refuse("a Git LFS pointer, and not the file itself", "run `git lfs pull`");
            }
            [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => {
                return refuse("a safetensors file", "use the safetensors library");
            }
            _ if is_tar(head) => Self::TorchTar,
            _ if mat::is_mat(head) => Self::Mat,
            _ => return Ok(None),
        }))
    }

    /// What a name such as `model.pt` or `data.pkl.gz` asks for.
    pub(super) fn of_name(path: &Path) -> (Option<Self>, Option<Compression>) {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let mut extensions =
            name.split('.').skip(1).collect::<Vec<_>>().into_iter().rev().peekable();
        let compression = extensions.peek().copied().and_then(Compression::of_extension);
        let format = match extensions.nth(compression.iter().len()) {
            Some("pt" | "pth" | "ckpt" | "bin") => Self::Torch,
            // By custom, `.pth.tar` is whatever `torch.save` writes.
            Some("tar") if matches!(extensions.next(), Some("pt" | "pth")) => Self::Torch,
            Some("tar") => Self::TorchTar,
            Some("joblib" | "jbl") => Self::Joblib,
            Some("pkl" | "pickle" | "pck" | "p") => Self::Pickle,
            Some("flo") => Self::Flo,
            Some("mat") => Self::Mat,
            Some("categories") => Self::Categories,
            _ => return (None, compression),
        };
        (Some(format), compression)
    }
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
