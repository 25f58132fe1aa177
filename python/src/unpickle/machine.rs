//! The stack machine.

use pickling_queue::__binding::{Container, Items, Lexer, Loaded, LoadedMemory, Op, Program};
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString,
    PyTuple,
};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::allowance::{Allowance, KEYS_IN_A_RUN, cost};
use super::memo::Memo;
use super::refused;
use super::requests::{Hooks, INERT, Request, RuleId, Rules};
use crate::block::Block;

/// After this many operations Python gets a turn, for its signals and its other threads.
const TURN: u32 = 1 << 16;
/// Comparing longer text or bytes takes time that must be counted.
const SHORT_KEY: usize = 256;

/// An object on the stack, or in the memo.
struct Slot {
    object: Py<PyAny>,
    role: Role,
    /// How deep the file nests the object. What is only referred to counts for nothing.
    depth: u32,
    /// The object's place in the memo, if it has one.
    place: Option<u32>,
}

/// What the machine may do with an object.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The hash is quick, and few other objects can have the same.
    SimpleKey,
    /// A call has made the object, and this rule may fill it and give it a state.
    Made(RuleId),
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    Function,
    /// Of a class's `__new__`.
    New {
        has_keywords: bool,
    },
}

/// What is to be done with the result of a request.
#[derive(Default)]
enum Awaited {
    #[default]
    Nothing,
    /// The result is pushed.
    Object(Role, u32),
    /// The result takes the place of the top object, which has been given its state.
    Built,
    /// The result is the rule for this callable.
    Rule(Py<PyAny>),
}

#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Machine {
    program: Program,
    /// Where the next opcode lies, if the program is a pickle.
    position: usize,
    state: State,
}

struct State {
    buffers: std::vec::IntoIter<Py<Block>>,
    is_verbatim: bool,
    stack: Vec<Slot>,
    /// The stack's height at the last mark, below which nothing can be reached, and at the others.
    floor: usize,
    marks: Vec<usize>,
    memo: Memo<Slot>,
    rules: Rules,
    awaited: Awaited,
    /// The call that is waiting for its rule.
    postponed: Option<Call>,
    allowance: Allowance,
    hooks: Option<Hooks>,
}

impl Machine {
    pub(crate) fn new(py: Python<'_>, loaded: Loaded) -> PyResult<Self> {
        let Loaded { program, fetched, memories, order, max_size, max_depth } = loaded;
        let (is_verbatim, memo) = match &program {
            // Picklers number their entries with no gaps, so a higher number is never set.
            Program::Pickle(pickle) => (true, Memo::of(fetched, pickle.len().max(1 << 20))),
            Program::Value(_) => (false, Memo::of(fetched, usize::MAX)),
        };
        let block = |memory| match memory {
            LoadedMemory::Own(own) => Py::new(py, Block::own(own)),
            LoadedMemory::Shared(block) => Py::new(py, Block::received(py, block, true)?),
        };
        let blocks = memories.into_iter().map(block).collect::<PyResult<Vec<_>>>()?;
        let buffers = Vec::from_iter(order.into_iter().map(|index| blocks[index].clone_ref(py)));
        let (stack, marks, rules, awaited) = Default::default();
        let (buffers, allowance) = (buffers.into_iter(), Allowance::new(max_size, max_depth));
        let state = State {
            buffers,
            is_verbatim,
            stack,
            floor: 0,
            marks,
            memo,
            rules,
            awaited,
            postponed: None,
            allowance,
            hooks: None,
        };
        Ok(Self { program, position: 0, state })
    }
}

#[pymethods]
impl Machine {
    fn start(&mut self, hooks: Hooks) {
        self.state.hooks = Some(hooks);
    }

