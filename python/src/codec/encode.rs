//! Walking one message, and writing what CPython's pickler would mean by it.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use pickling_queue::__binding::opcode::*;
use pyo3::prelude::*;
use pyo3::types::{
    IntoPyDict, PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet,
    PyString, PyTuple, PyType,
};
use pyo3::{ffi, intern};
use smallvec::SmallVec;

use super::classes::{Class, Form, Known};
use super::memo::Memo;
use super::names::Name;
use super::objects::{self, CollectorPause, Item, Memory, dict_of, exactly, references};
use super::output::{BYTES, LONG_FROM, Long, Output, TEXT};
use super::{Attempt, Declined, names, require};
use crate::copy::Exported;

/// Whatever nests more deeply is left to CPython, which has its own limit and its own error.
const DEEPEST: usize = 100;
/// The items between two marks, as CPython has it. It bounds an unpickler's stack.
const BATCH: usize = 1000;
/// Keys seldom come again within this many bytes, so a small message is spared remembering them.
const SHORT: usize = 128;

/// What one encoder may take. The package's `EncoderOptions` and `Placement` explain the fields.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(super) struct Rules {
    /// The reducers that may apply, by type, and by the type's `__name__`. These are the live dicts.
    pub by_type: Vec<Py<PyDict>>,
    pub by_name: Vec<Py<PyDict>>,
    /// The standard library's tables, which pickle does not ask about a function or a plain class.
    pub standard: Vec<Py<PyDict>>,
    /// Whether what `__main__` defines may have to go by value.
    pub avoids_main: bool,
    /// While this set has any module in it, so may all other code.
    pub by_value: Option<Py<PySet>>,
    pub acts_as_joblib: bool,
    pub may_reach_rust: bool,
    /// Where the loans that messages take are noted, if they may take any.
    pub loans: Option<Py<PyList>>,
    /// A longer pickle is declined.
    pub most_bytes: usize,
}

/// What a message may have outside its pickle's bytes. Each allows those before it too.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Outside {
    Nothing,
    /// The memory of large arrays and tensors.
    Buffers,
    /// Long text and bytes, which are left where they lie.
    LongParts,
}

thread_local! {
    /// The allocation that the last message has left.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub(super) struct Walk<'a, 'py> {
    pub py: Python<'py>,
    pub out: Output<'py>,
    pub rules: &'a Rules,
    pub known: &'static Known,
    pub outside: Outside,
    /// The memory of the message's tensors.
    pub extents: Vec<Range<usize>>,
    memo: Memo<'py>,
    /// The classes of the instances so far, which have no reducers.
    classes: SmallVec<[Arc<Class>; 4]>,
    /// The last type that was found to have no reducer.
    unreduced: *mut ffi::PyObject,
}

impl Drop for Walk<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if self.out.bytes.capacity() <= 4 << 20 {
            self.out.bytes.clear();
            let _ = SPARE.try_with(|cell| cell.set(std::mem::take(&mut self.out.bytes)));
        }
    }
}

impl<'a, 'py> Walk<'a, 'py> {
    #[inline(always)]
    pub(super) fn new(
        py: Python<'py>,
        known: &'static Known,
        rules: &'a Rules,
        outside: Outside,
    ) -> Self {
        let bytes = SPARE.try_with(Cell::take).unwrap_or_default();
        Self {
            py,
            out: Output { bytes, long: Vec::new(), out_of_band: Vec::new() },
            rules,
            known,
            outside,
            extents: Vec::new(),
            memo: Memo::default(),
            classes: SmallVec::new(),
            unreduced: std::ptr::null_mut(),
        }
    }

    /// Writes the whole pickle.
    #[inline]
    pub(super) fn message(&mut self, root: &Bound<'py, PyAny>) -> Attempt {
        let _pause = CollectorPause::new(self.py);
        self.out.op_with(PROTO, [5]);
        self.value(root, true, 0)?;
        if self.rules.may_reach_rust {
            self.note_fields()?;
        }
        self.out.op(STOP);
        if self.extents.len() > 1 {
            // Tensors that overlap must still do so when they arrive, which the package sees to.
            self.extents.sort_unstable_by_key(|extent| extent.start);
            require(self.extents.windows(2).all(|pair| pair[0].end <= pair[1].start))?;
        }
        require(self.out.bytes.len() <= self.rules.most_bytes)
    }

    /// An item that only its container refers to cannot come again, and so need not be remembered.
    #[inline(always)]
    fn item(&mut self, item: Item<'_, 'py>, depth: usize) -> Attempt {
        self.value(&item, references(&item) > 1, depth)
    }

