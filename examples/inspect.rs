//! Prints files as trees, with the dtype and shape of each array. It runs no code from them.
//!
//! `cargo run --features files --example inspect -- model.pt`

use std::io::{self, Write};
use std::process::ExitCode;

use pickling_queue::Tensor;
use pickling_queue::pickle::{self, Kind, Value};

/// How many parts of one value are shown.
const WIDTH: usize = 1000;

fn main() -> ExitCode {
    let paths = Vec::from_iter(std::env::args_os().skip(1));
    let mut status = ExitCode::SUCCESS;
    if paths.is_empty() {
        eprintln!("usage: inspect FILE...");
        return ExitCode::FAILURE;
    }
    for path in &paths {
        let label = if paths.len() > 1 { format!("{}: ", path.display()) } else { String::new() };
        match pickling_queue::load(path).map(|value| show(&label, &value, 0, &mut Vec::new())) {
            Ok(Ok(())) => {}
            Ok(Err(_closed)) => break,
            Err(error) => {
                eprintln!("{error}");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}

/// `seen` has the values with parts that have been shown, so that a cycle ends.
fn show(label: &str, value: &Value, depth: usize, seen: &mut Vec<Value>) -> io::Result<()> {
    let line = |text: &str| writeln!(io::stdout(), "{:1$}{label}{text}", "", 2 * depth);
    if let Some(text) = leaf(value) {
        return line(&text);
    }
    let kind = value.name().map_or(format!("{:?}", value.kind()).to_lowercase(), String::from);
    let extras =
        [("(args)", value.args()), ("(kwargs)", value.kwargs()), ("(state)", value.state())];
    let extras = extras.into_iter().filter_map(|(name, part)| Some((name.into(), part?)));
    let mut parts = (value.items().enumerate().map(|(place, item)| (place.to_string(), item)))
        .chain(value.entries().map(|(key, item)| (leaf(&key).unwrap_or_else(|| brief(&key)), item)))
        .chain(extras.filter(|(_, part)| *part != Value::tuple::<Value>([])))
        .peekable();
    if parts.peek().is_some() && seen.iter().any(|earlier| earlier.is(value)) {
        return line(&format!("{kind}, as above"));
    }
    seen.push(value.clone());
    line(&kind)?;
    for (name, part) in parts.by_ref().take(WIDTH) {
        show(&format!("{name}: "), &part, depth + 1, seen)?;
    }
    match parts.count() {
        0 => Ok(()),
        more => writeln!(io::stdout(), "{:1$}and {more} more", "", 2 * depth + 2),
    }
}

fn leaf(value: &Value) -> Option<String> {
    match value.kind() {
        Kind::Object => {
            let is_array =
                ["numpy", "torch", "pickling_queue"].contains(&value.name()?.split('.').next()?);
            let tensor: Tensor = is_array.then(|| pickle::from_value(value.clone()).ok())??;
            Some(format!("{} {:?}", tensor.dtype(), tensor.shape()))
        }
        Kind::List | Kind::Tuple | Kind::Set | Kind::FrozenSet | Kind::Dict => None,
        Kind::Bytes | Kind::ByteArray => Some(format!("{} bytes", value.as_bytes()?.len())),
        _ => Some(brief(value)),
    }
}

fn brief(value: &Value) -> String {
    let text = format!("{value:?}");
    text.char_indices().nth(200).map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
}
