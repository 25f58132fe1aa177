//! Telling which job started a program, however that has detached itself since.
//!
//! A process group would do, but only the terminal's foreground group may read from it. So a worker
//! writes its job's number, the *mark*, into a resource limit that the kernel does not enforce.
//! Every descendant inherits that, through `exec`, `setsid` and an empty environment, and any
//! process of the same user can read it.

use std::collections::HashSet;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use super::process;

/// Linux has ignored the first since 2.4. gVisor refuses to set it, and ignores the second.
const CARRIERS: [Resource; 2] = [Resource::RLIMIT_LOCKS, Resource::RLIMIT_NPROC];

/// A mark is less than this, and is added to it, so that as a limit it still limits nothing.
const BASE: u64 = 1 << 62;

/// Marks the programs that this process starts.
#[derive(Clone, Copy)]
pub(crate) struct Marker(Resource);

impl Marker {
    /// There is no marker if every limit that could carry a mark is in real use.
    pub(crate) fn new() -> Option<Self> {
        let is_free = |&carrier: &Resource| {
            getrlimit(carrier)
                .is_ok_and(|(soft, hard)| soft >= BASE && setrlimit(carrier, soft, hard).is_ok())
        };
        CARRIERS.into_iter().find(is_free).map(Self)
    }

    /// Whatever this process starts from now on has this mark, as it has itself.
    #[inline]
    pub(crate) fn set(self, mark: u64) {
        // If a job has lowered the hard limit, later programs just outlive their jobs.
        let _ = setrlimit(self.0, BASE + mark, RLIM_INFINITY);
    }
}

/// Sends `SIGKILL` to every other process that has this mark.
pub(crate) fn kill_marked(mark: u64) {
    let has_mark = |pid: u32| CARRIERS.iter().any(|&it| soft_limit(pid, it) == Some(BASE + mark));
    let mut known = HashSet::from([std::process::id()]);
    // A marked process may have forked between the listing and its death.
    loop {
        let found = Vec::from_iter(all_pids().filter(|&pid| has_mark(pid) && known.insert(pid)));
        if found.is_empty() {
            return;
        }
        found.into_iter().for_each(|pid| drop(process::kill_by_pid(pid)));
    }
}

fn all_pids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn soft_limit(pid: u32, resource: Resource) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the new limit may be null, and the old one is valid for writing.
    let result = unsafe { libc::prlimit(pid as i32, resource as _, std::ptr::null(), &mut limit) };
    (result == 0).then_some(limit.rlim_cur)
}