    /// The same, for one to which the caller has a reference of its own.
    fn held(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> Attempt {
        self.value(value, references(value) > 2, depth)
    }

    #[inline(always)]
    fn value(&mut self, value: &Bound<'py, PyAny>, may_recur: bool, depth: usize) -> Attempt {
        if let Some(text) = exactly::<PyString>(value) {
            if !(may_recur && self.recall(value)) {
                self.run(TEXT, text.to_str()?.as_bytes(), value)?;
                return self.remember_if(may_recur, value);
            }
        } else if let Some(number) = exactly::<PyInt>(value) {
            match objects::small_int(number) {
                Some(small) => self.out.int(small),
                None => self.big_int(number)?,
            }
        } else if let Some(number) = exactly::<PyFloat>(value) {
            self.out.op_with(BINFLOAT, number.value().to_be_bytes());
        } else if let Some(flag) = exactly::<PyBool>(value) {
            self.out.op(if flag.is_true() { NEWTRUE } else { NEWFALSE });
        } else if value.is_none() {
            self.out.op(NONE);
        } else {
            return self.compound(&value.clone(), may_recur, depth);
        }
        Ok(())
    }

    #[cold]
    fn big_int(&mut self, number: &Bound<'py, PyInt>) -> Attempt {
        let len = number.call_method0("bit_length")?.extract::<usize>()? / 8 + 1;
        let signed = [("signed", true)].into_py_dict(self.py)?;
        let digits = number.call_method("to_bytes", (len, "little"), Some(&signed))?;
        require(i32::try_from(len).is_ok())?;
        self.out.length([LONG1, LONG4, LONG4], len);
        self.out.bytes.extend_from_slice(digits.cast::<PyBytes>()?.as_bytes());
        Ok(())
    }

    /// Writes a reference to `object`, if that has been written already.
    #[inline(always)]
    pub(super) fn recall(&mut self, object: &Bound<'py, PyAny>) -> bool {
        let Some(number) = self.memo.number_of(object) else { return false };
        match u8::try_from(number) {
            Ok(number) => self.out.op_with(BINGET, [number]),
            Err(_) => self.out.op_with(LONG_BINGET, number.to_le_bytes()),
        }
        true
    }

    /// For the object that has just been written. One that was met again among its own arguments is
    /// declined.
    #[inline(always)]
    pub(super) fn remember(&mut self, object: &Bound<'py, PyAny>) -> Attempt {
        require(self.memo.add(object))?;
        self.out.op(MEMOIZE);
        Ok(())
    }

    #[inline(always)]
    fn remember_if(&mut self, may_recur: bool, object: &Bound<'py, PyAny>) -> Attempt {
        if may_recur { self.remember(object) } else { Ok(()) }
    }

    fn compound(&mut self, value: &Bound<'py, PyAny>, may_recur: bool, depth: usize) -> Attempt {
        if may_recur && self.recall(value) {
            return Ok(());
        }
        require(depth < DEEPEST && self.out.bytes.len() <= self.rules.most_bytes)?;
        if let Some(dict) = exactly::<PyDict>(value) {
            self.out.op(EMPTY_DICT);
            self.remember_if(may_recur, value)?;
            self.batches(objects::entries(dict), SETITEMS, |this, [key, value]| {
                let is_text = key.is_exact_instance_of::<PyString>();
                // Only a key that is not text can call into a library before the value's turn.
                let _kept = (!is_text).then(|| value.to_owned());
                let is_written_anew = is_text && this.out.bytes.len() < SHORT;
                this.value(&key, !is_written_anew && references(&key) > 1, depth + 1)?;
                this.item(value, depth + 1)
            })
        } else if let Some(list) = exactly::<PyList>(value) {
            self.out.op(EMPTY_LIST);
            self.remember_if(may_recur, value)?;
            self.batches(0..list.len(), APPENDS, |this, at| {
                this.item(objects::item(list, at)?, depth + 1)
            })
        } else if let Some(tuple) = exactly::<PyTuple>(value) {
            self.tuple(tuple, depth + 1).and_then(|()| self.remember_if(may_recur, value))
        } else {
            self.rarer(value, may_recur, depth + 1)
        }
    }

    #[inline(never)]
    fn rarer(&mut self, value: &Bound<'py, PyAny>, may_recur: bool, depth: usize) -> Attempt {
        if let Some(set) = exactly::<PySet>(value) {
            self.out.op(EMPTY_SET);
            self.remember_if(may_recur, value)?;
            return self.batches(set.iter(), ADDITEMS, |this, item| this.held(&item, depth));
        } else if let Some(set) = exactly::<PyFrozenSet>(value) {
            self.out.op(MARK);
            set.iter().try_for_each(|item| self.held(&item, depth))?;
            self.out.op(FROZENSET);
        } else if let Some(bytes) = exactly::<PyBytes>(value) {
            self.run(BYTES, bytes.as_bytes(), value)?;
        } else if let Some(bytes) = exactly::<PyByteArray>(value) {
            let export = Exported::new(value)?;
            if bytes.len() < LONG_FROM {
                self.out.bytearray(export.as_ref());
            } else {
                require(self.outside >= Outside::LongParts)?;
                self.out.op_with(BYTEARRAY8, (bytes.len() as u64).to_le_bytes());
                self.out.leave_out(Long::Exported(export));
            }
        } else if names::goes_by_name(value, self.known) {
            return self.name(value, &Name::of(value)?);
        } else {
            let class = value.get_type();
            if !(self.tensor(value, &class)? || self.array(value, &class)?) {
                let class = self.class(&class)?;
                self.new_instance(value, &class, depth)
                    .and_then(|()| self.remember_if(may_recur, value))?;
                return self.state(value, &class, depth);
            }
        }
        self.remember_if(may_recur, value)
    }

    /// The contents of a `str` or of `bytes`.
    #[inline(always)]
    fn run(&mut self, codes: [u8; 3], bytes: &[u8], owner: &Bound<'py, PyAny>) -> Attempt {
        self.out.length(codes, bytes.len());
        if bytes.len() < LONG_FROM {
            self.out.bytes.try_reserve(bytes.len()).map_err(|_| Declined)?;
            self.out.bytes.extend_from_slice(bytes);
        } else {
            require(self.outside >= Outside::LongParts)?;
            let memory = Memory::new(owner, bytes.as_ptr().expose_provenance(), bytes.len());
            self.out.leave_out(Long::Fixed(memory));
        }
        Ok(())
    }

    #[inline(always)]
    fn batches<T>(
        &mut self,
        items: impl Iterator<Item = T>,
        closing: u8,
        mut write: impl FnMut(&mut Self, T) -> Attempt,
    ) -> Attempt {
        let mut in_batch = 0;
        for item in items {
            if in_batch == 0 {
                self.out.op(MARK);
            }
            write(self, item)?;
            in_batch += 1;
            if in_batch == BATCH {
                require(self.out.bytes.len() <= self.rules.most_bytes)?;
                // Growing by itself, it would end the process if there were no memory for that.
                self.out.bytes.try_reserve(BATCH << 10).map_err(|_| Declined)?;
                self.out.op(closing);
                in_batch = 0;
            }
        }
        if in_batch > 0 {
            self.out.op(closing);
        }
        Ok(())
    }

    fn tuple(&mut self, tuple: &Bound<'py, PyTuple>, depth: usize) -> Attempt {
        let len = tuple.len();
        self.out.begin_tuple(len);
        tuple.iter_borrowed().try_for_each(|item| self.item(item, depth))?;
        self.out.end_tuple(len);
        Ok(())
    }

    /// Declines unless `class` has no reducer but `stock`. Its metaclass must be a plain one.
    #[inline]
    pub(super) fn require_no_reducer(
        &mut self,
        class: &Bound<'py, PyType>,
        stock: Option<&Py<PyAny>>,
    ) -> Attempt {
        if self.unreduced == class.as_ptr() {
            return Ok(());
        }
        let is_code = class.is(self.py.get_type::<PyType>()) || class.is(&self.known.function);
        let standard = if is_code { &[][..] } else { &self.rules.standard };
        for table in self.rules.by_type.iter().chain(standard).map(|table| table.bind(self.py)) {
            let reducer = if table.is_empty() { None } else { table.get_item(class)? };
            require(reducer.is_none_or(|reducer| stock.is_some_and(|stock| reducer.is(stock))))?;
        }
        for table in self.rules.by_name.iter().map(|table| table.bind(self.py)) {
            require(table.is_empty() || !table.contains(class.name()?)?)?;
        }
        self.unreduced = class.as_ptr();
        Ok(())
    }

    /// A class or a function, which is always remembered.
    #[inline]
    fn name(&mut self, code: &Bound<'py, PyAny>, name: &Name) -> Attempt {
        if self.recall(code) {
            return Ok(());
        }
        self.require_no_reducer(&code.get_type(), None)?;
        require(name.leads_to(code, self.known) && !(self.rules.avoids_main && name.is_in_main))?;
        require(
            self.rules.by_value.as_ref().is_none_or(|modules| modules.bind(self.py).is_empty()),
        )?;
        require(self.known.extensions.bind(self.py).is_empty())?;
        self.out.bytes.extend_from_slice(&name.pickled);
        self.remember(code)
    }

    fn name_of_class(&mut self, class: &Class) -> Attempt {
        self.name(class.class.bind(self.py), &class.name)
    }

    /// One of the few functions that arrays and tensors are rebuilt by, whatever the reducers say.
    #[inline]
    pub(super) fn library_name(
        &mut self,
        function: &Py<PyAny>,
        module: &str,
        name: &str,
    ) -> Attempt {
        let function = function.bind(self.py);
        if self.recall(function) {
            return Ok(());
        }
        self.out.global(module, name);
        self.remember(function)
    }

    fn class(&mut self, class: &Bound<'py, PyType>) -> Attempt<Arc<Class>> {
        /// Looking through more for each instance would cost more than CPython does.
        const MOST: usize = 64;

        if let Some(met) = self.classes.iter().rev().find(|met| class.is(&met.class)) {
            return Ok(met.clone());
        }
        let new = Class::of(class, self.known)?;
        require(
            self.classes.len() < MOST
                && !(self.rules.may_reach_rust && new.hides_fields(self.py)?),
        )?;
        self.require_no_reducer(class, None)?;
        self.classes.push(new.clone());
        Ok(new)
    }

    fn new_instance(&mut self, value: &Bound<'py, PyAny>, class: &Class, depth: usize) -> Attempt {
        self.name_of_class(class)?;
        match class.form {
            Form::NamedTuple(_) => self.tuple(value.cast()?, depth)?,
            _ => self.out.op(EMPTY_TUPLE),
        }
        self.out.op(NEWOBJ);
        Ok(())
    }

    /// What `__getstate__` would give, if that is anything.
    fn state(&mut self, value: &Bound<'py, PyAny>, class: &Class, depth: usize) -> Attempt {
        if let Form::Frozen(fields) = &class.form {
            self.out.op(EMPTY_LIST);
            self.batches(fields.iter(), APPENDS, |this, name| {
                this.held(&value.getattr(name)?, depth)
            })?;
            self.out.op(BUILD);
            return Ok(());
        }
        let dict = class.has_dict.then(|| dict_of(value)).transpose()?.filter(|it| !it.is_empty());
        if let Some(dict) = &dict {
            // CPython asks the instance for these two, and not its class.
            let hooks = [intern!(self.py, "__reduce_ex__"), intern!(self.py, "__getstate__")];
            hooks.into_iter().try_for_each(|hook| require(!dict.contains(hook)?))?;
        }
        let mut slots = Vec::new();
        if class.has_slots {
            for name in class.slot_names(self.py)?.cast_exact::<PyList>()? {
                class.require_slot(name.cast_exact()?, self.known)?;
                slots.extend(value.getattr_opt(name.cast::<PyString>()?)?.map(|held| (name, held)));
            }
        }
        match dict {
            Some(dict) => self.held(&dict, depth)?,
            None if slots.is_empty() => return Ok(()),
            None => self.out.op(NONE),
        }
        if !slots.is_empty() {
            self.out.op(EMPTY_DICT);
            self.batches(slots.into_iter(), SETITEMS, |this, (name, held)| {
                this.held(&name, depth).and_then(|()| this.held(&held, depth))
            })?;
            self.out.op(TUPLE2);
        }
        self.out.op(BUILD);
        Ok(())
    }

    /// The names of the fields that go by position, in the form that the package's `notes` has.
    fn note_fields(&mut self) -> Attempt {
        let mut has_any = false;
        for class in std::mem::take(&mut self.classes) {
            let names = match &class.form {
                Form::Attributes => continue,
                Form::NamedTuple(fields) => fields.bind(self.py).clone(),
                Form::Frozen(fields) => PyTuple::new(self.py, fields)?,
            };
            if !std::mem::replace(&mut has_any, true) {
                self.out.op_with(MARK, [MARK]);
            }
            self.name_of_class(&class)?;
            self.held(intern!(self.py, "pickling_queue.fields"), 0)?;
            self.tuple(&names, 0)?;
            self.out.op_with(EMPTY_DICT, [TUPLE3]);
        }
        if has_any {
            self.out.op_with(TUPLE, [POP_MARK]);
        }
        Ok(())
    }
}
