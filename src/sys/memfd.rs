//! An anonymous file in memory, and locks on its bytes.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::uninterrupted;

/// One open description of a memfd that can grow but never shrink, so that a mapped page of it
/// never turns into a bus error.
#[derive(Debug)]
pub(crate) struct Memfd(File);

impl Memfd {
    pub(crate) fn create(name: &str) -> io::Result<Self> {
        let fd = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        Ok(Self(fd.into()))
    }

    /// Takes `fd` if it is such a file.
    pub(crate) fn from_fd(fd: OwnedFd) -> Option<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(&fd, FcntlArg::F_GET_SEALS).ok()?);
        seals.contains(SealFlag::F_SEAL_SHRINK).then(|| Self(fd.into()))
    }

    /// Opens the file again. Unlike a duplicate, the new description has locks of its own.
    pub(crate) fn reopen(&self) -> io::Result<Self> {
        let path = format!("/proc/self/fd/{}", self.0.as_raw_fd());
        File::options().read(true).write(true).open(path).map(Self)
    }

    /// The same for every description of one file.
    pub(crate) fn identity(&self) -> io::Result<(u64, u64)> {
        self.0.metadata().map(|about| (about.dev(), about.ino()))
    }

    pub(crate) fn len(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    /// The memory that the file takes up. Its holes take none.
    pub(crate) fn resident(&self) -> u64 {
        self.0.metadata().map_or(0, |about| about.blocks() * 512)
    }

    pub(crate) fn grow_to(&self, len: u64) -> io::Result<()> {
        self.0.set_len(len)
    }

    pub(crate) fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(bytes, offset)
    }

    /// Gives a range's pages back to the kernel. They read as zeros afterwards.
    pub(crate) fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(uninterrupted(|| fallocate(&self.0, mode, offset as i64, len as i64))?)
    }

    /// Locks one byte until this description is closed and unmapped everywhere, and makes it the
    /// description's position, where [`locked_byte`](Self::locked_byte) finds it.
    pub(crate) fn lock_byte(&self, byte: u64) -> io::Result<()> {
        fcntl(&self.0, FcntlArg::F_OFD_SETLK(&write_lock(byte)))?;
        (&self.0).seek(SeekFrom::Start(byte)).map(drop)
    }

    pub(crate) fn locked_byte(&self) -> io::Result<u64> {
        (&self.0).stream_position()
    }

    /// Whether another description holds a lock on `byte`. In doubt, it does.
    pub(crate) fn is_locked_elsewhere(&self, byte: u64) -> bool {
        let mut lock = write_lock(byte);
        fcntl(&self.0, FcntlArg::F_OFD_GETLK(&mut lock)).is_err()
            || lock.l_type != libc::F_UNLCK as libc::c_short
    }
}

/// Allocates the first `len` bytes of the POSIX shared memory called `name`.
#[cfg(feature = "named-segments")]
pub(crate) fn reserve_named(name: &str, len: u64) -> io::Result<()> {
    let file =
        nix::sys::mman::shm_open(name, nix::fcntl::OFlag::O_RDWR, nix::sys::stat::Mode::empty())?;
    Ok(uninterrupted(|| fallocate(&file, FallocateFlags::empty(), 0, len as i64))?)
}

fn write_lock(byte: u64) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: byte as i64,
        l_len: 1,
        l_pid: 0,
    }
}

impl AsFd for Memfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Memfd> for OwnedFd {
    fn from(file: Memfd) -> Self {
        file.0.into()
    }
}
