//! The objects of Python's `datetime`, in the forms that Rust's types for them are read from.

use std::fmt::Write;

use super::cursor::Cursor;
use super::standard::Plain;
use super::tape::{Container, Data, Id, Object};

const MICROS: i64 = 1_000_000;
const DAY: i64 = 86_400;

/// A length of time.
#[derive(Clone, Copy)]
pub(super) struct Span {
    /// Rounded down.
    pub seconds: i64,
    pub nanos: i64,
}

impl Span {
    /// `micros` may be negative, or more than a second's.
    fn new(seconds: i64, micros: i64) -> Option<Self> {
        let seconds = seconds.checked_add(micros.div_euclid(MICROS))?;
        Some(Self { seconds, nanos: micros.rem_euclid(MICROS) * 1000 })
    }

    /// As in ISO 8601.
    pub(super) fn to_text(self) -> String {
        let nanos = i128::from(self.seconds) * 1_000_000_000 + i128::from(self.nanos);
        let (sign, micros) = (if nanos < 0 { "-" } else { "" }, nanos.abs() / 1000);
        format!("{sign}PT{}.{:06}S", micros / 1_000_000, micros % 1_000_000)
    }
}

enum Zone<'a> {
    None,
    /// In seconds east of Greenwich.
    Offset(i64),
    /// Only a database of zones knows its offset.
    Named(&'a str),
}

impl Cursor<'_, '_> {
    /// Nothing if `object`, whose class has this name in `datetime`, is not one that is known.
    pub(super) fn time(self, class: &str, object: &Object) -> Option<Plain> {
        if class == "timedelta" {
            return self.span(object).map(Plain::Span);
        }
        let tape = self.source.tape;
        let (fields, zone) = match (tape.tuple(object.args), tape.tuple(object.args)) {
            (Some([fields]), _) => (fields, Zone::None),
            (_, Some([fields, zone])) => (fields, self.zone(zone)?),
            _ => return None,
        };
        let (Data::Bytes(fields) | Data::Legacy(fields)) = tape.data(fields) else { return None };
        let (date, time) = match (class, self.source.bytes(fields)) {
            ("date", date) => (Some(date), None),
            ("time", time) => (None, Some(time)),
            ("datetime", both) => both.split_at_checked(4).map(|(a, b)| (Some(a), Some(b)))?,
            _ => return None,
        };

        // The first bit of the month, or else of the hour, marks a local time that comes again.
        let (mut text, mut is_repeat, mut seconds, mut micros) = (String::new(), false, 0, 0);
        if let Some(date) = date {
            let [high, low, month, day] = <[u8; 4]>::try_from(date).ok()?.map(i64::from);
            let (year, is_marked, month) = (high << 8 | low, month >= 128, month % 128);
            write!(text, "{year:04}-{month:02}-{day:02}").ok()?;
            (is_repeat, seconds) = (is_marked, days_since_1970(year, month, day) * DAY);
            text.extend(time.map(|_| 'T'));
        }
        if let Some(time) = time {
            let [hour, minute, second, a, b, c] = <[u8; 6]>::try_from(time).ok()?.map(i64::from);
            (is_repeat, micros) = (is_repeat || hour >= 128, a << 16 | b << 8 | c);
            seconds += hour % 128 * 3600 + minute * 60 + second;
            write!(text, "{:02}:{minute:02}:{second:02}", hour % 128).ok()?;
            text.extend((micros > 0).then(|| format!(".{micros:06}")));
        }
        match zone {
            Zone::None => Some(Plain::Text(text)),
            Zone::Named(name) => (!is_repeat).then(|| Plain::Text(format!("{text}[{name}]"))),
            Zone::Offset(offset) => {
                let (sign, size) = (if offset < 0 { '-' } else { '+' }, offset.abs());
                write!(text, "{sign}{:02}:{:02}", size / 3600, size / 60 % 60).ok()?;
                text.extend((size % 60 > 0).then(|| format!(":{:02}", size % 60)));
                Some(match date {
                    Some(_) => Plain::Moment(text, Span::new(seconds - offset, micros)?),
                    None => Plain::Text(text),
                })
            }
        }
    }

    fn span(self, timedelta: &Object) -> Option<Span> {
        let tape = self.source.tape;
        let [Data::Int(days), Data::Int(seconds), Data::Int(micros)] =
            tape.tuple(timedelta.args)?.map(|id| tape.data(id))
        else {
            return None;
        };
        Span::new(days.checked_mul(DAY)?.checked_add(seconds)?, micros)
    }

    fn zone(&self, id: Id) -> Option<Zone<'_>> {
        /// No name in the database comes near this.
        const LONGEST_NAME: usize = 128;

        let (tape, input, zone) = (self.source.tape, self.source.input, self.at(id).object()?);
        let Data::Container(Container::Tuple, args) = tape.data(zone.args) else { return None };
        let argument = |place| tape.items(args).nth(place);
        let offset = match tape.global(input, zone.class) {
            Some(("pytz", "_UTC") | ("dateutil.tz.tz", "tzutc")) => 0,
            Some(("datetime", "timezone")) => {
                self.span(self.at(argument(0)?).object()?).filter(|it| it.nanos == 0)?.seconds
            }
            Some(("pytz", "_p")) => match tape.data(argument(1)?) {
                Data::Int(offset) => offset,
                _ => return None,
            },
            Some(_) => return None,
            // The zone is made by `getattr(ZoneInfo, "_unpickle")`.
            None => {
                let [class, _] = tape.tuple(self.at(zone.class).object()?.args)?;
                let name = self.text_of(argument(0)?).filter(|it| it.len() <= LONGEST_NAME);
                match (tape.global(input, class)?, name?) {
                    (("zoneinfo", "ZoneInfo"), "UTC" | "Etc/UTC") => 0,
                    (("zoneinfo", "ZoneInfo"), name) => return Some(Zone::Named(name)),
                    _ => return None,
                }
            }
        };
        (-DAY < offset && offset < DAY).then_some(Zone::Offset(offset))
    }
}

fn days_since_1970(year: i64, month: i64, day: i64) -> i64 {
    // In a year that starts with March, a leap day comes last, and each five months have 153 days.
    let (year, month) = if month < 3 { (year - 1, month + 9) } else { (year, month - 3) };
    let leap_days = year / 4 - year / 100 + year / 400;
    365 * year + leap_days + (153 * month + 2) / 5 + day - 719_469
}
