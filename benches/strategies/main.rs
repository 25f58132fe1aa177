//! Ways to dump and load, beside serde-pickle, CPython and joblib.
//!
//! Every round trip is verified, in new files that stay in the page cache. A row with a target is the median
//! of five rounds. Any other cell is one run, and may be off by a factor of several.

#[path = "../peers/table.rs"]
#[allow(dead_code, reason = "it is shared with the other benchmark")]
mod table;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use pickling_queue::Tensor;
use pickling_queue::formats::{Compression, Format, Loader, Saver};
use serde::Serialize;
use serde::de::DeserializeOwned;
use table::figure;

const ROUNDS: usize = 5;
const COMPRESSORS: [(&str, Compression); 7] = {
    use Compression::*;
    [
        ("none", None),
        ("zlib", Zlib),
        ("gzip", Gzip),
        ("bz2", Bz2),
        ("xz", Xz),
        ("lzma", Lzma),
        ("lz4", Lz4),
    ]
};

/// Milliseconds to dump, milliseconds to load, and megabytes.
type Cost = [f64; 3];

struct Python(Child, BufReader<ChildStdout>);

impl Python {
    fn start(folder: &Path) -> Self {
        let mut command =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../target/venv/bin/python"));
        command
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../python/benches/strategies.py"))
            .arg(folder);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.expect("run scripts/test first");
        let answers = BufReader::new(child.stdout.take().unwrap());
        Self(child, answers)
    }

    fn ask<T: DeserializeOwned>(&mut self, words: &[&str]) -> T {
        writeln!(self.0.stdin.as_mut().unwrap(), "{}", words.join(",")).unwrap();
        serde_json::from_str(&(&mut self.1).lines().next().unwrap().unwrap()).unwrap()
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64() * 1e3)
}

/// glibc puts off most of the work until the next large allocation, which must not be a timed one.
fn free<T>(value: T) {
    drop(value);
    drop(std::hint::black_box(Vec::<u8>::with_capacity(1 << 16)));
}

/// What filling the map costs with no pickle at all, as serde fills it.
fn floor(python: &mut Python) -> String {
    let keys = Vec::from_iter((0..1_000_000u64).map(|n| n.to_string()));
    let mut round = |_| {
        let mut map = HashMap::new();
        let ((), filling) = timed(|| keys.iter().for_each(|key| _ = map.insert(key.clone(), 0u64)));
        free(map);
        [filling, python.ask::<Cost>(&["round_trip", "dict", "none", "none", "CPython"])[1]]
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(&mut round));
    let [ours, theirs] = [0, 1].map(|side| figure(median(rounds.iter().map(|r| r[side]))));
    let ratio = figure(median(rounds.iter().map(|[ours, theirs]| theirs / ours)));
    format!(
        "| Filling the `HashMap`, with no pickle | {ours} ms | CPython's load: {theirs} ms | {ratio}x | | |"
    )
}

/// One round trip, verified. `dump` gives the bytes, unless they are at `path`.
fn round_trip<T: PartialEq>(
    (value, path): (&T, &Path),
    dump: impl FnOnce() -> Option<Vec<u8>>,
    load: impl FnOnce(Option<&[u8]>) -> T,
) -> Cost {
    let (bytes, dumping) = timed(dump);
    let (loaded, loading) = timed(|| load(bytes.as_deref()));
    assert!(loaded == *value);
    let size = bytes.map_or_else(|| path.metadata().unwrap().len(), |bytes| bytes.len() as u64);
    let _ = std::fs::remove_file(path);
    free(loaded);
    [dumping, loading, size as f64 / 1e6]
}

fn ours<T: Data>(value: &T, path: &Path, saver: Saver, buffering: &str) -> Cost {
    let dump = || {
        let mut bytes = Vec::new();
        match buffering {
            "none" => saver.save(path, value),
            "buffered" => saver.save_to(BufWriter::new(File::create(path).unwrap()), value),
            _ => saver.save_to(&mut bytes, value),
        }
        .unwrap();
        (buffering == "memory").then_some(bytes)
    };
    round_trip((value, path), dump, |bytes| {
        match bytes {
            Some(bytes) => Loader::new().load_bytes(bytes),
            None if buffering == "none" => Loader::new().load(path),
            None => Loader::new().load_from(BufReader::new(File::open(path).unwrap())),
        }
        .unwrap()
    })
}

fn theirs<T: Data>(value: &T, path: &Path, buffering: &str) -> Cost {
    let (create, options) = (|| File::create(path).unwrap(), Default::default);
    let dump = || {
        let mut bytes = Vec::new();
        match buffering {
            "none" => serde_pickle::to_writer(&mut create(), value, options()),
            "buffered" => serde_pickle::to_writer(&mut BufWriter::new(create()), value, options()),
            _ => serde_pickle::to_writer(&mut bytes, value, options()),
        }
        .unwrap();
        (buffering == "memory").then_some(bytes)
    };
    round_trip((value, path), dump, |bytes| {
        match bytes {
            Some(bytes) => serde_pickle::from_slice(bytes, Default::default()),
            // It always buffers what it reads.
            None => serde_pickle::from_reader(File::open(path).unwrap(), Default::default()),
        }
        .unwrap()
    })
}

