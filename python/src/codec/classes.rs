//! Classes whose instances are pickled in a way that the codec knows.
//!
//! A class may change at any time, so what is known of it holds only for one [version](version_of).

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyInt, PyString, PyTuple, PyType};
use pyo3::{ffi, intern};

use super::names::Name;
use super::objects::{dict_of, is_made_in_python, version_of};
use super::{Attempt, Declined, require};
use crate::gil_cell::GilCell;

/// The members through which a class takes part in pickling, or would run code under the codec.
/// The first four have forms that the codec knows, and the last is only noted.
const HOOKS: [&str; 13] = [
    "__new__",
    "__getnewargs__",
    "__getstate__",
    "__setstate__",
    "__reduce__",
    "__reduce_ex__",
    "__getnewargs_ex__",
    "__getattr__",
    "__getattribute__",
    "__del__",
    "__class__",
    "_reduce_in_message",
    "__slots__",
];

/// The standard library's objects that the codec tells others by.
pub(crate) struct Known {
    pub(super) function: Py<PyType>,
    pub(super) new_tuple: Py<PyAny>,
    /// `copyreg`'s codes for names, which the codec does not write.
    pub(super) extensions: Py<PyDict>,
    type_: Py<PyType>,
    abstract_type: Py<PyType>,
    generic: Py<PyType>,
    /// Any class that a `class` statement has made.
    example: Py<PyType>,
    static_method: Py<PyType>,
    slot: Py<PyType>,
    dict_getter: Py<PyType>,
    hooks: [Py<PyString>; HOOKS.len()],
    /// The numbers that take one byte, which are by far the commonest.
    small_ints: [Py<PyAny>; 256],
    /// Whether this interpreter's classes have their versions where we look for them.
    has_versions: bool,
    /// Classes that messages have had, each in the place that its version leads to.
    classes: GilCell<[Option<Arc<Class>>; 256]>,
}

static KNOWN: PyOnceLock<Known> = PyOnceLock::new();

impl Known {
    /// Runs as the native module is imported, since it imports others.
    pub(crate) fn learn(py: Python<'_>) -> PyResult<()> {
        let find = |module, name| py.import(module)?.getattr(name);
        let class =
            |module, name| PyResult::Ok(find(module, name)?.cast_into::<PyType>()?.unbind());
        let known = Self {
            function: class("types", "FunctionType")?,
            new_tuple: find("builtins", "tuple")?.getattr("__new__")?.unbind(),
            extensions: find("copyreg", "_extension_registry")?.cast_into()?.unbind(),
            type_: class("builtins", "type")?,
            abstract_type: class("abc", "ABCMeta")?,
            generic: class("typing", "Generic")?,
            example: class("abc", "ABC")?,
            static_method: class("builtins", "staticmethod")?,
            slot: class("types", "MemberDescriptorType")?,
            dict_getter: class("types", "GetSetDescriptorType")?,
            hooks: HOOKS.map(|name| PyString::intern(py, name).unbind()),
            small_ints: std::array::from_fn(|number| PyInt::new(py, number).into_any().unbind()),
            has_versions: versions_follow_changes(py)?,
            classes: GilCell::new([const { None }; _]),
        };
        KNOWN.get_or_init(py, || known);
        Ok(())
    }

    #[inline]
    pub(super) fn get(py: Python<'_>) -> Attempt<&'static Self> {
        KNOWN.get(py).ok_or(Declined)
    }

    #[inline(always)]
    pub(super) fn int<'py>(&self, py: Python<'py>, number: i64) -> Bound<'py, PyAny> {
        match u8::try_from(number) {
            Ok(small) => self.small_ints[usize::from(small)].bind(py).clone(),
            Err(_) => PyInt::new(py, number).into_any(),
        }
    }

    #[inline]
    pub(super) fn is_made_in_python(&self, class: &Bound<'_, PyType>) -> bool {
        is_made_in_python(class, self.example.bind(class.py()))
    }

    /// Whether its classes have their attributes, their hash and their equality from `type`.
    #[inline]
    pub(super) fn is_plain_metaclass(&self, kind: *mut ffi::PyObject) -> bool {
        kind == self.type_.as_ptr() || kind == self.abstract_type.as_ptr()
    }
}

