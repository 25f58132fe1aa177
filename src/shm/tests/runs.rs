//! The trees of runs, against a plain list of units.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Zeroable, zeroed_slice_box};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::shm::pieces::piece_of;
use crate::shm::runs::{LEAF, Runs, Totals};

const FIRST: u64 = 2;
const LEAVES: usize = 16;

fn lowest_run(used: &[bool], count: usize) -> Option<u64> {
    let piece = |unit: usize| piece_of(FIRST * LEAF, unit as u64);
    let is_free = |start: &usize| !used[*start..start + count].contains(&true);
    let starts = (0..=used.len() - count).filter(|&start| piece(start) == piece(start + count - 1));
    starts.into_iter().find(is_free).map(|start| start as u64)
}

/// All the units of each page that has one of these.
fn whole_pages(units: &[bool], grain: usize) -> Vec<bool> {
    units.chunks(grain).flat_map(|page| vec![page.contains(&true); grain]).collect()
}

#[test]
fn the_lowest_run_is_found_and_memory_is_counted_in_the_kernels_pages() {
    [1, 4, 16].into_iter().for_each(follow_a_plain_list);
}

fn follow_a_plain_list(grain: usize) {
    let (leaves, nodes) = (zeroed_slice_box(LEAVES), zeroed_slice_box(2 * LEAVES));
    let totals = Totals::zeroed();
    let runs =
        Runs { first: FIRST, grain: grain as u64, leaves: &leaves, nodes: &nodes, totals: &totals };
    // A unit is resident from when any in its page is taken, until that is given back.
    let (mut used, mut resident) = ([false; LEAVES * 64], [false; LEAVES * 64]);
    let (mut taken, mut random) = (Vec::<Range<usize>>::new(), StdRng::seed_from_u64(1));
    for _ in 0..2000 {
        let busy = whole_pages(&used, grain);
        let cached = Vec::from_iter(resident.iter().zip(&busy).map(|(&is, &busy)| is && !busy));
        let count = |units: &[bool]| units.iter().filter(|&&it| it).count() as u64;
        assert_eq!(
            [&totals.used, &totals.cached].map(|it| it.load(Relaxed)),
            [count(&busy), count(&cached)]
        );
        match random.random_range(0..9) {
            0..5 => {
                let most = 1 << random.random_range(0..10);
                let count = random.random_range(1..=most);
                let found = runs.find(count as u64);
                assert_eq!(found, lowest_run(&used, count));
                if let Some(start) = found {
                    runs.take(start..start + count as u64);
                    let units = start as usize..start as usize + count;
                    used[units.clone()].fill(true);
                    resident[units.start / grain * grain..units.end.next_multiple_of(grain)]
                        .fill(true);
                    taken.push(units);
                }
            }
            5..8 if !taken.is_empty() => {
                let units = taken.swap_remove(random.random_range(0..taken.len()));
                runs.free(units.start as u64..units.end as u64, 0);
                used[units].fill(false);
            }
            _ => {
                let end = random.random_range(0..=LEAVES);
                let last = cached[..end * 64].iter().rposition(|&it| it).map(|unit| unit / 64);
                assert_eq!(runs.last_cached(end as u64), last.map(|leaf| leaf as u64));
                if let Some(leaf) = last {
                    let given = runs.cached(&leaves[leaf]);
                    for unit in (0..64).filter(|unit| given >> unit & 1 == 1) {
                        assert!(cached[leaf * 64 + unit]);
                        resident[leaf * 64 + unit] = false;
                    }
                    runs.cool(leaf as u64);
                }
            }
        }
    }
}
