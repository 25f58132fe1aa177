//! An instance's fields, and their names.
//!
//! A pickle has the names of attributes, but not those of a named tuple's values or of the fields of
//! a frozen dataclass with slots. The Python package adds them as a *note*, a value that the pickle
//! makes and then drops: `(class, (FIELD_NAMES, name, ...), ...)`, with a pair for each class.

use smallvec::SmallVec;

use super::cursor::Cursor;
use super::machine::Machine;
use super::tape::{Chain, Container, Data, Id, Making, Object, Tape};
use crate::pickle::object::FIELD_NAMES;

impl Machine<'_> {
    /// Keeps what a value that has been dropped says, if it is a note.
    pub(super) fn take_note(&mut self, dropped: Id) {
        let tape = &mut *self.tape;
        let Data::Container(Container::Tuple, pairs) = tape.nodes[dropped as usize].data else {
            return;
        };
        let pairs = Vec::from_iter(tape.items(pairs).map(|it| tape.resolve(it)));
        for pair in pairs.chunks_exact(2) {
            if let Data::Container(Container::Tuple, names @ Chain { len: 2.., .. }) =
                tape.data(pair[1])
                && tape.text(self.input.bytes, names.first) == Some(FIELD_NAMES.as_bytes())
            {
                let first = tape.nodes[names.first as usize].next;
                tape.field_names.insert(pair[0], Chain { first, len: names.len - 1, ..names });
            }
        }
    }
}

impl Tape {
    /// The names that a note has given for the class of `object`.
    pub(in crate::pickle) fn field_names_of(&self, object: &Object) -> Option<Chain> {
        self.field_names.get(&self.resolve(object.class)).copied()
    }
}

/// All that an instance has.
pub(super) struct Fields {
    /// Those that were pickled by position.
    pub values: Chain,
    /// Whether they are the arguments that it is made from, as a named tuple's are.
    pub are_arguments: bool,
    pub names: Option<Chain>,
    /// The entries of each dict of attributes.
    pub attributes: SmallVec<[Chain; 2]>,
}

impl Fields {
    /// Each name followed by its value, if all have names.
    pub(super) fn by_name<'t>(&self, tape: &'t Tape) -> Option<impl Iterator<Item = Id> + use<'t>> {
        let names = self.names.or((self.values.len == 0).then_some(self.values))?;
        let named = tape.items(names).zip(tape.items(self.values)).flat_map(<[Id; 2]>::from);
        Some(named.chain(self.attributes.clone().into_iter().flat_map(|it| tape.items(it))))
    }
}

impl Cursor<'_, '_> {
    /// Nothing unless it is an instance. What any other call is given need have nothing to do with
    /// what it makes.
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
        let names = tape.field_names_of(object).filter(|names| names.len == values.len);
        Some(Fields { values, are_arguments: arguments.len > 0, names, attributes })
    }

    /// Whether it is a collection whose attributes are not its contents.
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