    /// Takes the result of the last request, and runs to the next. At the end, that has no function,
    /// and the value as its argument.
    fn resume<'py>(&mut self, result: Bound<'py, PyAny>) -> PyResult<Request<'py>> {
        let (py, state) = (result.py(), &mut self.state);
        state.accept(result)?;
        if let Some(call) = state.postponed.take() {
            return state.call(py, call);
        }
        match &mut self.program {
            Program::Pickle(pickle) => {
                let mut lexer = Lexer::new(pickle, self.position);
                for _ in 0..TURN {
                    if let Some(request) = state.run(py, lexer.read().map_err(refused)?)? {
                        self.position = lexer.position();
                        return Ok(request);
                    }
                }
                self.position = lexer.position();
            }
            Program::Value(ops) => {
                for _ in 0..TURN {
                    if let Some(request) = state.run(py, ops.read().map_err(refused)?)? {
                        return Ok(request);
                    }
                }
            }
        }
        Ok((py.get_type::<PyTuple>().into_any(), PyTuple::empty(py)))
    }

    fn spend(&mut self, bytes: &Bound<'_, PyInt>) -> PyResult<()> {
        self.state.allowance.spend(bytes.extract().unwrap_or(u64::MAX))
    }

    fn spend_on_keys(&mut self, keys: &Bound<'_, PyAny>) -> PyResult<()> {
        self.state.allowance.spend_on_keys(keys)
    }

    fn spend_on_probing(&mut self, keys: usize, nanos: u64) -> PyResult<()> {
        self.state.allowance.spend_on_probing(keys, nanos)
    }

    fn check_depth(&self, levels: u32) -> PyResult<()> {
        self.state.allowance.check_depth(levels).map(drop)
    }

    /// The package's hooks and rules lead back to the machine, and an interrupt may keep it from
    /// being closed.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let hooks = self.state.hooks.iter().flat_map(Hooks::objects);
        hooks.chain(self.state.rules.objects()).try_for_each(|object| visit.call(object))
    }

    fn __clear__(&mut self) {
        self.close();
    }

    /// Lets go of all that the machine holds.
    fn close(&mut self) {
        let state = &mut self.state;
        (self.program, self.position, state.postponed) = (Program::Pickle(Vec::new()), 0, None);
        (state.buffers, state.stack, state.marks, state.floor) = Default::default();
        (state.memo, state.rules, state.awaited, state.hooks) = Default::default();
    }
}

#[cold]
fn damaged(problem: &str) -> PyErr {
    refused(format_args!("damaged pickle: {problem}"))
}

impl State {
    #[inline(always)]
    fn run<'py>(&mut self, py: Python<'py>, op: Op<'_>) -> PyResult<Option<Request<'py>>> {
        let short =
            |bytes: &[u8]| if bytes.len() < SHORT_KEY { Role::SimpleKey } else { Role::Other };
        let (object, role, cost) = match op {
            Op::None => (py.None().into_bound(py), Role::SimpleKey, 0),
            Op::Bool(value) => (PyBool::new(py, value).to_owned().into_any(), Role::SimpleKey, 0),
            Op::Int(value) => (PyInt::new(py, value).into_any(), Role::SimpleKey, cost::NUMBER),
            Op::Float(value) => (PyFloat::new(py, value).into_any(), Role::SimpleKey, cost::NUMBER),
            Op::Str(bytes) => (text(py, bytes)?, short(bytes), cost::SEQUENCE),
            Op::Bytes(bytes) => (PyBytes::new(py, bytes).into_any(), short(bytes), cost::SEQUENCE),
            Op::ByteArray(bytes) => {
                (PyByteArray::new(py, bytes).into_any(), Role::Other, cost::SEQUENCE)
            }
            Op::Big(digits) => (big_integer(py, digits)?, Role::Other, cost::NUMBER),
            Op::Empty(container) => {
                let (object, cost) = match container {
                    Container::List => (PyList::empty(py).into_any(), cost::SEQUENCE),
                    Container::Dict => (PyDict::new(py).into_any(), cost::OBJECT),
                    _ => (PySet::empty(py)?.into_any(), cost::OBJECT),
                };
                return self.push(object, Role::Other, 1, cost).map(|()| None);
            }
            Op::Get(number) => {
                let known = self.memo.get(number).ok_or_else(|| {
                    damaged(
                        "it refers to nothing, as when one Pickler writes several values with no \
                         clear_memo between them",
                    )
                })?;
                (known.object.bind(py).clone(), known.role, 0)
            }
            Op::Put(number) => {
                let top = self.reach(1)?;
                if let Some(place) = self.memo.place_for(number) {
                    self.stack[top].place = Some(place);
                    self.remember(py, top)?;
                }
                return Ok(None);
            }
            Op::Mark => {
                self.marks.push(std::mem::replace(&mut self.floor, self.stack.len()));
                return self.allowance.spend(8).map(|()| None);
            }
            Op::Gather(container, items) => return self.gather(py, container, items),
            Op::Fill(container, items) => return self.fill(py, container, items),
            _ => return self.run_rare(py, op),
        };
        self.push(object, role, 0, cost).map(|()| None)
    }

