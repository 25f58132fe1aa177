//! Classes and functions, by their module and their qualified name.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyModule, PyString, PyType};

use super::classes::{self, Known};
use super::objects::{dict_of, modules};
use super::{Attempt, Declined, require};

/// Whether it is of a kind that pickle writes as a name.
#[inline]
pub(super) fn goes_by_name(object: &Bound<'_, PyAny>, known: &Known) -> bool {
    let kind = object.get_type_ptr().cast();
    kind == known.function.as_ptr()
        || known.is_plain_metaclass(kind)
        || object.is_exact_instance_of::<PyCFunction>()
}

/// The module and the name that `object` says it has.
pub(super) fn name_of<'py>(object: &Bound<'py, PyAny>) -> Attempt<[Bound<'py, PyString>; 2]> {
    let py = object.py();
    if object.is_exact_instance_of::<PyCFunction>() {
        // A method is pickled with the object that it is bound to.
        let holder = object.getattr(intern!(py, "__self__"))?;
        require(holder.is_none() || holder.is_instance_of::<PyModule>())?;
    }
    let text = |name| Attempt::Ok(object.getattr(name)?.cast_into_exact()?);
    Ok([text(intern!(py, "__module__"))?, text(intern!(py, "__qualname__"))?])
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
    // An import waits for another thread that is still running the module.
    if let Some(spec) = globals.get_item(intern!(py, "__spec__"))?.filter(|spec| !spec.is_none()) {
        let is_running = dict_of(&spec)?.get_item(intern!(py, "_initializing"))?;
        require(is_running.is_none_or(|flag| flag.extract().is_ok_and(|flag: bool| !flag)))?;
    }
    look_in(&globals, name, known)
}

/// What has this qualified name among `globals`.
pub(super) fn look_in<'py>(
    globals: &Bound<'py, PyDict>,
    name: &Bound<'py, PyString>,
    known: &Known,
) -> Attempt<Bound<'py, PyAny>> {
    let found = match Some(name.to_str()?).filter(|it| it.bytes().any(|byte| byte == b'.')) {
        None => globals.get_item(name)?.ok_or(Declined)?,
        Some(path) => {
            let mut parts = path.split('.');
            let first = globals.get_item(parts.next())?.ok_or(Declined)?;
            parts.try_fold(first, |outer, part| {
                classes::members_of(outer.cast::<PyType>()?, known)?.get_item(part)?.ok_or(Declined)
            })?
        }
    };
    require(found.is_instance_of::<PyType>() || goes_by_name(&found, known)).map(|()| found)
}
