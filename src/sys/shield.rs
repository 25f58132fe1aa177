//! Keeping from an interpreter's worker the signals that are sent to a whole program.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use nix::sys::wait::{Id, WaitPidFlag, waitid};

/// The handler that was there first. A fork has the same one.
static ORIGINAL: OnceLock<extern "C" fn(c_int)> = OnceLock::new();

/// The process that is shielded from `SIGTERM`, which its forks are not, and the one that it obeys.
static SHIELDED: AtomicU32 = AtomicU32::new(0);
static OBEYED: AtomicU32 = AtomicU32::new(0);

/// From now on, this process's handler gets only the `SIGINT` that the process sends itself.
///
/// Any other is ignored, unless the process has children. Ctrl-C has reached those too, so it must
/// not go on as if they had done their work, and dies. Unlike `SIG_IGN`, `exec` does not keep this.
pub fn shield_from_ctrl_c() -> io::Result<()> {
    // SAFETY: the handler makes only system calls, and calls the one that it replaces.
    let old = unsafe { sigaction(Signal::SIGINT, &action(SigHandler::SigAction(on_ctrl_c))) }?;
    if let SigHandler::Handler(original) = old.handler() {
        ORIGINAL.get_or_init(|| original);
    }
    Ok(())
}

/// From now on, `SIGTERM` ends this process only if it comes from itself or from `parent`, or if it
/// has children, as for Ctrl-C.
pub fn shield_from_sigterm(parent: u32) -> io::Result<()> {
    SHIELDED.store(std::process::id(), Relaxed);
    OBEYED.store(parent, Relaxed);
    let flags = SaFlags::SA_ONSTACK | SaFlags::SA_RESTART;
    let action = SigAction::new(SigHandler::SigAction(on_sigterm), flags, SigSet::empty());
    // SAFETY: the handler makes only system calls.
    Ok(unsafe { sigaction(Signal::SIGTERM, &action) }.map(drop)?)
}

fn action(handler: SigHandler) -> SigAction {
    SigAction::new(handler, SaFlags::SA_ONSTACK, SigSet::empty())
}

extern "C" fn on_ctrl_c(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let errno = nix::Error::last_raw();
    // SAFETY: the kernel has passed these details.
    if unsafe { sender(info) } == std::process::id() {
        ORIGINAL.get().into_iter().for_each(|original| original(signal));
    } else if has_children() {
        die_of(Signal::SIGINT);
    }
    nix::Error::set_raw(errno);
}

extern "C" fn on_sigterm(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let (errno, own) = (nix::Error::last_raw(), std::process::id());
    // SAFETY: the kernel has passed these details.
    let is_obeyed = [own, OBEYED.load(Relaxed)].contains(&unsafe { sender(info) });
    if is_obeyed || own != SHIELDED.load(Relaxed) || has_children() {
        die_of(Signal::SIGTERM);
    }
    nix::Error::set_raw(errno);
}

/// Zero for the terminal, and for a process outside this one's namespace.
///
/// # Safety
///
/// `info` is what the kernel has passed to a handler of `SIGINT` or `SIGTERM`.
unsafe fn sender(info: *const libc::siginfo_t) -> u32 {
    // SAFETY: the kernel's pointer is valid.
    let info = unsafe { &*info };
    // SAFETY: the details of these signals have a sender.
    (unsafe { info.si_pid() }) as u32
}

fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT).is_ok()
}

/// Takes effect as the handler returns.
fn die_of(signal: Signal) {
    // SAFETY: the default action is no handler.
    let _ = unsafe { sigaction(signal, &action(SigHandler::SigDfl)) };
    let _ = raise(signal);
}
