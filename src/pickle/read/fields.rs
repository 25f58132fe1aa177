//! An instance's fields, and their names.
//!
//! A pickle has the names of attributes, but not those of a named tuple's values or of the fields of
//! a frozen dataclass with slots. The Python package adds what is missing, in a value that the pickle
//! makes and then drops: `(class, note, ...)`. A *note* is `(NOTE, names, defaults)`.
//!
//! | Part | Is |
//! | --- | --- |
//! | `names` | Those of the values that are pickled by position. `None` if what is pickled is not the object's fields at all |
//! | `defaults` | A dict of the fields that an instance may leave to its class |

use std::collections::HashSet;

use smallvec::SmallVec;

use super::cursor::{Cursor, ITEM_COST};
use super::machine::Machine;
use super::tape::{Chain, Container, Data, Id, Making, Object, Tape};
use crate::pickle::Error;
use crate::pickle::object::NOTE;

impl Machine<'_> {
    /// Keeps the notes in a value that has been dropped, if it has any.
    pub(super) fn take_notes(&mut self, dropped: Id) {
        let tape = &mut *self.tape;
        let Data::Container(Container::Tuple, pairs) = tape.nodes[dropped as usize].data else {
            return;
        };
        let pairs = Vec::from_iter(tape.items(pairs).map(|it| tape.resolve(it)));
        for pair in pairs.chunks_exact(2) {
            let mark = tape.tuple(pair[1]).and_then(|[mark, _, _]| tape.text(self.input, mark));
            if mark == Some(NOTE.as_bytes()) {
                tape.notes.insert(pair[0], pair[1]);
            }
        }
    }
}

impl Tape {
    /// The note on the class of `object`.
    pub(in crate::pickle) fn note_on(&self, object: &Object) -> Option<Id> {
        self.notes.get(&self.resolve(object.class)).copied()
    }
}

/// All that an instance has.
pub(super) struct Fields {
    /// The fields that were pickled by position.
    pub values: Chain,
    /// Whether those are the instance's arguments, as a named tuple's are.
    pub are_arguments: bool,
    pub names: Option<Chain>,
    /// The entries of each dict of attributes.
    pub attributes: SmallVec<[Chain; 2]>,
    defaults: Chain,
}

impl Cursor<'_, '_> {
    /// Nothing unless `object` is an instance. What any other call is given need have nothing to do
    /// with what it makes.
    pub(super) fn fields(self, object: &Object) -> Option<Fields> {
        let tape = self.source.tape;
        let (class, args) = self.source.class_and_args(object);
        let is_new = object.making == Making::New || class != object.class;
        let arguments = match args.map(|args| tape.data(args)) {
            Some(Data::Container(_, arguments)) => arguments,
            _ => Chain::default(),
        };
        let is_call = !is_new && (arguments.len > 0 || object.state.is_none());
        if is_call || object.kwargs.is_some() || self.is_wrapper(class) {
            return None;
        }
        let (values, attributes) = match object.state.map(|it| (self.attributes(it), tape.data(it)))
        {
            None => (arguments, SmallVec::new()),
            Some((Some(attributes), _)) => (arguments, attributes),
            Some((_, Data::Container(Container::List | Container::Tuple, values)))
                if is_new && arguments.len == 0 =>
            {
                (values, SmallVec::new())
            }
            Some(_) => return None,
        };
        let note = tape.note_on(object).and_then(|note| tape.tuple(note));
        let (names, defaults) = match note.map(|parts| parts.map(|it| tape.data(it))) {
            None => (None, Chain::default()),
            Some([_, Data::Container(_, names), Data::Container(Container::Dict, defaults)]) => {
                (Some(names).filter(|names| names.len == values.len), defaults)
            }
            Some(_) => return None,
        };
        Some(Fields { values, are_arguments: arguments.len > 0, names, attributes, defaults })
    }

    /// Each name followed by its value, if all of `fields` have names.
    pub(super) fn by_name(self, fields: &Fields) -> Result<Option<Vec<Id>>, Error> {
        let (tape, input) = (self.source.tape, self.source.input);
        let Some(names) = fields.names.or((fields.values.len == 0).then_some(fields.values)) else {
            return Ok(None);
        };
        let named = tape.items(names).zip(tape.items(fields.values)).flat_map(<[Id; 2]>::from);
        let mut all =
            Vec::from_iter(named.chain(fields.attributes.iter().flat_map(|&it| tape.items(it))));
        if fields.defaults.len > 0 {
            let mut taken = HashSet::new();
            let mut is_new = |key: Id| {
                let name = tape.text(input, key).unwrap_or_default();
                self.source.spend(ITEM_COST + name.len() as u64).map(|()| taken.insert(name))
            };
            all.iter().step_by(2).try_for_each(|&key| is_new(key).map(drop))?;
            for entry in Vec::from_iter(tape.items(fields.defaults)).chunks_exact(2) {
                if is_new(entry[0])? {
                    all.extend(entry);
                }
            }
        }
        Ok(Some(all))
    }

    /// Whether `class` is a collection whose attributes are not its contents.
    fn is_wrapper(self, class: Id) -> bool {
        self.source.tape.global(self.source.input, class).is_some_and(|(module, _)| {
            matches!(
                module.split('.').next(),
                Some("collections" | "UserDict" | "UserList" | "pandas" | "polars")
            )
        })
    }

    fn attributes(self, state: Id) -> Option<SmallVec<[Chain; 2]>> {
        let tape = self.source.tape;
        let dict = |id| match tape.data(id) {
            Data::Container(Container::Dict, entries) => Some(entries),
            _ => None,
        };
        // A class with `__slots__` has the state `(attributes or None, slots)`.
        if let Some([own, slots]) = tape.tuple(state) {
            let own = dict(own).or(matches!(tape.data(own), Data::None(_)).then(Chain::default));
            return Some([own?, dict(slots)?].into());
        }
        // A model of pydantic's has its fields first, then any extra ones, and then bookkeeping.
        let mut entries = tape.items(dict(state)?);
        let mut next = || {
            let (key, value) = entries.next().zip(entries.next())?;
            Some((tape.text(self.source.input, key)?, dict(value)))
        };
        match [next(), next()] {
            [Some((b"__dict__", own)), Some((b"__pydantic_extra__", extra))] => {
                Some([own?].into_iter().chain(extra).collect())
            }
            // A `RootModel` only wraps its value.
            [Some((b"__dict__", _)), Some((b"__pydantic_fields_set__", _))] => None,
            [Some((b"__dict__", Some(own))), _] => Some([own].into_iter().collect()),
            _ => Some(dict(state).into_iter().collect()),
        }
    }
}
