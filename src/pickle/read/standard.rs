//! Objects of Python's standard library that stand for plain values.

use serde::de::value::{MapDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{self, Deserializer, Visitor};

use super::cursor::{Cursor, ITEM_COST, mismatch};
use super::instances::Wanted;
use super::tape::{Container, Data, Id, Making, Object};
use super::times::Span;
use super::untyped::{Form, fit_for_f32};
use crate::pickle::{Error, ErrorKind, int, scope};

pub(super) enum Plain {
    Text(String),
    Decimal(String),
    /// With the time since 1970.
    Moment(String, Span),
    Span(Span),
    /// The start, the stop and the step, which is not zero.
    Range([i64; 3]),
}

impl<'de> Cursor<'_, 'de> {
    pub(super) fn text_of(&self, id: Id) -> Option<&str> {
        str::from_utf8(self.source.tape.text(self.source.input, id)?).ok()
    }

    /// What `object` stands for, if it is one of these.
    pub(super) fn plain(self, object: &Object) -> Result<Option<Plain>, Error> {
        let (tape, (class, _)) = (self.source.tape, self.source.class_and_args(object));
        Ok(match tape.global(self.source.input, class) {
            Some(("datetime", class)) => self.time(class, object),
            Some(("uuid", "UUID")) => self.uuid(object).map(Plain::Text),
            Some(("decimal", "Decimal")) => {
                let digits = tape.tuple(object.args).and_then(|[digits]| self.text_of(digits));
                self.source.spend(digits.map_or(0, str::len) as u64)?;
                digits.map(|digits| Plain::Decimal(digits.into()))
            }
            Some(("builtins", "range")) => {
                match tape.tuple(object.args).map(|ends: [Id; 3]| ends.map(|id| tape.data(id))) {
                    Some([Data::Int(start), Data::Int(stop), Data::Int(step @ (..=-1 | 1..))]) => {
                        Some(Plain::Range([start, stop, step]))
                    }
                    _ => None,
                }
            }
            _ => self.path(object)?.map(Plain::Text),
        })
    }

    pub(super) fn visit_plain<V: Visitor<'de>>(
        self,
        plain: Plain,
        wanted: Wanted,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let as_map = |names: [&'static str; 2], span: Span| {
            MapDeserializer::new(names.into_iter().zip([span.seconds, span.nanos]))
        };
        match plain {
            _ if wanted != Wanted::Any => {}
            Plain::Text(_) => self.note_form(Form::Text),
            Plain::Decimal(_) => self.note_form(Form::Decimal),
            Plain::Moment(..) => self.note_form(Form::Moment),
            Plain::Span(_) => self.note_form(Form::Span),
            Plain::Range(_) => {}
        }
        match (plain, wanted) {
            (Plain::Range(ends), Wanted::Items | Wanted::Tuple | Wanted::Any) => {
                visit_range(ends, visitor)
            }
            (Plain::Span(span), Wanted::Fields | Wanted::Any) => {
                as_map(["secs", "nanos"], span).deserialize_any(visitor)
            }
            (Plain::Span(Span { seconds, nanos }), Wanted::Tuple) => {
                SeqDeserializer::new([seconds, nanos].into_iter()).deserialize_any(visitor)
            }
            (Plain::Span(span), Wanted::Scalar) => visitor.visit_string(span.to_text()),
            (Plain::Moment(_, span), Wanted::SystemTime) => {
                as_map(["secs_since_epoch", "nanos_since_epoch"], span).deserialize_any(visitor)
            }
            (Plain::Decimal(digits), Wanted::F32 | Wanted::F64) => match digits.parse::<f64>() {
                Ok(value) if wanted == Wanted::F32 && value.is_finite() => {
                    visitor.visit_f64(fit_for_f32(value)?)
                }
                Ok(value) if !value.is_infinite() || digits.ends_with("Infinity") => {
                    visitor.visit_f64(value)
                }
                _ => Err(de::Error::invalid_value(de::Unexpected::Other(&digits), &visitor)),
            },
            (
                Plain::Text(text) | Plain::Decimal(text) | Plain::Moment(text, _),
                Wanted::Scalar | Wanted::Any,
            ) => visitor.visit_str(&text).map_err(|error: Error| {
                error.with_advice(format_args!("{} reads as {text:?}", self.describe()))
            }),
            _ => self.refuse(wanted, visitor),
        }
    }

    fn uuid(self, object: &Object) -> Option<String> {
        let tape = self.source.tape;
        let Data::Container(Container::Dict, state) = tape.data(object.state?) else { return None };
        let (key, number) = tape.items(state).zip(tape.items(state).skip(1)).next()?;
        let number = match (self.text_of(key)?, tape.data(number)) {
            ("int", Data::Int(number)) => number.try_into().ok()?,
            ("int", Data::Big(digits)) => int::to_u128(self.source.bytes(digits))?,
            _ => return None,
        };
        let mut text = format!("{number:032x}");
        [20, 16, 12, 8].into_iter().for_each(|place| text.insert(place, '-'));
        Some(text)
    }

    /// The text of a `pathlib` path, which is pickled as its parts.
    fn path(self, object: &Object) -> Result<Option<String>, Error> {
        let tape = self.source.tape;
        let (
            Some((
                "pathlib" | "pathlib._local",
                "Path" | "PosixPath" | "PurePath" | "PurePosixPath",
            )),
            Data::Container(Container::Tuple, parts),
        ) = (tape.global(self.source.input, object.class), tape.data(object.args))
        else {
            return Ok(None);
        };
        let mut path = std::path::PathBuf::new();
        for part in tape.items(parts) {
            let Some(part) = self.text_of(part) else { return Ok(None) };
            self.source.spend(ITEM_COST + part.len() as u64)?;
            path.push(part);
        }
        Ok(path.to_str().map(|text| if text.is_empty() { "." } else { text }.into()))
    }

    /// A member of an `Enum` is pickled as `getattr(class, name)`, or as `class(value)`.
    pub(super) fn visit_member<V: Visitor<'de>>(
        self,
        member: &Object,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let tape = self.source.tape;
        let by_name = tape.global(self.source.input, member.class) == Some(("builtins", "getattr"));
        let word = match (tape.tuple(member.args), tape.tuple(member.args)) {
            _ if member.making != Making::Call || member.state.is_some() => None,
            (Some([_, name]), _) if by_name => self.text_of(name).map(String::from),
            (_, Some([value])) => match tape.data(value) {
                Data::Int(value) => Some(value.to_string()),
                _ => self.text_of(value).map(String::from),
            },
            _ => None,
        };
        let Some(word) = word else { return Err(mismatch(&self.describe(), &visitor)) };
        self.source.spend(word.len() as u64)?;
        // Python spells `DARK_RED` what Rust spells `DarkRed`.
        let plain = |name: &str| name.replace('_', "").to_lowercase();
        let alike = Vec::from_iter(variants.iter().filter(|it| plain(it) == plain(&word)));
        match alike[..] {
            [variant] => visitor.visit_enum(StrDeserializer::new(variant)),
            [] if word.parse::<i64>().is_ok() => Err(de::Error::custom(format_args!(
                "{} has only its value, {word}; give the variant #[serde(alias = \"{word}\")]",
                self.describe()
            ))),
            _ => visitor.visit_enum(StrDeserializer::new(&word)),
        }
    }
}

fn visit_range<'de, V: Visitor<'de>>(ends: [i64; 3], visitor: V) -> Result<V::Value, Error> {
    let [start, stop, step] = ends.map(i128::from);
    let len = ((stop - start + step - step.signum()) / step).max(0) as u64;
    scope::spend(len.saturating_mul(ITEM_COST)).map_err(|_| {
        let advice = "raise Decoder::max_expansion or Loader::max_size";
        Error::new(
            ErrorKind::Limit,
            format_args!("a range of {len} numbers passes the limit; {advice}"),
        )
    })?;
    let numbers = (0..len as usize).map(|place| (start + place as i128 * step) as i64);
    SeqDeserializer::new(numbers).deserialize_any(visitor)
}
