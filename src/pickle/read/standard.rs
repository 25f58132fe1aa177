//! Objects of Python's standard library that stand for plain values: ranges, paths and enums.

use serde::de::value::{SeqDeserializer, StrDeserializer};
use serde::de::{self, Deserializer, Visitor};

use super::cursor::{Cursor, ITEM_COST, mismatch};
use super::tape::{Container, Data, Id, Making, Object};
use crate::pickle::{Error, scope};

impl<'de> Cursor<'_, 'de> {
    fn text_of(&self, id: Id) -> Option<&str> {
        str::from_utf8(self.source.tape.text(self.source.input, id)?).ok()
    }

    pub(super) fn visit_range<V: Visitor<'de>>(
        self,
        range: &Object,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let tape = self.source.tape;
        let Some([Data::Int(start), Data::Int(stop), Data::Int(step @ (..=-1 | 1..))]) =
            tape.tuple(range.args).map(|ends: [Id; 3]| ends.map(|id| tape.data(id)))
        else {
            return Err(mismatch("a range beyond 64 bits", &visitor));
        };
        let (start, stop, step) = (i128::from(start), i128::from(stop), i128::from(step));
        let len = ((stop - start + step - step.signum()) / step).max(0) as u64;
        scope::spend(len.saturating_mul(ITEM_COST)).map_err(|_| {
            let advice = "raise Decoder::max_expansion or Loader::max_size";
            Error::new(
                crate::pickle::ErrorKind::Limit,
                format_args!("a range of {len} numbers passes the limit; {advice}"),
            )
        })?;
        let numbers = (0..len as usize).map(|place| (start + place as i128 * step) as i64);
        SeqDeserializer::new(numbers).deserialize_any(visitor)
    }

    /// The text of a `pathlib` path, which is pickled as its parts.
    pub(super) fn path(self, object: &Object) -> Result<Option<String>, Error> {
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
