//! The peers that are written in Python, in the environment that `scripts/test` sets up.

use std::process::{Command, Stdio};

pub fn ask(what: &str) -> String {
    let mut python =
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../target/venv/bin/python"));
    python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/../python/benches/for_rust.py"), what]);
    let output = python.stderr(Stdio::inherit()).output().expect("run scripts/test first");
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn figure(what: &str) -> f64 {
    ask(what).parse().unwrap()
}
