//! What [`DataLoader`](super::DataLoader) asks of each kind of loader.

use super::state::EpochProgress;
use super::{LoaderError, Report, State};

/// A kind of loader, with its dataset and its workers.
pub(super) trait Engine<B>: Send {
    /// The progress at the start of any epoch.
    fn fresh(&self) -> EpochProgress;
    /// Fails unless this loader can go on from `state`.
    fn check(&self, state: &State) -> Result<(), String>;
    /// Whether going on from `progress` is known to yield nothing.
    fn is_over(&self, progress: &EpochProgress) -> bool;
    fn steps(&self) -> Option<usize>;
    fn begin(&mut self, state: &State) -> Result<Box<dyn Run<B> + '_>, LoaderError>;
}

/// One epoch of an [`Engine`].
pub(super) trait Run<B>: Send {
    fn next(&mut self, report: &mut Report) -> Result<Option<B>, LoaderError>;
    /// What has been yielded, as opposed to made.
    fn progress(&self) -> EpochProgress;
}