/// The dict of a class that Python code has made, with a plain metaclass.
pub(super) fn members_of<'py>(
    class: &Bound<'py, PyType>,
    known: &Known,
) -> Attempt<Bound<'py, PyDict>> {
    require(known.is_plain_metaclass(class.get_type_ptr().cast()))?;
    require(known.is_made_in_python(class))?;
    dict_of(class)
}

/// How an instance is made again.
pub(super) enum Form {
    /// By `object.__new__`, and then given its attributes.
    Attributes,
    /// From the values of these fields, and then given any attributes.
    NamedTuple(Py<PyTuple>),
    /// A frozen dataclass with slots, whose state is the list of these fields' values.
    Frozen(Vec<Py<PyString>>),
}

pub(super) struct Class {
    pub class: Py<PyType>,
    version: u32,
    pub name: Name,
    pub form: Form,
    pub has_dict: bool,
    pub has_slots: bool,
    /// The dicts of the class and of its bases, but for the built-in ones.
    members: Vec<Py<PyDict>>,
}

impl Class {
    /// Declines a class whose instances the codec does not know exactly.
    #[inline]
    pub(super) fn of(class: &Bound<'_, PyType>, known: &Known) -> Attempt<Arc<Self>> {
        let (py, version) = (class.py(), if known.has_versions { version_of(class) } else { 0 });
        let place = |version: u32| version as usize % 256;
        if let Some(met) = &known.classes.borrow(py)[place(version)]
            && version != 0
            && met.version == version
            && class.is(&met.class)
        {
            return Ok(met.clone());
        }
        let new = Arc::new(Self::new(class, known)?);
        let old = known.classes.borrow(py)[place(new.version)].replace(new.clone());
        drop(old);
        Ok(new)
    }

