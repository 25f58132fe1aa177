//! The queue beside its peers and floors, on the same work, in one run.
//!
//! `cargo bench -p benches --bench peers [WORD ...]` runs the rows whose names hold one of the words, or all.
//! A full run also draws `target/peers.svg`. `docs/benchmarks.md` gives the method.

mod chart;
mod codec;
mod conduct;
#[path = "../job.rs"]
mod job;
mod loader;
mod messages;
mod pool;
mod python;
mod table;
mod tensors;

use pickling_queue::Transport::{Pipe, Ring};
use table::Goal::{self, AtLeast, AtMost, Faster};
use table::Row;

fn rows() -> Vec<Row> {
    const MIB: usize = 1 << 20;
    const BATCH: usize = 32 * 3 * 224 * 224 * 4;

    vec![
        Row::new("1 MiB tensors", "GB/s", AtLeast(15.0))
            .case("queue", || tensors::copied(MIB))
            .case("ipc-channel", || tensors::ipc_copied(MIB)),
        Row::new("19 MB tensors", "GB/s", AtLeast(5.0))
            .case("queue", || tensors::copied(BATCH))
            .case("ipc-channel", || tensors::ipc_copied(BATCH)),
        Row::new("19 MB tensors, against the floor", "GB/s", AtLeast(0.6))
            .case("queue", || tensors::copied(BATCH))
            .case("memcpy", || tensors::memcpy(BATCH)),
        Row::new("Sending a shared tensor", "µs", AtMost(1.5))
            .case("1 GiB", || tensors::shared(1 << 30))
            .case("1 MiB", || tensors::shared(MIB)),
        Row::new("Memory over 100,000 tensors", "MiB", AtMost(1.1))
            .case("after 100,000", || in_a_new_program("--memory", 100_000))
            .case("after 10,000", || in_a_new_program("--memory", 10_000)),
        Row::new("Small jobs, pipe", "M/s", AtLeast(2.0))
            .case("pipe", || messages::jobs(Pipe))
            .case("ipc-channel", messages::ipc_jobs),
        Row::new("Small jobs, pipe, against the floor", "M/s", Goal::None)
            .case("pipe", || messages::jobs(Pipe))
            .case("bare pipe", messages::bare_pipe),
        Row::new("Round trip, pipe", "µs", Faster(5.0))
            .case("pipe", || messages::round_trip(Pipe))
            .case("ipc-channel", messages::ipc_round_trip),
        Row::new("Round trip, pipe, against the floor", "µs", Goal::None)
            .case("pipe", || messages::round_trip(Pipe))
            .case("bare pipes, spinning", messages::bare_round_trip),
        Row::new("Decoding a job", "ns", Faster(6.0))
            .case("codec", codec::decode)
            .case("serde-pickle", codec::peer_decode),
        Row::new("Encoding a job", "ns", Faster(1.0))
            .case("codec", codec::encode)
            .case("serde-pickle", codec::peer_encode),
        Row::new("Small jobs, ring", "M/s", AtLeast(10.0))
            .case("ring", || messages::jobs(Ring))
            .case("ipc-channel", messages::ipc_jobs),
        Row::new("64-byte messages, ring", "M/s", AtLeast(2.0))
            .case("ring", messages::payloads)
            .case("iceoryx2", || messages::iceoryx2("rate", 1_000_000) / 1e6),
        Row::new("Round trip, ring", "µs", Faster(1.0))
            .case("ring", || messages::round_trip(Ring))
            .case("iceoryx2", || messages::iceoryx2("round-trip", 200_000)),
        Row::new("Broadcast of 64-byte messages to four subscribers", "M/s", AtLeast(1.0))
            .case("Broadcast", messages::broadcast_payloads)
            .case("iceoryx2", || messages::iceoryx2("broadcast", 500_000) / 1e6),
        Row::new("8 producers and 8 consumers, ring", "M/s", AtLeast(0.5))
            .case("8 to 8", || messages::crowd(8))
            .case("1 to 1", || messages::jobs(Ring)),
        Row::new("Both sides on one core, ring", "M/s", AtLeast(0.5))
            .case("one core", || messages::on_one_core(|| messages::jobs(Ring)))
            .case("two cores", || messages::jobs(Ring)),
        Row::new("Reader's CPU for a message every 5 ms", "µs", AtMost(1.5))
            .case("ring", conduct::trickle)
            .case("bare pipe", || conduct::bare_trickle(false)),
        Row::new("Reader's CPU, against the floor", "µs", Goal::None)
            .case("ring", conduct::trickle)
            .case("bare pipe with poll", || conduct::bare_trickle(true)),
        Row::new("Reader's CPU in an idle second", "µs", AtMost(0.0)).case("ring", conduct::idle),
        Row::new("Moving again after a lock's holder is killed", "ms", AtMost(10.0))
            .case("worst of 10", conduct::recovery),
        Row::new("Tiny jobs through a pool", "k/s", AtLeast(20.0))
            .case("Pool", pool::tiny_jobs)
            .case("procspawn", pool::procspawn_jobs),
        Row::new("Tiny jobs through a pool", "k/s", AtLeast(20.0))
            .case("Pool", pool::tiny_jobs)
            .case("multiprocessing.Pool", || python::figure("pool")),
        Row::new("Loader, 32x3x224x224 floats", "batches/s", AtLeast(6.0))
            .case("DataLoader", loader::floats)
            .case("torch", || python::figure("loader")),
        Row::new("Loader, decoding JPEGs", "batches/s", AtLeast(0.9))
            .case("2 workers", loader::photos)
            .case("2 threads", loader::photos_on_threads),
        Row::new("Loader's memory", "MiB", AtMost(1.1))
            .case("400,000 samples", || in_a_new_program("--loader-memory", 400_000))
            .case("40,000 samples", || in_a_new_program("--loader-memory", 40_000)),
    ]
}

/// Runs a measurement of memory. A worker would share our arena, and all that is cached.
fn in_a_new_program(flag: &str, count: u64) -> f64 {
    let mut fresh = std::process::Command::new(std::env::current_exe().unwrap());
    let output = fresh.args([flag, &count.to_string()]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

fn main() {
    pickling_queue::init();
    procspawn::init();
    let (flags, words): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|arg| arg.starts_with('-'));
    if flags == ["--memory"] {
        return println!("{}", tensors::memory_here(words[0].parse().unwrap()));
    }
    if flags == ["--loader-memory"] {
        return println!("{}", loader::memory_here(words[0].parse().unwrap()));
    }
    if !flags.iter().any(|flag| flag == "--bench") {
        return; // `cargo test --all-targets` runs this too, unoptimised.
    }
    let mut rows = rows();
    rows.retain(|row| words.is_empty() || words.iter().any(|word| row.work.contains(word)));
    table::measure(&mut rows);
    table::print(&rows);
    if words.is_empty() {
        let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers.svg");
        std::fs::write(path, chart::draw(&rows)).unwrap();
    }
}
