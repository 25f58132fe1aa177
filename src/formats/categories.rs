//! `.categories`: a CSV in which each row is one name or several.

use encoding_rs::UTF_8;

use super::env::Env;
use super::error::{Result, error};
use crate::pickle::Value;

/// A name that stands alone takes about as much memory as this many values of a pickle.
const NAME_STEPS: usize = 6;

/// A list with a string for each row of one name, and a tuple for each row of several.
pub(super) fn read(bytes: &[u8], env: &Env) -> Result<Value> {
    // A byte-order mark takes the place of UTF-8.
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        return Err(error!(Damaged, "it is not text in {}; save it as UTF-8", encoding.name()));
    }

    let (mut rows, text) = (Vec::new(), text.replace("\r\n", "\n").replace('\r', "\n") + "\n");
    let mut reader = csv::ReaderBuilder::new();
    for row in reader.has_headers(false).flexible(true).from_reader(text.as_bytes()).into_records()
    {
        let row = row.map_err(|cause| error!(Damaged, "{cause}"))?;
        env.limits.take_steps(NAME_STEPS * row.len())?;
        if let Some(open) = row.iter().find_map(|name| name.split_once('\n')) {
            return Err(error!(Damaged, "the quote before {:?} is not closed on its line", open.0));
        }
        // Files that were joined end to end have a mark inside. A spreadsheet pads its short rows.
        let mut names: Vec<&str> =
            row.iter().map(|name| name.trim_start_matches('\u{feff}').trim()).collect();
        names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        match names[..] {
            [] => {}
            [name] => rows.push(name.into()),
            _ => rows.push(Value::tuple(names)),
        }
    }
    if rows.is_empty() {
        return Err(error!(Damaged, "it has no categories"));
    }
    Ok(Value::list(rows))
}
