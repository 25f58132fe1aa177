//! Running a pickle as CPython's unpickler would, for as long as that needs no Python code.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrayvec::ArrayVec;
use pickling_queue::__binding::opcode::{FRAME, PROTO};
use pickling_queue::__binding::{Container, Items, Lexer, Op};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    IntoPyDict, PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString,
    PyTuple,
};

use smallvec::SmallVec;

use super::classes::{Class, Form, Known};
use super::numpy::Numpy;
use super::objects::{
    CollectorPause, dict_of, entries, exactly, new_bytearray, new_bytes, new_instance, references,
    set_attribute, set_dict,
};
use super::texts::Texts;
use super::{Attempt, Declined, names, require, torch};
use crate::block::Block;
use crate::gil_cell::GilCell;

/// Whatever nests more deeply is left to CPython, as it is by the encoder.
const MOST_MARKS: usize = 128;
const USUAL_STACK: usize = 32;

/// The last message's stack, which is empty. It spares a small message its only allocation of ours.
static SPARE_STACK: GilCell<Vec<Py<PyAny>>> = GilCell::new(Vec::new());

type Object<'py> = Bound<'py, PyAny>;

/// The object that `pickle` stands for, unless that is declined. With `are_kept`, the sender keeps
/// the `blocks`, and the object gets copies that it may write to.
#[inline]
pub(crate) fn decode<'py>(
    py: Python<'py>,
    pickle: &[u8],
    blocks: Option<&Bound<'py, PyList>>,
    are_kept: bool,
) -> Option<Object<'py>> {
    // CPython frames its pickles, and what it has written we would most likely decline.
    let [PROTO, 5, first, ..] = *pickle else { return None };
    let known = Known::get(py).ok().filter(|_| first != FRAME)?;
    let (stack, marks, memo) = (new_stack(py), ArrayVec::new(), SmallVec::new());
    let mut machine = Machine {
        py,
        known,
        texts: Texts::new(py),
        stack,
        marks,
        floor: 0,
        memo,
        blocks,
        are_kept,
        blocks_used: 0,
        class: None,
        instances: 0,
    };
    // The objects of a pickle that is declined are dropped only after the pause, since dropping a
    // tensor gives up the GIL.
    let _pause = CollectorPause::new(py);
    let object = machine.run(Lexer::new(pickle, 2)).ok()?;
    if machine.stack.is_empty() && machine.stack.capacity() == USUAL_STACK {
        *SPARE_STACK.borrow(py) = machine.stack.into_iter().map(Bound::unbind).collect();
    }
    Some(object)
}

