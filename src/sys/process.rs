//! Starting this program again, and watching processes.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, sigaction};
use nix::sys::stat::fstat;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, pidfd_open, pidfd_send_signal};

use super::{fork, uninterrupted};

/// A descriptor that becomes readable when the process `pid` ends.
pub(crate) fn pidfd(pid: u32) -> io::Result<OwnedFd> {
    let pid = i32::try_from(pid).ok().and_then(rustix::process::Pid::from_raw);
    Ok(pidfd_open(pid.ok_or(Errno::EINVAL)?, PidfdFlags::empty())?)
}

/// Starts `command` with `socket` open in it, and named in the environment variable `variable`.
pub(crate) fn start(command: &mut Command, variable: &str, socket: &OwnedFd) -> io::Result<Child> {
    // Descriptors 0 to 2 may be replaced by the child's standard streams.
    let socket = rustix::io::fcntl_dupfd_cloexec(socket, 3)?;
    command.env(variable, format!("{}:{}", socket.as_raw_fd(), fstat(&socket)?.st_ino));
    let inherit = move || Ok(fcntl(&socket, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?);
    // SAFETY: the closure makes one async-signal-safe call, and does not allocate.
    unsafe { command.pre_exec(inherit) };
    fork::without_hooks(|| command.spawn())
}

/// The socket that [`start`] passed to this very process, once.
///
/// The variable alone shows nothing, since this process's own children inherit it.
pub(crate) fn inherited_socket(variable: &str) -> Option<OwnedFd> {
    // SAFETY: the call takes no pointers.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return None; // A set-user-id program takes no orders from its caller.
    }
    let named = std::env::var(variable).ok()?;
    let (fd, inode) = named.split_once(':')?;
    let fd: RawFd = fd.parse().ok()?;
    let target = std::fs::read_link(format!("/proc/self/fd/{fd}")).ok()?;
    if target.to_str()? != format!("socket:[{inode}]") {
        return None;
    }
    // SAFETY: the descriptor is open, as its link shows.
    let socket = unsafe { BorrowedFd::borrow_raw(fd) };
    if fcntl(socket, FcntlArg::F_GETFD).ok()? & libc::FD_CLOEXEC != 0 {
        return None;
    }
    fcntl(socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
    // SAFETY: the socket came through `exec`, so it has no owner, and the flag just set shows it taken.
    Some(unsafe { OwnedFd::from_raw_fd(socket.as_fd().as_raw_fd()) })
}

/// Whether `address` lies in the program itself rather than in a shared library.
pub(crate) fn is_in_program(address: *const ()) -> bool {
    /// Looks only at the first object, which is the program.
    unsafe extern "C" fn search(
        info: *mut libc::dl_phdr_info,
        _: usize,
        address: *mut c_void,
    ) -> i32 {
        // SAFETY: the C library passes a valid description.
        let info = unsafe { &*info };
        // SAFETY: and in it, this many program headers.
        let segments =
            unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let offset = (address.addr() as u64).wrapping_sub(info.dlpi_addr);
        let holds = |segment: &libc::Elf64_Phdr| {
            segment.p_type == libc::PT_LOAD
                && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz
        };
        if segments.iter().any(holds) { 1 } else { -1 }
    }
    // SAFETY: `search` has the right signature, and only compares `address`.
    unsafe { libc::dl_iterate_phdr(Some(search), address.cast_mut().cast()) == 1 }
}

/// Sends `SIGKILL` to the process behind a [`pidfd`], unless it is gone.
pub(crate) fn kill_by_pidfd(pidfd: &OwnedFd) -> io::Result<()> {
    match pidfd_send_signal(pidfd, rustix::process::Signal::KILL) {
        Ok(()) | Err(rustix::io::Errno::SRCH) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Sends `SIGKILL` to the process `pid`, unless it is gone.
pub(crate) fn kill_by_pid(pid: u32) -> io::Result<()> {
    match nix::sys::signal::kill(Pid::from_raw(pid as i32), Signal::SIGKILL) {
        Ok(()) | Err(Errno::ESRCH) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Whether `thread` belongs to the process `pid`, and a signal or a debugger has stopped it.
pub(crate) fn is_stopped(pid: u32, thread: u32) -> bool {
    let status = std::fs::read(format!("/proc/{pid}/task/{thread}/stat")).unwrap_or_default();
    // The state follows the program's name, which is in brackets and may have any byte in it.
    let after_name = status.rsplit(|&byte| byte == b')').next();
    matches!(after_name, Some([b' ', b'T' | b't', ..]))
}

/// Returns once the child `pid` has ended. Its exit status is left for whoever reaps it.
pub(crate) fn wait_without_reaping(pid: u32) {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
    // Any other failure means that it has been reaped, or ended by a signal that nix cannot name.
    let _ = uninterrupted(|| waitid(Id::Pid(Pid::from_raw(pid as i32)), flags));
}

/// Starts a small thread with every signal blocked, so that it takes none from the program's own.
pub(crate) fn spawn_with_signals_blocked(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<std::thread::JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name(name.into()).stack_size(256 << 10).spawn(work);
    mask.thread_set_mask()?;
    thread
}

/// Whether some process has this id. It may have ended, or be a later one with the same id.
pub(crate) fn exists(pid: u32) -> bool {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), None) != Err(Errno::ESRCH)
}

/// The effective user id.
pub(crate) fn user() -> u32 {
    nix::unistd::geteuid().as_raw()
}

pub(crate) fn is_main_thread() -> bool {
    nix::unistd::gettid() == nix::unistd::getpid()
}

/// Does what Rust's runtime does before `main`, for code that runs earlier.
pub(crate) fn ignore_sigpipe() {
    // SAFETY: no handler is installed, and the old one is not called.
    let _ = unsafe { nix::sys::signal::signal(Signal::SIGPIPE, SigHandler::SigIgn) };
}

/// Keeps `signal` from ending this process, unless the program has seen to that. It gets a handler that
/// does nothing: an ignored signal would stay so in the programs that this one runs.
pub(crate) fn outlast(signal: Signal) {
    extern "C" fn nothing(_: libc::c_int) {}

    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing.
    if let Ok(old) = unsafe { sigaction(signal, &action) }
        && !matches!(old.handler(), SigHandler::SigDfl)
    {
        // SAFETY: this puts back what the program had installed.
        let _ = unsafe { sigaction(signal, &old) };
    }
}

/// Sets the name that `ps` and `top` show.
pub(crate) fn set_name(name: &str) {
    // Without a name, a worker works all the same.
    let _ = std::fs::write("/proc/self/comm", name);
}

/// Ends this process at once, whatever its other threads hold.
pub(crate) fn die() {
    let _ = nix::sys::signal::kill(nix::unistd::getpid(), Signal::SIGKILL);
}

/// Says why on standard error, without a lock that a fork may have left taken, and aborts.
pub(crate) fn abort_with(reason: &str) -> ! {
    let _ = nix::unistd::write(io::stderr(), reason.as_bytes());
    std::process::abort()
}

/// A name such as `SIGKILL`.
pub(crate) fn signal_name(signal: i32) -> &'static str {
    Signal::try_from(signal).map_or("a real-time signal", Signal::as_str)
}

/// Gives `hook` this process's status as it exits. Only glibc can, and `_exit` runs no hook.
pub(crate) fn at_exit<F: FnOnce(i32) + Send + 'static>(hook: F) {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::c_void;

        unsafe extern "C" {
            fn on_exit(run: extern "C" fn(i32, *mut c_void), argument: *mut c_void) -> i32;
        }
        extern "C" fn run<F: FnOnce(i32)>(status: i32, hook: *mut c_void) {
            // SAFETY: `hook` is the box from below, and glibc passes it once.
            let hook = unsafe { Box::from_raw(hook.cast::<F>()) };
            hook(status);
        }
        // SAFETY: `run` lives as long as the program, and takes this type of box.
        unsafe { on_exit(run::<F>, Box::into_raw(Box::new(hook)).cast()) };
    }
    #[cfg(not(target_env = "gnu"))]
    drop(hook);
}
