//! How much memory a new arena may hold.

use super::MemoryError;
use crate::sys::limits;

pub(crate) fn initial_limit() -> Result<u64, MemoryError> {
    match std::env::var_os("PICKLING_QUEUE_MEMORY_LIMIT").filter(|text| !text.is_empty()) {
        Some(text) => {
            let text = text.to_string_lossy();
            parse_size(&text).ok_or_else(|| MemoryError::BadLimit(text.into_owned()))
        }
        None => Ok(limits::usable_memory()? / 4 * 3),
    }
}

/// Reads a number with an optional unit. All units are powers of 1024.
fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix = unit.strip_suffix('B').unwrap_or(unit);
    let power = match prefix {
        "" => 0,
        "K" | "KI" => 1,
        "M" | "MI" => 2,
        "G" | "GI" => 3,
        "T" | "TI" => 4,
        _ => return None,
    };
    let bytes = number.trim_end().parse::<f64>().ok()? * 1024f64.powi(power);
    (bytes >= 1.0).then_some(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_read_as_people_write_them() {
        assert_eq!(parse_size("4096"), Some(4096));
        assert_eq!(parse_size("512m"), Some(512 << 20));
        assert_eq!(parse_size(" 2 GiB\n"), Some(2 << 30));
        assert_eq!(parse_size("1.5GB"), Some(3 << 29));
        for bad in ["lots", "-1G", "0", "1X", "G", "1,5G"] {
            assert_eq!(parse_size(bad), None, "{bad}");
        }
    }
}
