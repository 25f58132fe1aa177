//! A place on a tape, and the limits on walking it.

use serde::de::{self, Deserialize, DeserializeSeed, Unexpected, Visitor};

use super::instances::Wanted;
use super::tape::{Chain, Container, Data, Id, Object, Span, Tape};
use super::untyped::Untyped;
use crate::pickle::limits::Limits;
use crate::pickle::{Buffer, Error, MAX_DEPTH, int, scope};

/// What one item counts for, against the limit on expansion.
pub(in crate::pickle) const ITEM_COST: u64 = 16;

/// Options and newtypes use no input, so a type made of them alone could recurse without end.
const MAX_WRAPPERS: u8 = 64;

/// A tape, and the bytes that it points into.
pub(in crate::pickle) struct Source<'t, 'de> {
    pub tape: &'t Tape,
    pub input: &'de [u8],
    pub buffers: &'de [Buffer],
    pub limits: &'t Limits,
    pub(super) untyped: Untyped,
}

impl<'t, 'de> Source<'t, 'de> {
    #[inline]
    pub(in crate::pickle) fn new(
        tape: &'t Tape,
        input: &'de [u8],
        buffers: &'de [Buffer],
        limits: &'t Limits,
    ) -> Self {
        Self { tape, input, buffers, limits, untyped: Untyped::default() }
    }

    #[inline]
    pub(in crate::pickle) fn deserialize<T: Deserialize<'de>>(&self, root: Id) -> Result<T, Error> {
        Cursor { source: self, id: root, depth: 0, wrappers: 0, somes: 0 }.read_all()
    }

    /// The bytes, if they outlive the tape.
    #[inline]
    fn lasting(&self, span: Span) -> Option<&'de [u8]> {
        match span {
            Span::Input(extent) => Some(&self.input[extent.start..extent.end]),
            Span::Buffer(index) => Some(&self.buffers[index as usize]),
            // A value has no pickle, and is read with the scratch space as its input.
            Span::Scratch(extent) if std::ptr::eq(self.input, self.tape.scratch()) => {
                Some(&self.input[extent.start..extent.end])
            }
            Span::Scratch(_) => None,
        }
    }

    #[inline]
    pub(in crate::pickle) fn bytes(&self, span: Span) -> &[u8] {
        match span {
            Span::Scratch(extent) => &self.tape.scratch[extent.start..extent.end],
            _ => self.lasting(span).unwrap_or_default(),
        }
    }

    #[inline]
    pub(in crate::pickle) fn spend(&self, bytes: u64) -> Result<(), Error> {
        if self.tape.has_refs { scope::spend(bytes) } else { Ok(()) }
    }

    /// The class of an object, and its arguments. Protocols 0 and 1 hide both in a helper's call.
    pub(super) fn class_and_args(&self, object: &Object) -> (Id, Option<Id>) {
        let helper =
            self.tape.global(self.input, object.class) == Some(("copyreg", "_reconstructor"));
        match self.tape.tuple(object.args).filter(|_| helper) {
            Some([class, _, base]) => match self.tape.data(base) {
                Data::None(_) => (class, None),
                Data::Container(Container::Tuple, _) => (class, Some(base)),
                _ => (object.class, Some(object.args)),
            },
            None => (object.class, Some(object.args)),
        }
    }

    pub(super) fn name(&self, id: Id) -> Option<String> {
        self.tape.global(self.input, id).map(|(module, name)| format!("{module}.{name}"))
    }
}

/// A node, and how deep it lies.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'t, 'de> {
    pub source: &'t Source<'t, 'de>,
    /// Never a reference.
    pub id: Id,
    pub depth: u16,
    /// The options and newtypes already opened at this node.
    wrappers: u8,
    /// How many of those were options.
    pub somes: u8,
}