    fn run_rare<'py>(&mut self, py: Python<'py>, op: Op<'_>) -> PyResult<Option<Request<'py>>> {
        Ok(Some(match op {
            Op::Reduce => self.call(py, Call::Function)?,
            Op::New { has_keywords } => self.call(py, Call::New { has_keywords })?,
            Op::Build => self.build(py)?,
            Op::Global => {
                let names = self.take(py, self.reach(2)?)?.0;
                self.awaited = Awaited::Object(Role::Other, 0);
                (self.hooks()?.find.bind(py).clone(), names)
            }
            Op::Buffer { is_writable } => {
                let block =
                    self.buffers.next().ok_or_else(|| damaged("it lacks an out-of-band buffer"))?;
                if !self.is_verbatim {
                    return self
                        .push(block.into_bound(py).into_any(), Role::Other, 0, 0)
                        .map(|()| None);
                }
                let user = self.floor.checked_sub(1).map(|below| &self.stack[below].object);
                let place = self.stack.len() - self.floor;
                let arguments = (block, is_writable, user, place).into_pyobject(py)?;
                self.awaited = Awaited::Object(Role::Other, 0);
                (self.hooks()?.convert.bind(py).clone(), arguments)
            }
            Op::Stop if self.stack.len() == 1 && self.marks.is_empty() => {
                let value = self.stack.remove(0).object;
                (py.None().into_bound(py), (value,).into_pyobject(py)?)
            }
            Op::Stop => return Err(damaged("STOP comes before the value is complete")),
            Op::Pop | Op::PopMark => {
                let is_value = matches!(op, Op::Pop) && self.stack.len() > self.floor;
                let from = self.start_of(if is_value { Items::Last(1) } else { Items::Marked })?;
                self.stack.truncate(from);
                return Ok(None);
            }
            Op::Protocol | Op::Frame | Op::ReadOnly | Op::Some => return Ok(None),
            _ => return Err(damaged("an opcode of an old protocol is unexpected")),
        }))
    }

    fn hooks(&self) -> PyResult<&Hooks> {
        self.hooks.as_ref().ok_or_else(|| refused("the machine is not running"))
    }

    #[inline(always)]
    fn push(
        &mut self,
        object: Bound<'_, PyAny>,
        role: Role,
        depth: u32,
        cost: u64,
    ) -> PyResult<()> {
        self.allowance.spend(cost + cost::REFERENCE)?;
        self.stack.push(Slot { object: object.unbind(), role, depth, place: None });
        Ok(())
    }

    /// Where the top `count` values start on the stack.
    #[inline]
    fn reach(&self, count: usize) -> PyResult<usize> {
        let from = self.stack.len().checked_sub(count).filter(|&from| from >= self.floor);
        from.ok_or_else(|| damaged("an opcode finds too few values on the stack"))
    }

    /// Where `items` start on the stack. Their mark is removed.
    #[inline]
    fn start_of(&mut self, items: Items) -> PyResult<usize> {
        let Items::Last(count) = items else {
            let outer =
                self.marks.pop().ok_or_else(|| damaged("an opcode has no MARK before it"))?;
            return Ok(std::mem::replace(&mut self.floor, outer));
        };
        self.reach(count.into())
    }

    /// The depth of what holds the values at `from` and above.
    #[inline]
    fn depth_around(&self, from: usize) -> PyResult<u32> {
        self.allowance
            .check_depth(1 + self.stack[from..].iter().map(|it| it.depth).max().unwrap_or(0))
    }