    fn new<'py>(class: &Bound<'py, PyType>, known: &Known) -> Attempt<Self> {
        let py = class.py();
        require(known.is_plain_metaclass(class.get_type_ptr().cast()))?;
        let (mut members, mut is_tuple, mut has_slots) = (Vec::with_capacity(2), false, false);
        let mut hooks: [Option<Bound<'py, PyAny>>; 4] = Default::default();
        let lineage = class.getattr(intern!(py, "__mro__"))?.cast_into_exact::<PyTuple>()?;
        for base in lineage.iter().take(lineage.len() - 1).filter(|base| !base.is(&known.generic)) {
            if base.is(py.get_type::<PyTuple>()) {
                is_tuple = true;
                continue;
            }
            let dict = members_of(base.cast()?, known)?;
            for (place, name) in known.hooks.iter().enumerate() {
                let Some(member) = dict.get_item(name)? else { continue };
                if place == HOOKS.len() - 1 {
                    has_slots |= !member.cast_exact::<PyTuple>().is_ok_and(|it| it.is_empty());
                } else {
                    hooks.get_mut(place).ok_or(Declined)?.get_or_insert(member);
                }
            }
            members.push(dict.unbind());
        }
        class.getattr(intern!(py, "__reduce_ex__"))?; // This gives it a version.
        let has_dict = class.getattr(intern!(py, "__dictoffset__"))?.extract::<isize>()? != 0;
        let mut this = Self {
            class: class.clone().unbind(),
            version: version_of(class),
            name: Name::of(class)?,
            form: Form::Attributes,
            has_dict,
            has_slots,
            members,
        };
        let dict = this.member(intern!(py, "__dict__"))?;
        require(dict.is_none_or(|getter| getter.get_type().is(&known.dict_getter)))?;
        this.form = match (is_tuple, hooks) {
            (false, [None, None, None, None]) => Form::Attributes,
            (true, [Some(new), Some(arguments), None, None]) => {
                this.named(&new, &arguments, known)?
            }
            (false, [None, None, Some(get), Some(set)]) => this.frozen([get, set], known)?,
            _ => return Err(Declined),
        };
        Ok(this)
    }

    fn named<'py>(
        &self,
        new: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyAny>,
        known: &Known,
    ) -> Attempt<Form> {
        let py = new.py();
        require(new.get_type().is(&known.static_method))?;
        let new = new.getattr(intern!(py, "__func__"))?;
        require(home_of(&new, known)?.to_str()?.starts_with("namedtuple_"))?;
        require(home_of(arguments, known)? == "collections")?;
        require(self.member(intern!(py, "__iter__"))?.is_none())?;
        let fields = self.member(intern!(py, "_fields"))?.ok_or(Declined)?;
        Ok(Form::NamedTuple(fields.cast_into_exact()?.unbind()))
    }

    /// With no base that has slots too, the slots of such a class are its fields, in their order.
    fn frozen<'py>(&self, hooks: [Bound<'py, PyAny>; 2], known: &Known) -> Attempt<Form> {
        let ([members], py) = (&self.members[..], hooks[0].py()) else { return Err(Declined) };
        hooks.iter().try_for_each(|hook| require(home_of(hook, known)? == "dataclasses"))?;
        let slots = members.bind(py).get_item(intern!(py, "__slots__"))?.ok_or(Declined)?;
        let mut fields = Vec::new();
        for name in slots.cast_exact::<PyTuple>()? {
            let name = name.cast_into_exact::<PyString>()?;
            if name != "__weakref__" {
                self.require_slot(&name, known)?;
                fields.push(name.unbind());
            }
        }
        Ok(Form::Frozen(fields))
    }

    /// What the class, or a base that is not built in, has under this name.
    #[inline]
    pub(super) fn member<'py>(
        &self,
        name: &Bound<'py, PyString>,
    ) -> Attempt<Option<Bound<'py, PyAny>>> {
        Ok(self
            .members
            .iter()
            .find_map(|dict| dict.bind(name.py()).get_item(name).transpose())
            .transpose()?)
    }

    pub(super) fn require_slot(&self, name: &Bound<'_, PyString>, known: &Known) -> Attempt {
        require(self.member(name)?.is_some_and(|member| member.get_type().is(&known.slot)))
    }

    /// The list that `copyreg` leaves on a class as CPython first pickles an instance.
    pub(super) fn slot_names<'py>(&self, py: Python<'py>) -> Attempt<Bound<'py, PyAny>> {
        let own = self.members.first().ok_or(Declined)?;
        own.bind(py).get_item(intern!(py, "__slotnames__"))?.ok_or(Declined)
    }

    /// Whether its attributes are not its fields, or not all of them. Rust needs a note of that.
    pub(super) fn hides_fields(&self, py: Python<'_>) -> Attempt<bool> {
        for dict in self.members.iter().filter(|_| matches!(self.form, Form::Attributes)) {
            let module = dict.bind(py).get_item(intern!(py, "__module__"))?.ok_or(Declined)?;
            if module.cast_exact::<PyString>()? == "collections" {
                return Ok(true);
            }
        }
        let Some(fields) = self.member(intern!(py, "__dataclass_fields__"))? else {
            return Ok(false);
        };
        for (_, field) in fields.cast_exact::<PyDict>()? {
            if !field.getattr(intern!(py, "init"))?.extract::<bool>()? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The name of the module whose code a function is. `functools.wraps` would copy its `__module__`.
fn home_of<'py>(function: &Bound<'py, PyAny>, known: &Known) -> Attempt<Bound<'py, PyString>> {
    let py = function.py();
    require(function.get_type().is(&known.function))?;
    let globals = function.getattr(intern!(py, "__globals__"))?.cast_into_exact::<PyDict>()?;
    Ok(globals.get_item(intern!(py, "__name__"))?.ok_or(Declined)?.cast_into_exact()?)
}

/// Tries out [`version_of`] on a class of our own.
fn versions_follow_changes(py: Python<'_>) -> PyResult<bool> {
    let class =
        py.get_type::<PyType>().call1(("Trial", (), PyDict::new(py)))?.cast_into::<PyType>()?;
    let version = || class.getattr("__reduce_ex__").map(|_| version_of(&class));
    let (first, again) = (version()?, version()?);
    class.setattr("changed", true)?;
    let (cleared, second) = (version_of(&class), version()?);
    Ok(first != 0 && again == first && cleared == 0 && ![0, first].contains(&second))
}
