"""Making Python's objects of a file that Rust has read.

The native `Machine` makes built-in data, and asks here for anything else. Each name in the file
gets one of three kinds of rule:

- A *guard*, for plain data such as a date or an array. It takes only what a pickler would give it.
- An *open* rule, if the caller allows the name. It does all that `pickle.load` would.
- Otherwise an *inert* one, which only records what it is given in an `Unknown`.
"""

from __future__ import annotations

import functools
import pickle
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from .._adapters import Tensors
from .._native import Block, Machine
from . import safe_builtins
from .allowance import Allowance
from .allowed import NOTHING, Allowed, find_trusted
from .arrays import CLASS_COST, Arrays
from .internals import for_old_files
from .missing import inert_names_in
from .rules import Guard, Rule, Step, Unexpected, inert_rule, open_rule, pairs
from .unknown import Unknown, full_name, name_of, named

if TYPE_CHECKING:
    from .safe_numpy import Numpy

_STEPS = "call", "new", "build", "extend", "update"
_INERT = inert_rule(Unknown)


class Hooks(NamedTuple):
    """What the machine asks for."""

    #: `find(module, name)` gives what a name stands for.
    find: Step
    #: `rule_for(value)` gives the rule for calling it.
    rule_for: Step
    #: `fill(dict_or_set, items)` adds keys whose hashing may take long, or may run Python.
    fill: Step
    #: `freeze(items)` makes a frozenset of such keys.
    freeze: Step
    #: `convert(block, is_writable, user, place)` gives what a long run of bytes stands for. It is
    #: at `place` after the last mark, and `user` is just before that.
    convert: Step
    #: The base of inert objects, and the rule that fills one whichever rule made it.
    inert_class: type
    inert_rule: Rule