    /// Removes the values at `from` and above, and gives their tuple with its depth.
    #[inline]
    fn take<'py>(&mut self, py: Python<'py>, from: usize) -> PyResult<(Bound<'py, PyTuple>, u32)> {
        let depth = self.depth_around(from)?;
        Ok((PyTuple::new(py, self.stack.drain(from..).map(|it| it.object.into_bound(py)))?, depth))
    }

    /// Puts a value of the stack in its place in the memo. Only an open rule may go on filling it
    /// when it is fetched, as a pickler does for an object whose arguments lead back to it.
    fn remember(&mut self, py: Python<'_>, at: usize) -> PyResult<()> {
        let Slot { ref object, role, place, .. } = self.stack[at];
        let role = match role {
            Role::Made(rule) if !self.rules.get(rule, self.hooks()?).is_open => Role::Other,
            role => role,
        };
        if let Some(place) = place {
            self.memo
                .set(place, Slot { object: object.clone_ref(py), role, depth: 0, place: None });
        }
        Ok(())
    }

    #[inline]
    fn gather<'py>(
        &mut self,
        py: Python<'py>,
        container: Container,
        items: Items,
    ) -> PyResult<Option<Request<'py>>> {
        let from = self.start_of(items)?;
        let is_set = container == Container::FrozenSet;
        let keys = &self.stack[from..];
        let is_simple = !is_set
            || (keys.len() < KEYS_IN_A_RUN && keys.iter().all(|it| it.role == Role::SimpleKey));
        let (tuple, depth) = self.take(py, from)?;
        if !is_simple {
            self.awaited = Awaited::Object(Role::Other, depth);
            return Ok(Some((self.hooks()?.freeze.bind(py).clone(), (tuple,).into_pyobject(py)?)));
        }
        let (object, cost) = match is_set {
            true => (PyFrozenSet::new(py, tuple)?.into_any(), cost::OBJECT),
            false => (tuple.into_any(), cost::SEQUENCE),
        };
        self.push(object, Role::Other, depth, cost).map(|()| None)
    }

    #[inline]
    fn fill<'py>(
        &mut self,
        py: Python<'py>,
        container: Container,
        items: Items,
    ) -> PyResult<Option<Request<'py>>> {
        let from = self.start_of(items)?;
        let per_key = if container == Container::Dict { 2 } else { 1 };
        if from <= self.floor || !(self.stack.len() - from).is_multiple_of(per_key) {
            return Err(damaged("an opcode has nothing to add to, or a key without a value"));
        }
        let depth = self.depth_around(from)?;
        let slot = &mut self.stack[from - 1];
        slot.depth = slot.depth.max(depth);
        let (target, role) = (slot.object.bind(py).clone(), slot.role);
        let is_built_in = match container {
            Container::List => target.is_exact_instance_of::<PyList>(),
            Container::Dict => target.is_exact_instance_of::<PyDict>(),
            _ => target.is_exact_instance_of::<PySet>(),
        };
        let is_simple = container == Container::List
            || self.stack[from..].iter().step_by(per_key).all(|it| it.role == Role::SimpleKey);
        let function = match (role, container) {
            _ if is_built_in && is_simple => {
                let items = self.stack.drain(from..).map(|it| it.object.into_bound(py));
                return add(&mut self.allowance, &target, container, items).map(|()| None);
            }
            _ if is_built_in => &self.hooks()?.fill,
            (Role::Made(rule), Container::List) => &self.rules.get(rule, self.hooks()?).extend,
            (Role::Made(rule), Container::Dict) => &self.rules.get(rule, self.hooks()?).update,
            _ => return Err(damaged("an opcode adds to the wrong kind of value")),
        };
        let function = function.bind(py).clone();
        Ok(Some((function, (target, self.take(py, from)?.0).into_pyobject(py)?)))
    }

    fn call<'py>(&mut self, py: Python<'py>, call: Call) -> PyResult<Request<'py>> {
        let from = self.reach(if call == (Call::New { has_keywords: true }) { 3 } else { 2 })?;
        let callable = &self.stack[from].object;
        let Some(id) = self.rules.find(callable) else {
            (self.awaited, self.postponed) = (Awaited::Rule(callable.clone_ref(py)), Some(call));
            return Ok((self.hooks()?.rule_for.bind(py).clone(), (callable,).into_pyobject(py)?));
        };
        self.awaited = Awaited::Object(Role::Made(id), self.depth_around(from)?);
        let wrong = |_| damaged("a call needs a tuple of arguments, and keywords as a dict");
        let mut parts = self.stack.drain(from..).map(|it| it.object.into_bound(py));
        let (arguments, keywords) = (parts.nth(1).expect("it was reached"), parts.next());
        drop(parts);
        let arguments = arguments.cast_into_exact::<PyTuple>().map_err(wrong)?;
        let keywords =
            keywords.map(|it| it.cast_into_exact::<PyDict>()).transpose().map_err(wrong)?;
        // Python copies them for the call.
        let count = arguments.len() + keywords.as_ref().map_or(0, |it| 8 * it.len());
        self.allowance.spend(8 * count as u64)?;
        let rule = self.rules.get(id, self.hooks()?);
        Ok(match call {
            Call::Function => (rule.call.bind(py).clone(), arguments),
            Call::New { .. } => {
                (rule.new.bind(py).clone(), (arguments, keywords).into_pyobject(py)?)
            }
        })
    }

    fn build<'py>(&mut self, py: Python<'py>) -> PyResult<Request<'py>> {
        let at = self.reach(2)?;
        let (depth, state) =
            (self.depth_around(at + 1)?, self.stack.pop().expect("it was reached"));
        let slot = &mut self.stack[at];
        let Role::Made(rule) = slot.role else {
            return Err(damaged("BUILD sets the state of something that no call has just made"));
        };
        (slot.depth, self.awaited) = (slot.depth.max(depth), Awaited::Built);
        let arguments = (&slot.object, state.object.into_bound(py)).into_pyobject(py)?;
        Ok((self.rules.get(rule, self.hooks()?).build.bind(py).clone(), arguments))
    }

    fn accept(&mut self, result: Bound<'_, PyAny>) -> PyResult<()> {
        let py = result.py();
        match std::mem::take(&mut self.awaited) {
            Awaited::Nothing => {}
            Awaited::Rule(callable) => self.rules.add(callable, result.extract()?),
            Awaited::Object(role, depth) => {
                // Any rule leaves an object inert if what it is made of is.
                let is_inert = matches!(role, Role::Made(_))
                    && result.get_type().is_subclass(self.hooks()?.inert_class.bind(py))?;
                self.push(
                    result,
                    if is_inert { Role::Made(INERT) } else { role },
                    depth,
                    cost::OBJECT,
                )?;
            }
            Awaited::Built => {
                let top = self.reach(1)?;
                let slot = &mut self.stack[top];
                std::mem::replace(&mut slot.object, result.unbind()).drop_ref(py);
                // A second state would free memory that the first has given out.
                if let Role::Made(rule) = slot.role
                    && !self.rules.get(rule, self.hooks()?).is_open
                {
                    self.stack[top].role = Role::Other;
                }
                self.remember(py, top)?;
            }
        }
        Ok(())
    }
}

