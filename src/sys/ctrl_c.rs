//! Keeping Ctrl-C from a worker that has a handler of its own for it, as an interpreter does.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::OnceLock;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use nix::sys::wait::{Id, WaitPidFlag, waitid};

/// The handler that was there first. A fork has the same one.
static ORIGINAL: OnceLock<extern "C" fn(c_int)> = OnceLock::new();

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

fn action(handler: SigHandler) -> SigAction {
    SigAction::new(handler, SaFlags::SA_ONSTACK, SigSet::empty())
}

extern "C" fn on_ctrl_c(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let errno = nix::Error::last_raw();
    // SAFETY: the kernel passes valid details.
    let info = unsafe { info.as_ref() };
    // SAFETY: the details of this signal have a sender, which is zero for the terminal.
    let sender = info.map(|info| unsafe { info.si_pid() });
    let any_child = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    if sender == Some(std::process::id() as i32) {
        ORIGINAL.get().into_iter().for_each(|original| original(signal));
    } else if waitid(Id::All, any_child).is_ok() {
        // SAFETY: the default action is no handler.
        let _ = unsafe { sigaction(Signal::SIGINT, &action(SigHandler::SigDfl)) };
        let _ = raise(Signal::SIGINT);
    }
    nix::Error::set_raw(errno);
}