impl<'t, 'de> Cursor<'t, 'de> {
    /// Reads the node `id`, which lies at this cursor's depth.
    #[inline]
    pub(super) fn read<S: DeserializeSeed<'de>>(self, id: Id, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.at(id)).map_err(|error| self.place(id, error))
    }

    #[cold]
    pub(super) fn place(self, id: Id, error: Error) -> Error {
        self.at(id).with_suspects(error).at(self.source.tape.nodes[id as usize].at)
    }

    #[inline]
    pub(super) fn at(self, id: Id) -> Self {
        Self { id: self.source.tape.resolve(id), wrappers: 0, somes: 0, ..self }
    }

    /// A cursor for the `items` inside this node.
    #[inline]
    pub(super) fn inside(self, items: u32) -> Result<Self, Error> {
        if usize::from(self.depth) >= MAX_DEPTH {
            return Err(Error::too_deep());
        }
        self.source.spend(u64::from(items) * ITEM_COST)?;
        Ok(Self { depth: self.depth + 1, ..self })
    }

    #[inline]
    pub(super) fn unwrapped(self) -> Result<Self, Error> {
        if self.wrappers >= MAX_WRAPPERS {
            return Err(Error::data("options and newtypes nest without end"));
        }
        Ok(Self { wrappers: self.wrappers + 1, ..self })
    }

    #[inline]
    pub(super) fn some(self) -> Result<Self, Error> {
        Ok(Self { somes: self.somes + 1, ..self.unwrapped()? })
    }

    #[inline]
    pub(super) fn data(self) -> &'t Data {
        &self.source.tape.nodes[self.id as usize].data
    }

    pub(super) fn object(self) -> Option<&'t Object> {
        let Data::Object(index) = *self.data() else { return None };
        Some(&self.source.tape.objects[index as usize])
    }

    #[inline]
    pub(super) fn visit_bytes<V: Visitor<'de>>(
        self,
        span: Span,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.source.lasting(span) {
            Some(bytes) => visitor.visit_borrowed_bytes(bytes),
            None => visitor.visit_bytes(self.source.bytes(span)),
        }
    }

    #[inline]
    fn visit_text<V: Visitor<'de>>(self, span: Span, visitor: V) -> Result<V::Value, Error> {
        let invalid = |_| Error::data("text has a lone surrogate or is not UTF-8");
        match self.source.lasting(span) {
            Some(bytes) => visitor.visit_borrowed_str(str::from_utf8(bytes).map_err(invalid)?),
            None => visitor.visit_str(str::from_utf8(self.source.bytes(span)).map_err(invalid)?),
        }
    }

    #[inline]
    pub(super) fn charged(self, span: Span) -> Result<Span, Error> {
        if self.source.tape.has_refs {
            scope::spend(self.source.bytes(span).len() as u64)?;
        }
        Ok(span)
    }

    /// Visits anything that holds no other values.
    #[inline]
    pub(super) fn visit_leaf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Int(value) => match u64::try_from(value) {
                Ok(value) => visitor.visit_u64(value),
                Err(_) => visitor.visit_i64(value),
            },
            Data::Float(value) => visitor.visit_f64(value),
            Data::Bool(value) => visitor.visit_bool(value),
            Data::Str(span) => self.visit_text(self.charged(span)?, visitor),
            _ => self.visit_rare_leaf(visitor),
        }
    }

    #[inline(never)]
    fn visit_rare_leaf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::None(somes) if somes > self.somes.into() => visitor.visit_some(self.some()?),
            Data::None(_) => visitor.visit_unit(),
            Data::Legacy(span) if str::from_utf8(self.source.bytes(span)).is_ok() => {
                self.visit_text(self.charged(span)?, visitor)
            }
            Data::Legacy(span) | Data::Bytes(span) | Data::ByteArray(span) => {
                self.visit_bytes(self.charged(span)?, visitor)
            }
            Data::Big(span) => {
                let bytes = self.source.bytes(self.charged(span)?);
                match (int::to_u128(bytes), int::to_i128(bytes)) {
                    (Some(value), _) if value <= u64::MAX.into() => visitor.visit_u64(value as u64),
                    (Some(value), _) => visitor.visit_u128(value),
                    (_, Some(value)) => visitor.visit_i128(value),
                    _ => Err(mismatch("an integer of over 128 bits", &visitor)),
                }
            }
            Data::Global(..) => {
                let name = self.source.name(self.id).unwrap_or_default();
                self.source.spend(name.len() as u64)?;
                visitor.visit_string(name)
            }
            Data::Object(_) => self.visit_object(Wanted::Scalar, visitor),
            _ => Err(mismatch(&self.describe(), &visitor)),
        }
    }

    /// Lets a visitor that wanted a container say what it makes of this node.
    #[cold]
    pub(super) fn reject<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_leaf(visitor)
    }

    pub(super) fn describe(self) -> String {
        if let Some(kind) = self.array_kind() {
            return kind.into();
        }
        match (*self.data(), self.object()) {
            (_, Some(object)) => match self.source.name(self.source.class_and_args(object).0) {
                Some(name) => format!("object `{name}`"),
                None => "object".into(),
            },
            (Data::Container(container, _), _) => format!("{container:?}").to_lowercase(),
            (Data::Persistent(_), _) => "persistent id".into(),
            (Data::Float(value), _) => format!("{value:e}"),
            (Data::Bytes(_) | Data::ByteArray(_), _) => "bytes".into(),
            _ => "scalar".into(),
        }
    }

    /// How Python would write this node as a key.
    #[cold]
    pub(super) fn as_key(self) -> String {
        match *self.data() {
            Data::Int(value) => value.to_string(),
            Data::Str(span) | Data::Legacy(span) | Data::Bytes(span) => {
                let bytes = self.source.bytes(span);
                format!("{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(80)]))
            }
            _ => "...".into(),
        }
    }

    /// Whether a tuple is how a dict is written inside a key: pairs that start with field names.
    pub(super) fn is_struct_as_pairs(self, chain: Chain, fields: &[&str]) -> bool {
        let (tape, input) = (self.source.tape, self.source.input);
        let is_field = |name: &[u8]| fields.iter().any(|field| field.as_bytes() == name);
        let key = |pair| tape.tuple(pair).and_then(|[key, _]| tape.text(input, key));
        tape.items(chain).all(|pair| key(pair).is_some_and(is_field))
    }
}

#[cold]
pub(super) fn mismatch(found: &str, expected: &dyn de::Expected) -> Error {
    de::Error::invalid_type(Unexpected::Other(found), expected)
}