#[inline]
fn new_stack(py: Python<'_>) -> Vec<Object<'_>> {
    let spare = std::mem::take(&mut *SPARE_STACK.borrow(py));
    // Collecting keeps the allocation, here and on the way back.
    let mut stack: Vec<_> = spare.into_iter().map(|it| it.into_bound(py)).collect();
    stack.reserve(USUAL_STACK);
    stack
}

struct Machine<'a, 'py> {
    py: Python<'py>,
    known: &'static Known,
    texts: Texts,
    stack: Vec<Object<'py>>,
    /// The stack's length at the last mark, below which nothing may be touched, and the earlier ones.
    floor: usize,
    marks: ArrayVec<usize, MOST_MARKS>,
    memo: SmallVec<[Object<'py>; 16]>,
    blocks: Option<&'a Bound<'py, PyList>>,
    are_kept: bool,
    blocks_used: usize,
    /// The class of the latest instance, and how many instances have been given a state.
    class: Option<Arc<Class>>,
    instances: usize,
}

impl<'py> Machine<'_, 'py> {
    fn run(&mut self, mut lexer: Lexer<'_>) -> Attempt<Object<'py>> {
        loop {
            // Returned through the lexer, this would be packed and unpacked for each operation.
            let mut step = Err(Declined);
            lexer.try_read_with(
                #[inline(always)]
                |op| step = self.step(op),
            );
            if step?.is_break() {
                return self.pop();
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn step(&mut self, op: Op<'_>) -> Attempt<ControlFlow<()>> {
        let py = self.py;
        let made = match op {
            Op::None => py.None().into_bound(py),
            Op::Bool(flag) => PyBool::new(py, flag).to_owned().into_any(),
            Op::Int(number) => self.known.int(py, number),
            Op::Big(digits) => self.big_int(digits)?,
            Op::Float(number) => PyFloat::new(py, number).into_any(),
            Op::Str(utf8) => self.texts.get(py, utf8)?.into_any(),
            Op::Bytes(bytes) => new_bytes(py, bytes)?,
            Op::ByteArray(bytes) => new_bytearray(py, bytes)?,
            Op::Buffer { is_writable: true } => self.next_block()?,
            Op::Empty(Container::List) => PyList::empty(py).into_any(),
            Op::Empty(Container::Dict) => PyDict::new(py).into_any(),
            Op::Empty(Container::Set) => PySet::empty(py)?.into_any(),
            Op::Gather(Container::Tuple, Items::Last(0)) => PyTuple::empty(py).into_any(),
            Op::Gather(kind, items) => self.gather(kind, items)?,
            Op::Get(number) => self.memo.get(number as usize).ok_or(Declined)?.clone(),
            Op::Global => self.global()?,
            Op::Reduce => self.call()?,
            Op::New { has_keywords: false } => self.new_instance()?,
            Op::Stop => return Ok(ControlFlow::Break(())),
            other => return self.change(other).map(ControlFlow::Continue),
        };
        self.stack.push(made);
        Ok(ControlFlow::Continue(()))
    }

    /// The operations that make no object.
    #[inline(always)]
    fn change(&mut self, op: Op<'_>) -> Attempt {
        match op {
            Op::Mark => {
                let outer = std::mem::replace(&mut self.floor, self.stack.len());
                require(self.marks.try_push(outer).is_ok())?;
            }
            Op::Put(None) => {
                self.memo.push(self.stack[self.floor..].last().ok_or(Declined)?.clone())
            }
            Op::Fill(kind, items) => self.fill(kind, items)?,
            Op::Build => self.build()?,
            Op::PopMark => {
                let start = self.start_of(Items::Marked)?;
                self.stack.truncate(start);
            }
            _ => return Err(Declined),
        }
        Ok(())
    }

    #[inline(always)]
    fn pop(&mut self) -> Attempt<Object<'py>> {
        require(self.stack.len() > self.floor).and_then(|()| self.stack.pop().ok_or(Declined))
    }

    /// Where on the stack these items start. It takes their mark.
    #[inline(always)]
    fn start_of(&mut self, items: Items) -> Attempt<usize> {
        match items {
            Items::Marked => {
                Ok(std::mem::replace(&mut self.floor, self.marks.pop().ok_or(Declined)?))
            }
            Items::Last(count) => {
                let start = self.stack.len().checked_sub(count.into());
                start.filter(|&start| start >= self.floor).ok_or(Declined)
            }
        }
    }

    #[cold]
    fn big_int(&self, digits: &[u8]) -> Attempt<Object<'py>> {
        let (signed, class) =
            ([("signed", true)].into_py_dict(self.py)?, self.py.get_type::<PyInt>());
        Ok(class.call_method("from_bytes", (digits, "little"), Some(&signed))?)
    }

    fn next_block(&mut self) -> Attempt<Object<'py>> {
        let block =
            self.blocks.ok_or(Declined)?.get_item(self.blocks_used)?.cast_into::<Block>()?;
        self.blocks_used += 1;
        Ok(if self.are_kept { Bound::new(self.py, block.get().writable(self.py)?)? } else { block }
            .into_any())
    }

    #[inline(never)]
    fn gather(&mut self, kind: Container, items: Items) -> Attempt<Object<'py>> {
        let start = self.start_of(items)?;
        if kind == Container::Tuple {
            return Ok(PyTuple::new(self.py, self.stack.drain(start..))?.into_any());
        }
        require(self.stack[start..].iter().all(|item| is_plain_key(item, self.known, 0)))?;
        Ok(PyFrozenSet::new(self.py, self.stack.drain(start..))?.into_any())
    }

    #[inline(never)]
    fn fill(&mut self, kind: Container, items: Items) -> Attempt {
        let start = self.start_of(items)?;
        let (target, items) = self.stack[self.floor..].split_at(start - self.floor);
        let (target, is_key) = (target.last().ok_or(Declined)?, |it: &Object<'py>| {
            it.is_exact_instance_of::<PyString>() || is_plain_key(it, self.known, 0)
        });
        match kind {
            Container::List => {
                let list = target.cast_exact::<PyList>()?;
                // A list that is remembered is the memo's last entry, unless its items are too.
                let entry = self.memo.last_mut().filter(|it| it.is(list));
                if list.is_empty() && references(list) == 1 + isize::from(entry.is_some()) {
                    // Nothing else has seen it, and one of the right size is quicker to make.
                    let whole = PyList::new(self.py, self.stack.drain(start..))?.into_any();
                    entry.into_iter().for_each(|it| *it = whole.clone());
                    self.stack[start - 1] = whole;
                    return Ok(());
                }
                items.iter().try_for_each(|item| list.append(item))?;
            }
            Container::Dict => {
                let (dict, (pairs, odd)) = (target.cast_exact::<PyDict>()?, items.as_chunks());
                require(odd.is_empty())?;
                for [key, value] in pairs {
                    require(is_key(key)).and_then(|()| Ok(dict.set_item(key, value)?))?;
                }
            }
            _ => {
                let set = target.cast_exact::<PySet>()?;
                items
                    .iter()
                    .try_for_each(|item| require(is_key(item)).and_then(|()| Ok(set.add(item)?)))?;
            }
        }
        self.stack.truncate(start);
        Ok(())
    }

    #[inline(never)]
    fn global(&mut self) -> Attempt<Object<'py>> {
        let (name, module) = (self.pop()?, self.pop()?);
        names::find(&self.texts.intern(&module)?, &self.texts.intern(&name)?, self.known)
    }

    #[inline(never)]
    fn call(&mut self) -> Attempt<Object<'py>> {
        let (arguments, function) = (self.pop()?.cast_into_exact::<PyTuple>()?, self.pop()?);
        let of_numpy = Numpy::loaded(self.py).map(|numpy| numpy.call(&function, &arguments));
        of_numpy.transpose()?.flatten().map_or_else(|| torch::call(&function, &arguments), Ok)
    }

    #[inline(never)]
    fn new_instance(&mut self) -> Attempt<Object<'py>> {
        let (arguments, class) = (self.pop()?.cast_into_exact::<PyTuple>()?, self.pop()?);
        Ok(match &self.class.insert(Class::of(class.cast()?, self.known)?).form {
            Form::NamedTuple(fields) => {
                require(fields.bind(self.py).len() == arguments.len())?;
                self.known.new_tuple.bind(self.py).call1((class, arguments))?
            }
            _ => {
                require(arguments.is_empty())?;
                new_instance(class.cast()?, &arguments)?
            }
        })
    }

    #[inline(never)]
    fn build(&mut self) -> Attempt {
        let state = self.pop()?;
        let target = self.stack[self.floor..].last().ok_or(Declined)?;
        if self.class.as_ref().is_none_or(|it| it.class.as_ptr() != target.get_type_ptr().cast()) {
            let class = target.get_type();
            if !self.known.is_made_in_python(&class) {
                require(Numpy::loaded(self.py).is_some_and(|numpy| numpy.is_dtype(target)))?;
                return Numpy::require_state(target, &state);
            }
            self.class = Some(Class::of(&class, self.known)?);
        }
        let class = self.class.as_deref().ok_or(Declined)?;
        self.instances += 1;
        if let Form::Frozen(fields) = &class.form {
            let values = state.cast_exact::<PyList>()?;
            require(values.len() == fields.len())?;
            return fields
                .iter()
                .zip(values)
                .try_for_each(|(name, it)| set_attribute(target, name.bind(self.py), &it));
        }
        let Some(both) = exactly::<PyTuple>(&state) else {
            return set_attributes(target, &state, &mut self.texts, self.instances == 1);
        };
        let (attributes, slots): (Object<'py>, Bound<'py, PyDict>) = both.extract()?;
        if !attributes.is_none() {
            set_attributes(target, &attributes, &mut self.texts, false)?;
        }
        set_slots(target, &slots, class, self.known)
    }
}

