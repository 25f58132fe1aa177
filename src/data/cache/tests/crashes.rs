//! A real writer is killed or stopped at each crash point, and the survivors are checked.

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};

use crate::data::cache::Store;
use crate::pickle::Reduced;
use crate::queue::tests::one_at_a_time;
use crate::queue::tests::victims::{await_stop, expect_kill};
use crate::shm::MemoryError;
use crate::sys::crash;
use crate::{spawn, stats};

/// In order. At the last, the sample is kept.
pub(crate) const POINTS: [&str; 4] =
    ["cache: claimed", "cache: extent vouched for", "cache: part written", "cache: published"];

/// It lies across extents.
fn sample(index: usize) -> [Vec<u8>; 2] {
    [vec![index as u8], (0..1_500_000).map(|at| (at % 251 + index) as u8).collect()]
}

fn insert(store: &Store, index: usize) {
    store.insert(index, &sample(index).each_ref().map(Vec::as_slice));
}

fn is_kept(store: &Store, index: usize) -> bool {
    let parts = store.get(index, |len, copy| {
        let mut bytes = vec![0; len];
        copy(&mut bytes).map(|()| bytes).map_err(|error: MemoryError| error)
    });
    parts.unwrap().inspect(|parts| assert!(*parts == sample(index))).is_some()
}

#[test]
fn a_writer_that_dies_or_stops_costs_only_its_sample_and_leaks_nothing() {
    let _turn = one_at_a_time();
    for (point, stops) in POINTS.into_iter().flat_map(|point| [(point, false), (point, true)]) {
        let before = stats().unwrap().bytes_in_use;
        let store = Store::new(3, Some(8 << 20)).unwrap();
        let descriptors = Vec::from_iter(store.export().unwrap().into_iter().map(Reduced));
        let victim = spawn((descriptors, point.to_string(), stops), |(given, point, stops)| {
            let store = Store::import(given.into_iter().map(|it| it.0).collect()).unwrap();
            crash::arm(point, if stops { SIGSTOP } else { SIGKILL });
            insert(&store, 0);
        })
        .unwrap();
        if stops {
            await_stop(&victim);
            insert(&store, 1);
            victim.kill().unwrap();
        }
        expect_kill(victim);
        (0..3).for_each(|index| insert(&store, index));
        let kept = [0, 1, 2].map(|index| is_kept(&store, index));
        assert_eq!(kept, [point == POINTS[3], true, true], "{point}");
        drop(store);
        assert_eq!(stats().unwrap().bytes_in_use, before, "{point}");
    }
}
