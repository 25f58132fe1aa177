//! Sharing a list of jobs among the cores.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::tensor::Placement;

/// The results of `work` on each of `jobs`, in order. This thread takes part, and does it all if no
/// other can be started.
pub(super) fn in_parallel<J: Sync, O: Send>(jobs: &[J], work: impl Fn(&J) -> O + Sync) -> Vec<O> {
    let next = AtomicUsize::new(0);
    let placement = Placement::current();
    let share = || -> Vec<(usize, O)> {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        placement
            .apply(|| places.map_while(|place| Some((place, work(jobs.get(place)?)))).collect())
    };
    let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(16);
    let mut results = std::thread::scope(|scope| {
        let count = if jobs.len() < 2 { 1 } else { jobs.len().min(cores()) };
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, share).ok();
        let (helpers, mut results) = (Vec::from_iter((1..count).filter_map(start)), share());
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|&(place, _)| place);
    results.into_iter().map(|(_, result)| result).collect()
}
