//! Named points between the stores of a protocol, where a test can kill or stop the process.

/// Marks a step that a process may not get past. Outside this crate's own tests it is empty.
#[inline(always)]
pub(crate) fn point(_name: &'static str) {
    #[cfg(test)]
    if let Some((_, signal)) = ARMED.get().filter(|(armed, _)| armed == _name) {
        nix::sys::signal::raise(*signal).expect("a process can signal itself");
    }
}

#[cfg(test)]
static ARMED: std::sync::OnceLock<(String, nix::sys::signal::Signal)> = std::sync::OnceLock::new();

/// Makes this process send itself `signal` whenever it reaches the point called `name`.
#[cfg(test)]
pub(crate) fn arm(name: String, signal: nix::sys::signal::Signal) {
    ARMED.set((name, signal)).expect("one point for each process");
}

#[cfg(test)]
pub(crate) fn is_armed() -> bool {
    ARMED.get().is_some()
}