/// If it `may_adopt`, a state that nothing else refers to becomes the instance's dict. That is quicker
/// than copying it, but the instance is then a little larger, so only a message's first one does so.
fn set_attributes<'py>(
    target: &Object<'py>,
    state: &Object<'py>,
    texts: &mut Texts,
    may_adopt: bool,
) -> Attempt {
    if may_adopt && references(state) == 1 {
        let mut names = entries(state.cast_exact()?).map(|[name, _]| name);
        if names.all(|name| texts.intern(&name).is_ok_and(|interned| interned.is(&*name))) {
            return set_dict(target, state);
        }
    }
    let attributes = dict_of(target)?;
    for [name, value] in entries(state.cast_exact()?) {
        attributes.set_item(texts.intern(&name)?, value)?;
    }
    Ok(())
}

fn set_slots<'py>(
    target: &Object<'py>,
    slots: &Bound<'py, PyDict>,
    class: &Class,
    known: &Known,
) -> Attempt {
    require(class.member(intern!(target.py(), "__setattr__"))?.is_none())?;
    slots.iter().try_for_each(|(name, value)| {
        let name = name.cast_exact::<PyString>()?;
        class.require_slot(name, known).and_then(|()| set_attribute(target, name, &value))
    })
}

/// Whether hashing and comparing it runs no Python code.
fn is_plain_key(key: &Object<'_>, known: &Known, depth: usize) -> bool {
    const DEEPEST: usize = 4;

    key.is_exact_instance_of::<PyString>()
        || key.is_exact_instance_of::<PyInt>()
        || key.is_exact_instance_of::<PyFloat>()
        || key.is_exact_instance_of::<PyBool>()
        || key.is_exact_instance_of::<PyBytes>()
        || key.is_none()
        || names::goes_by_name(key, known)
        // Its items were looked at as it was made.
        || key.is_exact_instance_of::<PyFrozenSet>()
        || key.cast_exact::<PyTuple>().is_ok_and(|tuple| {
            depth < DEEPEST && tuple.iter().all(|item| is_plain_key(&item, known, depth + 1))
        })
}
