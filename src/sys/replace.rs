//! Writing a file that takes another's place in one step, or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, FallocateFlags, OFlag, fallocate};
use nix::unistd::linkat;
use xattr::FileExt;

use super::watch::Watch;

/// A file that has no name while it is written, so that a kill leaves nothing of it. Where the file
/// system cannot do that, it has a hidden name beside its target.
///
/// What cannot be replaced is written in place: a pipe, a device, an open descriptor's path, a file
/// that is a mount point, and one in a folder that does not allow it.
pub(crate) struct Replacement {
    pub file: File,
    /// The path to replace, or `None` if `file` is the target itself.
    target: Option<PathBuf>,
    interim: Option<PathBuf>,
}

impl Replacement {
    pub(crate) fn new(path: &Path, watch: &Watch) -> io::Result<Self> {
        let in_place = || {
            let file = watch.open(path, OFlag::O_WRONLY | OFlag::O_CREAT)?;
            Ok(Self { file, target: None, interim: None })
        };
        let old = match fs::metadata(path) {
            Ok(old) if !old.is_file() => return in_place(),
            // A rename would get past a file's being read-only.
            Ok(_) => Some(File::options().write(true).open(path)?),
            Err(_) => None,
        };
        let Some(target) = follow_links(std::path::absolute(path)?)? else { return in_place() };
        let folder = target.parent().ok_or(ErrorKind::IsADirectory)?;
        let unnamed =
            File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(folder);
        let hidden = |_| {
            beside(&target, |name| File::create_new(name)).map(|(file, name)| (file, Some(name)))
        };
        let (file, interim) = match unnamed.map(|file| (file, None)).or_else(hidden) {
            Err(error) if old.is_some() && is_refusal(&error) => return in_place(),
            made => made?,
        };
        let new = Self { file, target: Some(target), interim };
        old.map_or(Ok(()), |old| inherit(&new.file, &old))?;
        Ok(new)
    }

    /// Whether writing destroys an old file. The room for the new should then be [reserved](reserve).
    pub(crate) fn overwrites(&self) -> bool {
        self.target.is_none() && self.file.metadata().is_ok_and(|it| it.is_file() && it.len() > 0)
    }

    /// With `syncs`, the file and its name are on the disk when this returns.
    pub(crate) fn commit(mut self, syncs: bool, watch: &Watch) -> io::Result<()> {
        let Some(target) = self.target.take() else { return finish_in_place(&self.file, syncs) };
        flush(&self.file, syncs)?;
        watch.report_now()?;
        let own = PathBuf::from(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
        let link =
            |name: &Path| Ok(linkat(AT_FDCWD, &own, AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?);
        let interim = match &mut self.interim {
            Some(interim) => interim,
            none => none.insert(beside(&target, link)?.1),
        };
        if let Err(error) = fs::rename(interim, &target) {
            if !is_refusal(&error) {
                return Err(error);
            }
            let mut old = File::options().write(true).create(true).truncate(false).open(&target)?;
            reserve(&old, self.file.metadata()?.len())?;
            self.file.rewind()?;
            io::copy(&mut self.file, &mut old)?;
            return finish_in_place(&old, syncs);
        }
        self.interim = None;
        target.parent().filter(|_| syncs).map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        let _ = self.interim.as_ref().map(fs::remove_file);
    }
}

/// Makes sure of room for `len` bytes, if the file system can. After an error the file is as it was.
pub(crate) fn reserve(file: &File, len: u64) -> io::Result<()> {
    let old_len = file.metadata()?.len();
    match fallocate(file, FallocateFlags::empty(), 0, len.max(1) as i64) {
        Ok(()) | Err(Errno::EOPNOTSUPP | Errno::ENOSYS) => Ok(()),
        Err(error) => file.set_len(old_len).and(Err(error.into())),
    }
}

/// Cuts off what is left of a longer, old file.
fn finish_in_place(mut file: &File, syncs: bool) -> io::Result<()> {
    if file.metadata()?.is_file() {
        let end = file.stream_position()?;
        file.set_len(end)?;
    }
    flush(file, syncs)
}

/// Whether a name may not be made or changed there, though the file itself may be writable.
fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy)
}

fn flush(file: &File, syncs: bool) -> io::Result<()> {
    if syncs && file.metadata()?.is_file() {
        file.sync_all()?;
    }
    // A network file system reports a full disk only when a descriptor is closed.
    Ok(nix::unistd::close(file.try_clone()?)?)
}

/// Gives `new` the owner, group, extended attributes and mode of `old`, as far as this process may.
fn inherit(new: &File, old: &File) -> io::Result<()> {
    let was = old.metadata()?;
    // What the folder has given the new file, the old one may have had taken away.
    let _ = new.remove_xattr("system.posix_acl_access");
    // A file's capabilities are granted to its contents, so any write ends them.
    for name in old.list_xattr().into_iter().flatten().filter(|it| it != "security.capability") {
        if let Ok(Some(value)) = old.get_xattr(&name) {
            let _ = new.set_xattr(&name, &value);
        }
    }
    // The group is set apart, since a user who may not give a file away may still choose its group.
    let _ = fchown(new, None, Some(was.gid()));
    let _ = fchown(new, Some(was.uid()), None);
    let (is, mut mode) = (new.metadata()?, was.mode());
    if is.uid() != was.uid() {
        mode &= !libc::S_ISUID;
    }
    if is.gid() != was.gid() {
        mode &= !libc::S_ISGID;
    }
    new.set_permissions(Permissions::from_mode(mode))
}

/// Where a write to `path` would land, even if nothing is there yet. Nothing if it leads through
/// `/proc/*/fd`, whose links stand for open files and not for names.
fn follow_links(mut path: PathBuf) -> io::Result<Option<PathBuf>> {
    for _ in 0..40 {
        let Ok(next) = fs::read_link(&path) else { return Ok(Some(path)) };
        let folder = fs::canonicalize(path.with_file_name("."))?;
        if folder.starts_with("/proc") && folder.ends_with("fd") {
            return Ok(None);
        }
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
