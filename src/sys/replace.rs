//! Writing a file that takes another's place in one step, or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;

/// A file that has no name while it is written, so that a kill leaves nothing of it. Where the file
/// system cannot do that, it has a hidden name beside its target.
pub(crate) struct Replacement {
    pub file: File,
    /// Nothing for a pipe or a device, which is written as it is.
    target: Option<PathBuf>,
    interim: Option<PathBuf>,
}

impl Replacement {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Ok(Self {
                file: File::options().write(true).open(path)?,
                target: None,
                interim: None,
            });
        }
        if old.is_some() {
            // A rename would get past a file's being read-only.
            File::options().write(true).open(path)?;
        }
        let target = follow_links(std::path::absolute(path)?)?;
        let folder = target.parent().ok_or(ErrorKind::IsADirectory)?;
        let (file, interim) =
            match File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder) {
                Ok(file) => (file, None),
                Err(_) => beside(&target, |name| File::create_new(name))
                    .map(|(file, name)| (file, Some(name)))?,
            };
        let new = Self { file, target: Some(target), interim };
        old.map_or(Ok(()), |old| new.file.set_permissions(old.permissions()))?;
        Ok(new)
    }

    /// With `syncs`, the file and its name are on the disk when this returns.
    pub(crate) fn commit(mut self, syncs: bool) -> io::Result<()> {
        let Some(target) = self.target.take() else { return Ok(()) };
        if syncs {
            self.file.sync_all()?;
        }
        // A network file system reports a full disk only when a descriptor is closed.
        nix::unistd::close(self.file.try_clone()?)?;
        let own = PathBuf::from(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
        let link =
            |name: &Path| Ok(linkat(AT_FDCWD, &own, AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?);
        let interim = match &mut self.interim {
            Some(interim) => interim,
            none => none.insert(beside(&target, link)?.1),
        };
        fs::rename(interim, &target)?;
        self.interim = None;
        target.parent().filter(|_| syncs).map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        let _ = self.interim.as_ref().map(fs::remove_file);
    }
}

/// Where a write to `path` would land, even if nothing is there yet.
fn follow_links(mut path: PathBuf) -> io::Result<PathBuf> {
    for _ in 0..40 {
        let Ok(next) = fs::read_link(&path) else { return Ok(path) };
        path.set_file_name(next);
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

fn beside<T>(target: &Path, make: impl Fn(&Path) -> io::Result<T>) -> io::Result<(T, PathBuf)> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    loop {
        let name = format!(".saving-{}-{}", std::process::id(), COUNT.fetch_add(1, Relaxed));
        let name = target.with_file_name(name);
        match make(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.map(|made| (made, name)),
        }
    }
}
