//! The choice of how short messages travel.

/// How short messages travel. Both ways keep the same promises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Through an OS pipe, at a system call for each `put` and `get`. A pickle of over 240 bytes,
    /// or one that finds the pipe full, waits in shared memory instead.
    #[default]
    Pipe,
    /// Through shared memory, with no system call while both sides are busy.
    Ring,
}
