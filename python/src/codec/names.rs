//! Classes and functions, by their module and their qualified name.

use pickling_queue::__binding::opcode::{SHORT_BINUNICODE, STACK_GLOBAL};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyModule, PyString, PyType};
use smallvec::SmallVec;

use super::classes::{self, Known};
use super::objects::{dict_of, modules, references};
use super::{Attempt, Declined, require};
use crate::gil_cell::GilCell;

/// Whether it is of a kind that pickle writes as a name.
#[inline]
pub(super) fn goes_by_name(object: &Bound<'_, PyAny>, known: &Known) -> bool {
    let kind = object.get_type_ptr().cast();
    kind == known.function.as_ptr()
        || known.is_plain_metaclass(kind)
        || object.is_exact_instance_of::<PyCFunction>()
}

/// The module and the qualified name that a class or a function says it has.
pub(super) struct Name {
    module: Py<PyString>,
    name: Py<PyString>,
    pub is_in_main: bool,
    /// The opcodes that stand for it.
    pub pickled: SmallVec<[u8; 64]>,
}

impl Name {
    #[inline]
    pub(super) fn of(object: &Bound<'_, PyAny>) -> Attempt<Self> {
        let py = object.py();
        if object.is_exact_instance_of::<PyCFunction>() {
            // A method is pickled with the object that it is bound to.
            let holder = object.getattr(intern!(py, "__self__"))?;
            require(holder.is_none() || holder.is_instance_of::<PyModule>())?;
        }
        let text = |name| Attempt::Ok(object.getattr(name)?.cast_into_exact::<PyString>()?);
        let (module, name) = (text(intern!(py, "__module__"))?, text(intern!(py, "__qualname__"))?);
        let (parts, mut pickled) = ([module.to_str()?, name.to_str()?], SmallVec::new());
        for part in parts {
            let len = u8::try_from(part.len()).map_err(|_| Declined)?;
            pickled.extend_from_slice(&[SHORT_BINUNICODE, len]);
            pickled.extend_from_slice(part.as_bytes());
        }
        pickled.push(STACK_GLOBAL);
        let is_in_main = parts[0] == "__main__";
        Ok(Self { module: module.unbind(), name: name.unbind(), is_in_main, pickled })
    }

    /// Whether unpickling it here would give `object`.
    #[inline]
    pub(super) fn leads_to(&self, object: &Bound<'_, PyAny>, known: &Known) -> bool {
        let (module, name) = (self.module.bind(object.py()), self.name.bind(object.py()));
        let found = globals_of(module).and_then(|globals| look_in(&globals, name, known));
        found.is_ok_and(|found| found.is(object))
    }
}

/// The globals of a module that is loaded.
#[inline]
pub(super) fn globals_of<'py>(name: &Bound<'py, PyString>) -> Attempt<Bound<'py, PyDict>> {
    let module = modules(name.py())?.get_item(name)?.ok_or(Declined)?;
    require(module.is_exact_instance_of::<PyModule>())?;
    dict_of(&module)
}

/// What unpickling gives for a name, if that takes no import.
pub(super) fn find<'py>(
    module: &Bound<'py, PyString>,
    name: &Bound<'py, PyString>,
    known: &Known,
) -> Attempt<Bound<'py, PyAny>> {
    let (py, globals) = (module.py(), globals_of(module)?);
    if !FINISHED.borrow(py).as_ref().is_some_and(|last| globals.is(last)) {
        require_finished(&globals)?;
    }
    look_in(&globals, name, known)
}

/// The globals of the last module that was found to have been run to its end.
static FINISHED: GilCell<Option<Py<PyDict>>> = GilCell::new(None);

/// An import waits for another thread that is still running the module.
fn require_finished(globals: &Bound<'_, PyDict>) -> Attempt {
    let py = globals.py();
    if let Some(spec) = globals.get_item(intern!(py, "__spec__"))?.filter(|spec| !spec.is_none()) {
        let is_running = dict_of(&spec)?.get_item(intern!(py, "_initializing"))?;
        require(is_running.is_none_or(|flag| flag.extract().is_ok_and(|flag: bool| !flag)))?;
    }
    // The last reference to a module's globals is not dropped here, since that could run finalisers.
    let mut last = FINISHED.borrow(py);
    if last.as_ref().is_none_or(|last| references(last.bind(py)) > 1) {
        *last = Some(globals.clone().unbind());
    }
    Ok(())
}

/// What has this qualified name among `globals`.
#[inline]
fn look_in<'py>(
    globals: &Bound<'py, PyDict>,
    name: &Bound<'py, PyString>,
    known: &Known,
) -> Attempt<Bound<'py, PyAny>> {
    let path = name.to_str()?;
    let found = if path.bytes().all(|byte| byte != b'.') {
        globals.get_item(name)?.ok_or(Declined)?
    } else {
        look_in_classes(globals, path, known)?
    };
    require(goes_by_name(&found, known) || found.is_instance_of::<PyType>()).map(|()| found)
}

#[cold]
fn look_in_classes<'py>(
    globals: &Bound<'py, PyDict>,
    path: &str,
    known: &Known,
) -> Attempt<Bound<'py, PyAny>> {
    let mut parts = path.split('.');
    let first = globals.get_item(parts.next())?.ok_or(Declined)?;
    parts.try_fold(first, |outer, part| {
        classes::members_of(outer.cast::<PyType>()?, known)?.get_item(part)?.ok_or(Declined)
    })
}
