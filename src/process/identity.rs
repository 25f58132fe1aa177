//! What a worker is called, and what it does about Ctrl-C and `SIGTERM`.

use std::sync::OnceLock;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::sys::process;

static INDEX: OnceLock<usize> = OnceLock::new();

/// This worker's place in its pool or loader, counting from zero. A worker that replaces another has
/// the same. Anywhere else it is `None`.
pub fn worker_index() -> Option<usize> {
    INDEX.get().copied()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Identity {
    pub name: Option<String>,
    pub index: Option<usize>,
    pub ignores_ctrl_c: bool,
    pub ignores_sigterm: bool,
}

impl Identity {
    /// Makes it this process's.
    pub(super) fn assume(self) {
        /// The kernel keeps this many bytes of a name.
        const LONGEST: usize = 15;

        let program = || {
            let path = std::path::PathBuf::from(std::env::args_os().next()?);
            Some(path.file_name()?.to_string_lossy().into_owned())
        };
        let ending =
            self.index.map(|index| format!(":{}", INDEX.get_or_init(|| index))).unwrap_or_default();
        let mut name = self.name.or_else(program).unwrap_or("worker".into());
        while name.len() + ending.len() > LONGEST && name.pop().is_some() {}
        process::set_name(&(name + &ending));
        if self.ignores_ctrl_c {
            process::outlast(Signal::SIGINT);
        }
        if self.ignores_sigterm {
            process::outlast(Signal::SIGTERM);
        }
    }
}
