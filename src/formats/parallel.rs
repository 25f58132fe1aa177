//! Sharing a list of jobs among the cores.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};

use crate::sys::watch::{INTERVAL, Watch};

/// The results of `work` on each of `jobs`, in order. This thread takes part, and does it all if no
/// other can be started.
pub(super) fn in_parallel<J: Sync, O: Send>(
    jobs: &[J],
    watch: &Watch,
    work: impl Fn(&J) -> O + Sync,
) -> Vec<O> {
    let next = AtomicUsize::new(0);
    let share = || -> Vec<(usize, O)> {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        places.map_while(|place| Some((place, work(jobs.get(place)?)))).collect()
    };
    let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(16);
    let mut results = std::thread::scope(|scope| {
        let count = if jobs.len() < 2 { 1 } else { jobs.len().min(cores()) };
        // The channel is disconnected once every helper has ended.
        let (at_work, ended) = mpsc::channel::<()>();
        let start = |at_work| {
            let help = move || {
                let _at_work = at_work;
                share()
            };
            std::thread::Builder::new().spawn_scoped(scope, help).ok()
        };
        let helpers = Vec::from_iter(std::iter::repeat_n(at_work, count - 1).filter_map(start));
        let mut results = share();
        while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // If the work is to stop, the helpers' jobs fail.
            let _ = watch.advance(0);
        }
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|&(place, _)| place);
    results.into_iter().map(|(_, result)| result).collect()
}