class Unpickler:
    def __init__(
        self, machine: Machine, tensors: Tensors | None, allowed: Allowed, trusted: bool
    ) -> None:
        self._machine, self._allowed, self._trusted = machine, allowed, trusted
        self.allowance = Allowance(machine)
        self._arrays = Arrays(self, tensors)
        self._numpy: Numpy | None = None
        self._found: dict[tuple[str, str], Any] = {}
        self._inert_classes: dict[str, type[Unknown]] = {}
        # The next three go by the id of what a name stands for.
        self._names: dict[int, tuple[str, str]] = {}
        self._rules: dict[int, Rule] = {}
        self._open: set[int] = set()
        #: For each step of a guard: the name that it guards, and which step it is.
        self._guarded: dict[Step, tuple[str, str, str]] = {}
        self._lent: dict[int, Block] = {}
        #: Each allowed callable with something that it, or its object, was given.
        self._given: list[tuple[Any, Any]] = []
        #: The names that are neither guarded nor allowed.
        self.missing: set[str] = set()
        #: The allowed names whose objects were given inert parts, and the names of those parts.
        self.half_made: set[str] = set()
        self.lacking: set[str] = set()

    def load(self) -> Any:
        resume, result = self._machine.resume, None
        try:
            self._machine.start(
                Hooks(
                    self._find,
                    self.rule_for,
                    self._fill,
                    self._freeze,
                    self._convert,
                    Unknown,
                    _INERT,
                )
            )
            while True:
                step, arguments = resume(result)
                if step is None:
                    self._find_half_made()
                    return arguments[0]
                try:
                    result = step(*arguments)
                except Unexpected as error:
                    result = self._instead(step, arguments, error)
        finally:
            self._close()

    def _close(self) -> None:
        """The unpickler is in a cycle with its rules, which must not keep the file's memory."""
        self._machine.close()
        self.allowance.close()
        self._arrays.close()
        self._lent.clear()
        self._given.clear()
        if self._open and "torch" in sys.modules:
            from .._private.torch import check_loaded_sparse_tensors

            check_loaded_sparse_tensors()

    def run(self, step: Step, *arguments: Any) -> Any:
        """Takes a step of some rule."""
        try:
            return step(*arguments)
        except Unexpected as error:
            return self._instead(step, arguments, error)

    def _instead(self, step: Step, arguments: tuple[Any, ...], error: Unexpected) -> Any:
        """What is made when a guard does not take what it is given."""
        module, name, which = self._guarded[step]
        if self._trusted and not module.startswith("pickling_queue"):
            return getattr(self._open_rule(find_trusted(module, name)), which)(*arguments)
        is_inert = isinstance(error.value, Unknown) or name_of(error.value)
        if not is_inert or which not in ("call", "new", "build"):
            raise pickle.UnpicklingError(f"{module}.{name} does not take {error}") from None
        inert = inert_rule(self._inert(f"{module}.{name}"))
        if which == "build":
            return inert.build(inert.call(), arguments[1])
        return getattr(inert, which)(*arguments)

    def _find(self, module: Any, name: Any) -> Any:
        if type(module) is not str or type(name) is not str:
            raise pickle.UnpicklingError("a class needs a module and a name, as text")
        if max(len(module), len(name)) > 1024:
            raise pickle.UnpicklingError("a class has a name of over 1024 characters")
        if (value := self._found.get((module, name), NOTHING)) is NOTHING:
            self.allowance.spend(2 * CLASS_COST)
            value, rule = self._choose(*self._allowed.moved(module, name))
            self._found[module, name], self._names[id(value)] = value, (module, name)
            self._rules.setdefault(id(value), rule)
        return value

    def _choose(self, module: str, name: str) -> tuple[Any, Rule]:
        full = f"{module}.{name}"
        guard = self._arrays.find(full) or self._numpy_guard(full)
        if guard is None or not guard.is_always:
            real = find_trusted(module, name) if self._trusted else self._allowed.find(module, name)
            if real is not NOTHING:
                self._open.add(id(real))
                self._rules[id(real)] = self._open_rule(real)
                return real, self._rules[id(real)]
        if (make := safe_builtins.ANY_CLASS.get(full)) is not None:
            return self._inert(full), self._any_class_rule(module, name, make)
        guard = guard or safe_builtins.find(full, self) or self._torch_guard(full)
        if guard is None:
            self.missing.add(full)
            return self._inert(full), inert_rule(self._inert(full))
        value = guard.value
        if value is None:
            # A file may hand the function itself to another, as dill's do.
            is_allowed = self._trusted or self._allowed.find(module, name) is not NOTHING
            is_real = is_allowed and not module.startswith("pickling_queue")
            value = _if_installed(module, name) if is_real else None
            value = value or self._inert(full)
        return value, self._guard_rule(module, name, guard)

    def _numpy_guard(self, name: str) -> Guard | None:
        if not name.startswith(("numpy.", "scipy.sparse.csc_matrix")):
            return None
        from .safe_numpy import Numpy

        self._numpy = self._numpy or Numpy(self, self._arrays)
        return self._numpy.find(name)

    def _torch_guard(self, name: str) -> Guard | None:
        module = name.rpartition(".")[0]
        known = "torch", "torch._utils", "torch.serialization", "torch.torch_version"
        if module not in known or not self._arrays.uses_torch:
            return None
        from . import safe_torch

        return safe_torch.find(name, self)

    def _guard_rule(self, module: str, name: str, guard: Guard) -> Rule:
        def refusing(which: str) -> Step:
            def refuse(*_: Any) -> Any:
                what = {"build": "a state", "extend": "items", "update": "keys"}.get(which)
                raise Unexpected(None if what else Unknown, what)

            return refuse

        steps = [getattr(guard, which) or refusing(which) for which in _STEPS]
        for which, step in zip(_STEPS, steps, strict=True):
            self._guarded[step] = module, name, which
        return Rule._make([*steps, False])

    def _any_class_rule(self, module: str, name: str, make: Step) -> Rule:
        def by_class(which: str) -> Step:
            def step(obj: Any, parts: Any) -> Any:
                if (rule := self._rules.get(id(type(obj)))) is None:
                    raise Unexpected(None, "a state or items for an object of another class")
                return self.run(getattr(rule, which), obj, parts)

            return step

        steps = map(by_class, ("build", "extend", "update"))
        guard = Guard(None, functools.partial(make, self), None, *steps)  # type: ignore[arg-type]
        return self._guard_rule(module, name, guard)

    def _open_rule(self, value: Any) -> Rule:
        note = None if self._trusted else functools.partial(self.note, value)
        return for_old_files(value, open_rule(value, self.allowance, note))

    def _inert(self, name: str) -> type[Unknown]:
        if name not in self._inert_classes:
            self.allowance.spend(CLASS_COST + len(name))
            self._inert_classes[name] = named(name)
        return self._inert_classes[name]

    def rule_for(self, value: Any) -> Rule:
        """The rule for calling `value`, which a name stands for or a call has made."""
        if (rule := self._rules.get(id(value))) is not None:
            return rule
        self.allowance.spend(CLASS_COST)
        if isinstance(value, Unknown):
            return inert_rule(functools.partial(self._inert(f"{value.name}(...)"), value))
        if callable(value) and (self._trusted or self._open):
            return self._open_rule(value)
        raise pickle.UnpicklingError(f"it calls a value of the type {type(value).__name__}")

    def attribute(self, owner: Any, name: str) -> Any:
        """What the name of `owner` stands for with `name` after it. Nothing is asked of `owner`."""
        if id(owner) not in self._names:
            raise Unexpected(Unknown)
        if self.is_allowed(owner) and (member := self._allowed.member(owner, name)) is not NOTHING:
            return member
        module, outer = self._names[id(owner)]
        return self._find(module, f"{outer}.{name}")

    def has_allowed(self) -> bool:
        """Whether the file has named anything that the caller allows."""
        return bool(self._open)

    def is_allowed(self, value: Any) -> bool:
        """Whether `value` stands for a name that the caller allows."""
        return id(value) in self._open

    def note(self, kind: Any, parts: Any) -> None:
        """Records what an allowed callable, or its object, is given."""
        self._given.append((kind, parts))

    def is_lent(self, block: Block) -> bool:
        """Whether `block` stands for bytes that are to be an array's data."""
        return id(block) in self._lent

    def _convert(self, block: Block, is_writable: bool, user: Any, place: int) -> Any:
        if user is not None and self._numpy and self._numpy.takes_block(user, place):
            return self._lent.setdefault(id(block), block)
        return bytearray(block) if is_writable else bytes(block)

    def _fill(self, container: Any, items: tuple[Any, ...]) -> None:
        if type(container) is dict:
            self.allowance.add_keys(
                items[::2], container, lambda it: container.update(pairs(it)), items
            )
        else:
            self.allowance.add_keys(items, container, container.update, items)

    def _freeze(self, items: tuple[Any, ...]) -> frozenset[Any]:
        return frozenset(self.allowance.set_of(items))

    def inert_names(self, value: Any) -> set[str]:
        """What to allow so that nothing in `value`, which `load` has given, would be inert."""
        if self.missing:
            return self.missing
        # A guarded function, such as NumPy's, has an inert class that is seldom more than called.
        # Searching a large value takes long, so that is done only if something still refers to one.
        self._found.clear()
        counts = [sys.getrefcount(it) for it in (named(""), *self._inert_classes.values())]
        if all(count <= counts[0] + 1 for count in counts):
            return set()
        return set(inert_names_in(value, set(), self.is_allowed))

    def _find_half_made(self) -> None:
        seen: set[int] = set()
        for kind, parts in self._given if self._inert_classes else ():
            if names := set(inert_names_in(parts, seen, self.is_allowed)):
                has_name = hasattr(kind, "__qualname__")
                self.half_made.add(full_name(kind if has_name else type(kind)))
                self.lacking |= names
        # A date is inert only for want of its zone, and allowing it would not help.
        self.lacking = self.lacking & self.missing or self.lacking


def _if_installed(module: str, name: str) -> Any:
    """Only what is loaded already, since a guard may serve in place of a library."""
    return vars(sys.modules[module]).get(name) if module in sys.modules else None