trait Data: Serialize + DeserializeOwned + PartialEq {}
impl<T: Serialize + DeserializeOwned + PartialEq> Data for T {}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

struct Bench<'a> {
    python: Python,
    folder: &'a Path,
    /// Whether to leave out all but the rows that have a target.
    is_brief: bool,
    targets: Vec<String>,
}

impl Bench<'_> {
    /// `plain` is the same data as serde-pickle can have it.
    fn measure(&mut self, data: &str, value: &impl Data, plain: &impl Data, peer: &str) {
        let (path, format) = (
            self.folder.join("rust"),
            if peer == "joblib" { Format::Joblib } else { Format::Pickle },
        );
        let buffered = ["buffered", "memory"].map(|buffering| (COMPRESSORS[0], buffering));
        let ways = COMPRESSORS.map(|compressor| (compressor, "none")).into_iter().chain(buffered);
        for ((compressor, compression), buffering) in ways {
            let goal = match (peer, compressor, buffering) {
                ("CPython", "none", "none") | ("joblib", "zlib" | "gzip", _) => Some(2.0),
                ("joblib", "none", "none") => Some(1.0),
                _ if self.is_brief => continue,
                _ => None,
            };
            let saver = Saver::new().format(format).compression(compression);
            let mut run = |pickler: &str| match pickler {
                "ours" => ours(value, &path, saver, buffering),
                "serde-pickle" => theirs(plain, &path, buffering),
                _ => self.python.ask(&["round_trip", data, compressor, buffering, pickler]),
            };
            let rounds =
                Vec::from_iter((0..goal.map_or(1, |_| ROUNDS)).map(|_| [run("ours"), run(peer)]));
            let cells = ["ours", "serde-pickle", "CPython", "joblib"].map(|pickler| {
                let cost = match ["ours", peer].iter().position(|&side| side == pickler) {
                    Some(side) => {
                        [0, 1, 2].map(|part| median(rounds.iter().map(|r| r[side][part])))
                    }
                    None if self.is_brief || compressor != "none" => return String::new(),
                    None => run(pickler),
                };
                cost.map(figure).join(" / ")
            });
            println!("| {data} | {compressor} | {buffering} | {} |", cells.join(" | "));
            if let Some(goal) = goal {
                let [dump, load, size] =
                    [0, 1, 2].map(|part| median(rounds.iter().map(|r| r[1][part] / r[0][part])));
                let both = median(rounds.iter().map(|[a, b]| (b[0] + b[1]) / (a[0] + a[1])));
                let met = match () {
                    _ if compressor != "none" && size < 1.0 / 1.05 => "**no**",
                    _ if dump.min(load) >= goal => "yes",
                    _ if both >= goal => "**only together**",
                    _ => "**no**",
                };
                let ratios =
                    [dump, load, both, size.recip()].map(|ratio| figure(ratio) + "x").join(" | ");
                self.targets.push(format!(
                    "| {data}, {compressor} | {peer} | {ratios} | {goal}x | {met} |"
                ));
            }
        }
    }
}

fn main() {
    let (folder, items) = (tempfile::tempdir().unwrap(), 0..1_000_000u64);
    let is_brief = std::env::args().any(|word| word == "targets");
    let mut bench = Bench {
        python: Python::start(folder.path()),
        folder: folder.path(),
        is_brief,
        targets: Vec::new(),
    };
    println!("| Data | Compressor | Buffering | Ours | serde-pickle | CPython | joblib |");
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    let dict: HashMap<_, _> = items.clone().map(|n| (n.to_string(), n)).collect();
    bench.measure("dict", &dict, &dict, "CPython");
    let list = Vec::from_iter(items);
    bench.measure("list", &list, &list, "CPython");
    for data in ["random", "half ones", "all ones"] {
        let array: Tensor =
            pickling_queue::load(bench.python.ask::<String>(&["export", data])).unwrap();
        let bytes = serde_bytes::ByteBuf::from(array.as_bytes().unwrap());
        bench.measure(data, &array, &bytes, "joblib");
    }
    println!("\n| Work | Peer | Dump | Load | Both | Size | Target | Met |");
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |\n{}", bench.targets.join("\n"));
    println!(
        "\n| Work | Ours | Compared with | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |"
    );
    println!("{}", floor(&mut bench.python));
    for work in ["checkpoint", "fingerprint"] {
        println!("{}", bench.python.ask::<Vec<String>>(&[work]).join("\n"));
    }
}
