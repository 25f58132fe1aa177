//! What the machine asks of the package.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

/// A function, and the arguments to call it with.
pub(super) type Request<'py> = (Bound<'py, PyAny>, Bound<'py, PyTuple>);

/// `Rule` of `_files/rules.py`, which documents each member.
#[derive(FromPyObject)]
pub(super) struct Rule {
    pub call: Py<PyAny>,
    pub new: Py<PyAny>,
    pub build: Py<PyAny>,
    pub extend: Py<PyAny>,
    pub update: Py<PyAny>,
    pub is_open: bool,
}

impl Rule {
    fn objects(&self) -> [&Py<PyAny>; 5] {
        [&self.call, &self.new, &self.build, &self.extend, &self.update]
    }
}

/// `Hooks` of `_files/unpickler.py`, which documents each member.
#[derive(FromPyObject)]
pub(super) struct Hooks {
    pub find: Py<PyAny>,
    pub rule_for: Py<PyAny>,
    pub fill: Py<PyAny>,
    pub freeze: Py<PyAny>,
    pub convert: Py<PyAny>,
    pub inert_class: Py<PyType>,
    pub inert_rule: Rule,
}

impl Hooks {
    pub(super) fn objects(&self) -> impl Iterator<Item = &Py<PyAny>> {
        let functions = [&self.find, &self.rule_for, &self.fill, &self.freeze, &self.convert];
        functions.into_iter().chain([self.inert_class.as_any()]).chain(self.inert_rule.objects())
    }
}

/// A rule's place among those that have been asked for.
pub(super) type RuleId = u32;

pub(super) const INERT: RuleId = u32::MAX;

#[derive(Default)]
pub(super) struct Rules {
    /// Each with its callable, whose address must not be used again.
    all: Vec<(Py<PyAny>, Rule)>,
    by_address: HashMap<usize, RuleId>,
    /// The one that was found last, which is nearly always the next.
    last: RuleId,
}

impl Rules {
    #[inline]
    pub(super) fn find(&mut self, callable: &Py<PyAny>) -> Option<RuleId> {
        if !self.all.get(self.last as usize)?.0.is(callable) {
            self.last = *self.by_address.get(&callable.as_ptr().addr())?;
        }
        Some(self.last)
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = &Py<PyAny>> {
        self.all.iter().flat_map(|(callable, rule)| rule.objects().into_iter().chain([callable]))
    }

    pub(super) fn add(&mut self, callable: Py<PyAny>, rule: Rule) {
        self.by_address.insert(callable.as_ptr().addr(), self.all.len() as RuleId);
        self.all.push((callable, rule));
    }

    #[inline]
    pub(super) fn get<'a>(&'a self, id: RuleId, hooks: &'a Hooks) -> &'a Rule {
        if id == INERT { &hooks.inert_rule } else { &self.all[id as usize].1 }
    }
}
