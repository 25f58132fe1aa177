//! An anonymous file in memory, and locks on its bytes.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::fstat;
use nix::unistd::{Whence, ftruncate, lseek};

use super::checked::{Checked, FileIdentity};
use super::uninterrupted;

const NO_OFD_LOCKS: &str = "this kernel has no open file description locks (F_OFD_SETLK); \
                            if it is gVisor, use a release from July 2024 or later";

/// One open description of a memfd whose length is fixed, so that a mapped page of it never turns
/// into a bus error. Every call fails once the program has closed the descriptor.
#[derive(Debug)]
pub(crate) struct Memfd(Checked);

impl Memfd {
    /// A file of `len` zeros, which takes no memory until it is touched.
    pub(crate) fn create(name: &str, len: u64) -> io::Result<Self> {
        let fd = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        ftruncate(&fd, len as i64)?;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        Checked::new(fd).map(Self)
    }

    /// Takes `fd` if it is such a file.
    pub(crate) fn from_fd(fd: OwnedFd) -> Option<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(&fd, FcntlArg::F_GET_SEALS).ok()?);
        seals.contains(SealFlag::F_SEAL_SHRINK).then(|| Checked::new(fd).ok().map(Self))?
    }

    pub(crate) fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.0.get()
    }

    pub(crate) fn descriptor(&self) -> &Checked {
        &self.0
    }

    pub(crate) fn into_descriptor(self) -> Checked {
        self.0
    }

    /// Opens the file again. Unlike a duplicate, the new description has locks of its own.
    pub(crate) fn reopen(&self) -> io::Result<Self> {
        let path = format!("/proc/self/fd/{}", self.fd()?.as_raw_fd());
        Checked::new(File::options().read(true).write(true).open(path)?.into()).map(Self)
    }

    pub(crate) fn identity(&self) -> FileIdentity {
        self.0.identity()
    }

    pub(crate) fn len(&self) -> io::Result<u64> {
        Ok(fstat(self.fd()?)?.st_size as u64)
    }

    /// The memory that the file takes up, if the kernel says. Its holes take none. gVisor counts
    /// them all the same, and so always gives the file's length.
    pub(crate) fn resident(&self) -> Option<u64> {
        let about = fstat(self.fd().ok()?).ok()?;
        Some(about.st_blocks as u64 * 512).filter(|&bytes| bytes < about.st_size as u64)
    }

    /// Reads from the start of the file, and says how many bytes there were.
    pub(crate) fn read_start(&self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(nix::sys::uio::pread(self.fd()?, bytes, 0)?)
    }

    /// Gives a range's pages back to the kernel. They read as zeros afterwards.
    pub(crate) fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let fd = self.fd()?;
        Ok(uninterrupted(|| fallocate(fd, mode, offset as i64, len as i64))?)
    }

    /// Locks one byte, as any number of others may, until this description is closed and unmapped
    /// everywhere. The byte becomes the description's position, for [`locked_byte`](Self::locked_byte).
    pub(crate) fn lock_byte(&self, byte: u64) -> io::Result<()> {
        let fd = self.fd()?;
        fcntl(fd, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK, byte))).map_err(
            |error| match error {
                nix::Error::EINVAL => io::Error::new(io::ErrorKind::Unsupported, NO_OFD_LOCKS),
                error => error.into(),
            },
        )?;
        Ok(lseek(fd, byte as i64, Whence::SeekSet).map(drop)?)
    }

    pub(crate) fn unlock_byte(&self, byte: u64) -> io::Result<()> {
        Ok(fcntl(self.fd()?, FcntlArg::F_OFD_SETLK(&lock(libc::F_UNLCK, byte))).map(drop)?)
    }

    /// The byte that was last locked through this description, in any process.
    pub(crate) fn locked_byte(&self) -> io::Result<u64> {
        Ok(lseek(self.fd()?, 0, Whence::SeekCur)? as u64)
    }

    /// Whether another description holds a lock on `byte`. In doubt, one does.
    pub(crate) fn is_locked_elsewhere(&self, byte: u64) -> bool {
        let mut lock = lock(libc::F_WRLCK, byte);
        let answered =
            self.fd().is_ok_and(|fd| fcntl(fd, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok());
        !answered || lock.l_type != libc::F_UNLCK as libc::c_short
    }
}

/// Allocates the first `len` bytes of the POSIX shared memory called `name`.
#[cfg(feature = "named-segments")]
pub(crate) fn reserve_named(name: &str, len: u64) -> io::Result<()> {
    let file =
        nix::sys::mman::shm_open(name, nix::fcntl::OFlag::O_RDWR, nix::sys::stat::Mode::empty())?;
    Ok(uninterrupted(|| fallocate(&file, FallocateFlags::empty(), 0, len as i64))?)
}

fn lock(kind: libc::c_int, byte: u64) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: byte as i64,
        l_len: 1,
        l_pid: 0,
    }
}