/// `target` is exactly a `container`.
#[inline]
fn add<'py>(
    allowance: &mut Allowance,
    target: &Bound<'py, PyAny>,
    container: Container,
    mut items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
) -> PyResult<()> {
    match container {
        Container::List => {
            let list = target.cast::<PyList>()?;
            items.try_for_each(|item| list.append(item))
        }
        Container::Dict => {
            let dict = target.cast::<PyDict>()?;
            let size = dict.len() + items.len() / 2;
            let pairs = std::iter::from_fn(|| items.next().zip(items.next()));
            allowance.add_keys(size, pairs, |(key, value)| dict.set_item(key, value))
        }
        _ => {
            let set = target.cast::<PySet>()?;
            allowance.add_keys(set.len() + items.len(), items, |item| set.add(item))
        }
    }
}

#[inline]
fn text<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let with_surrogates = |_| {
        let bytes = PyBytes::new(py, bytes).into_any();
        PyString::from_encoded_object(&bytes, Some(c"utf-8"), Some(c"surrogatepass"))
    };
    Ok(PyString::from_bytes(py, bytes).or_else(with_surrogates)?.into_any())
}

fn big_integer<'py>(py: Python<'py>, digits: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let signed = PyDict::new(py);
    signed.set_item(intern!(py, "signed"), true)?;
    let arguments = (PyBytes::new(py, digits), intern!(py, "little"));
    py.get_type::<PyInt>().call_method(intern!(py, "from_bytes"), arguments, Some(&signed))
}
