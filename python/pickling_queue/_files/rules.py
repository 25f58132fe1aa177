"""Rules: what may be done with each callable that a file names, and with what it makes."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._native import Block
from .allowance import Allowance
from .unknown import Unknown

Step: TypeAlias = Callable[..., Any]


class Rule(NamedTuple):
    """The functions that stand for a pickle's opcodes."""

    #: `call(*args)` makes the object.
    call: Step
    #: `new(args, kwargs)` makes it as `__new__` would. `kwargs` may be `None`.
    new: Step
    #: `build(obj, state)` gives it its state, and returns it or what is to take its place.
    build: Step
    #: `extend(obj, items)` appends to it.
    extend: Step
    #: `update(obj, items)` sets keys in it. Each is followed by its value.
    update: Step
    #: Whether it takes those last three at any time, and not just once, straight after it is made.
    is_open: bool


class Guard(NamedTuple):
    """What a file that is not trusted gets for a name. Its steps check all that they are given.

    Without a `call` or a `new`, the object stays inert. Without another step, that is an error.
    """

    #: What the name itself loads as, if not an inert class. No harm may come of calling it.
    value: Any = None
    call: Step | None = None
    new: Step | None = None
    build: Step | None = None
    extend: Step | None = None
    update: Step | None = None
    #: Whether it serves a trusted file too, since it also gives arrays their kind and their memory.
    is_always: bool = False


class Maker(Protocol):
    """What a guard needs of the `Unpickler` that is at work, which documents each member."""

    allowance: Allowance

    def rule_for(self, value: Any) -> Rule: ...
    def run(self, step: Step, *arguments: Any) -> Any: ...
    def attribute(self, owner: Any, name: str) -> Any: ...
    def note(self, kind: Any, parts: Any) -> None: ...
    def is_lent(self, block: Block) -> bool: ...
    def is_allowed(self, value: Any) -> bool: ...


class Unexpected(pickle.UnpicklingError):
    """A guard was given what no pickler writes. If that is inert, the object stays inert too."""

    def __init__(self, value: object, what: str | None = None) -> None:
        super().__init__(what or f"a value of the type {type(value).__name__}")
        self.value = value


def expect(value: Any, *kinds: type) -> Any:
    """Subclasses do not count, since their methods could be anything."""
    if type(value) not in kinds:
        raise Unexpected(value)
    return value


def expect_each(values: Sequence[Any], *kinds: type) -> Any:
    for value in values:
        expect(value, *kinds)
    return values


def as_new(call: Step) -> Step:
    """The `new` of a class whose `__new__` does all that a call does."""

    def new(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        if kwargs:
            raise Unexpected(kwargs, "keywords")
        return call(*args)

    return new


def inert_rule(make: Step) -> Rule:
    """For objects that only record what they are given. `make` makes an `Unknown`."""

    def build(unknown: Unknown, state: Any) -> Unknown:
        unknown.state = state
        return unknown

    return Rule(
        call=make,
        new=lambda args, kwargs: make(*args, **kwargs or {}),
        build=build,
        extend=Unknown.extend,
        update=lambda unknown, items: unknown.entries.extend(pairs(items)),
        is_open=True,
    )


def open_rule(maker: Any, allowance: Allowance, note: Callable[[Any], None] | None) -> Rule:
    """Does all that `pickle.load` would. `note` is shown whatever the object is given.

    There is none for a trusted file, which may also change classes and modules.
    """

    def call(*args: Any) -> Any:
        return maker(*noted(args))

    def new(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        if not isinstance(maker, type):
            raise pickle.UnpicklingError(f"{maker!r} is not a class")
        return maker.__new__(maker, *noted(args), **noted(kwargs or {}))

    def build(obj: Any, state: Any) -> Any:
        if note and isinstance(obj, type | FunctionType | ModuleType):
            raise pickle.UnpicklingError(f"it sets the state of {obj!r}, which is not its own")
        _set_state(obj, noted(state))
        return obj

    def extend(obj: Any, items: tuple[Any, ...]) -> None:
        if hasattr(obj, "extend"):
            obj.extend(list(noted(items)))
        else:
            for item in noted(items):
                obj.append(item)

    def update(obj: Any, items: tuple[Any, ...]) -> None:
        def add(run: Sequence[Any]) -> None:
            for key, value in pairs(run):
                obj[key] = value

        allowance.add_keys(noted(items)[::2], obj, add, items)

    def noted(parts: Any) -> Any:
        if note and parts is not None:
            note(parts)
        return parts

    return Rule(call if note else maker, new, build, extend, update, is_open=True)


def _set_state(obj: Any, state: Any) -> None:
    if (set_state := getattr(obj, "__setstate__", None)) is not None:
        set_state(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes is not None:
        own = obj.__dict__
        for name, value in dict.items(attributes):
            own[sys.intern(name) if type(name) is str else name] = value
    if slots is not None:
        for name, value in dict.items(slots):
            setattr(obj, name, value)


def pairs(items: Sequence[Any]) -> zip[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)
