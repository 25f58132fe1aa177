//! The instructions that one small job takes, in a build with Cargo's default release profile.
//!
//! `cargo bench -p benches --bench instructions --profile release` needs valgrind.
//! Both sides are built as a user's program is, with no LTO. One thread sends 500 jobs, and then receives
//! and checks them. The count is the difference between a long run and a short one. It moves by about 30
//! with the machine's load, since a sender checks for dead receivers by the clock.

mod bursts;
#[path = "../job.rs"]
mod job;

use std::cell::Cell;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use job::Job;
use pickling_queue::{PicklingQueue, Transport};

/// Two thirds of what the first release takes.
const TARGET: f64 = 2_665.0;
const ROUNDS: usize = 9;

fn on_the_ring(count: u64) {
    let queue = PicklingQueue::<Job>::builder().transport(Transport::Ring).capacity(1024);
    let (sender, receiver) = queue.build().unwrap().split();
    bursts::pass(
        count,
        |id| sender.send(Job::new(id)).unwrap(),
        || receiver.recv().unwrap().check(),
    );
}

/// The floor: each side makes a job and drops it, and nothing passes between them.
fn with_no_queue(count: u64) {
    let next = Cell::new(0);
    let receive = || Job::new(next.replace(next.get() + 1)).check();
    bursts::pass(count, |id| drop(black_box(Job::new(id))), receive);
}

fn output_of(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn build_iceoryx2() -> PathBuf {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/../iceoryx2");
    output_of(
        Command::new(env!("CARGO"))
            .args(["build", "--quiet", "--release", "--locked", "--bin", "jobs", "--manifest-path"])
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/iceoryx2/Cargo.toml"))
            .args(["--target-dir", folder]),
    );
    Path::new(folder).join("release/jobs")
}

/// The difference between a long run and a short one leaves out starting and ending.
fn instructions(program: &Path, mode: &str) -> f64 {
    const COUNTS: [u64; 2] = [10_000, 110_000];
    let [short, long] = COUNTS.map(|count| {
        let report = tempfile::NamedTempFile::new().unwrap();
        output_of(
            Command::new("valgrind")
                .args(["--quiet", "--tool=callgrind"])
                .arg(format!("--callgrind-out-file={}", report.path().display()))
                .arg(program)
                .args([mode, &count.to_string()]),
        );
        let report = std::fs::read_to_string(report).unwrap();
        let total = report.lines().find_map(|line| line.strip_prefix("totals: "));
        total.unwrap().parse::<f64>().unwrap()
    });
    (long - short) / (COUNTS[1] - COUNTS[0]) as f64
}

fn nanoseconds(program: &Path, mode: &str) -> f64 {
    output_of(Command::new(program).args([mode, "1000000"])).trim().parse().unwrap()
}

fn report() {
    let (ours, peer) = (std::env::current_exe().unwrap(), build_iceoryx2());
    let cases = [
        ("The ring", &ours, "ring"),
        ("iceoryx2, with the job encoded by postcard", &peer, "encoded"),
        ("iceoryx2, with a struct of fixed size in its place", &peer, "fixed"),
        ("The floor: making the job twice, with no queue", &ours, "floor"),
    ];
    let rounds = [(); ROUNDS].map(|()| cases.map(|(_, program, mode)| nanoseconds(program, mode)));
    println!("| Way | Instructions | Nanoseconds (range) | Target | Met |");
    println!("| --- | --- | --- | --- | --- |");
    for (index, (name, program, mode)) in cases.into_iter().enumerate() {
        let mut times = rounds.map(|round| round[index]);
        times.sort_by(f64::total_cmp);
        let [low, median, high] = [0, ROUNDS / 2, ROUNDS - 1].map(|rank| times[rank]);
        let count = instructions(program, mode);
        let met = if count <= TARGET { "yes" } else { "**no**" };
        let verdict = if index == 0 { format!("at most {TARGET} | {met}") } else { "|".into() };
        println!("| {name} | {count:.0} | {median:.0} ({low:.0} to {high:.0}) | {verdict} |");
    }
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["ring", count] => on_the_ring(count.parse().unwrap()),
        ["floor", count] => with_no_queue(count.parse().unwrap()),
        [.., "--bench"] => report(),
        // `cargo test --all-targets` runs this too, unoptimised.
        _ => {}
    }
}
