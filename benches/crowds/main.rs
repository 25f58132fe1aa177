//! Many writers and readers on one queue, against one of each, and how often they meet on a lock.
//!
//! `cargo bench -p benches --bench crowds [WORD ...]` runs the rows whose names hold one of the words, or all.
//! The targets apply from 16 cores on. Writers copy each tensor in, and readers sum all of it.

mod floor;
mod stream;

use stream::{Load, Shape};

const ROUNDS: usize = 7;
const CORES_FOR_TARGETS: usize = 16;

/// Each load, with what 8 writers and 8 readers should reach, as a multiple of one of each.
const LOADS: [(&str, Load, f64); 3] = [
    ("Small jobs", Load::Jobs, 1.0),
    ("16 KiB tensors", Load::Tensors(16 << 10), 2.0),
    ("1 MiB tensors", Load::Tensors(1 << 20), 4.0),
];

const CROWDS: [(u64, u64); 4] = [(2, 2), (8, 8), (14, 1), (1, 14)];

/// The lowest, the median and the highest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}

fn row(name: &str, shape: Shape, target: Option<f64>) -> String {
    let pair = Shape { writers: 1, readers: 1, ..shape };
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| (stream::run(shape), stream::run(pair))));
    let [low, ratio, high] = spread(rounds.iter().map(|(crowd, pair)| crowd.rate / pair.rate));
    let rate = spread(rounds.iter().map(|(crowd, _)| crowd.rate / 1e3))[1];
    let pair_rate = spread(rounds.iter().map(|(_, pair)| pair.rate / 1e3))[1];
    let locks = [0, 1, 2, 3].map(|lock| spread(rounds.iter().map(|(it, _)| it.locks[lock]))[1]);
    let locks = locks.map(|count| format!("{count:.2}")).join(" | ");
    let met = |target| if ratio >= target { "met" } else { "**missed**" };
    let target = target.map_or(String::new(), |target| format!("{target}x, {}", met(target)));
    format!(
        "| {name} | {rate:.1} | {pair_rate:.1} | {ratio:.2}x ({low:.2} to {high:.2}) | {target} | {locks} |"
    )
}

fn main() {
    pickling_queue::init();
    let (flags, words): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|arg| arg.starts_with('-'));
    if !flags.iter().any(|flag| flag == "--bench") {
        return; // `cargo test --all-targets` runs this too, unoptimised.
    }
    let is_picked = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    let cores = std::thread::available_parallelism().unwrap().get();
    println!(
        "{cores} cores. Rates are thousands a second, and lock counts are for 1,000 messages.\n"
    );
    println!(
        "| Work | Rate | 1 to 1 | Ratio (range) | Target | Write lock waits | Read lock waits \
         | Arena lock waits | Blocks made under it |"
    );
    println!("{}|", "| --- ".repeat(9));
    for (load_name, load, target) in LOADS {
        for (writers, readers) in CROWDS {
            let name = format!("{load_name}, {writers} to {readers}");
            let has_target = (writers, readers) == (8, 8) && cores >= CORES_FOR_TARGETS;
            if is_picked(&name) {
                let shape = Shape { load, writers, readers, capacity: load.usual_capacity() };
                println!("{}", row(&name, shape, has_target.then_some(target)));
            }
        }
    }
    let name = "1 MiB tensors, 2 to 2, capacity 2";
    if is_picked(name) {
        let shape = Shape { load: Load::Tensors(1 << 20), writers: 2, readers: 2, capacity: 2 };
        println!("{}", row(name, shape, None));
    }
    if is_picked("floor") {
        let rounds = (0..ROUNDS).map(|_| floor::rate(1 << 20, 34) / floor::rate(1 << 20, 2));
        let [low, ratio, high] = spread(rounds);
        println!(
            "\nThe floor: with no queue, filling and then summing 34 buffers of 1 MiB runs at \
             {ratio:.2}x ({low:.2} to {high:.2}) the rate of doing so with 2."
        );
    }
}
