"""What a stream carries from one pass into the next, so that a fresh copy of it can take over.

A persistent worker keeps its dataset, as the loop's own process does. The stream may count its
epochs there, shuffle its list of files in place, or go on drawing from a generator. A *condition*
has what a fresh copy lacks of that. It is part of the stored state, as a dict of

| Key | Value |
| --- | --- |
| generators | States by name or path, as text. A global one is left out if torch's seed gives it |
| attributes | By path, the `repr` of each that the stream has changed, or `None` if it is absent |
| state | The stream's own `state_dict`, or `None` |

Some changes cannot be written down, such as an iterator's progress. There is no condition then, and
a fresh copy must read the earlier passes again.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import io
import math
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch

from .._native import find_shared
from .._private import torch as torch_private
from . import generators, held
from .generators import Generator, numpy

#: An attribute with more values than this cannot be written down.
_MOST_VALUES = 10_000
#: How many items of a larger one are looked at, to see whether it has changed.
_LOOKS = 16
_FILES = io.TextIOWrapper, io.BufferedIOBase, io.RawIOBase, io.StringIO


def has_state(thing: object) -> bool:
    """A base class may declare the methods, and leave it to its subclasses to write them."""
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        return False
    code = getattr(thing.state_dict, "__code__", None)
    return getattr(code, "co_names", ()) != ("NotImplementedError",)


def _has_shuffle_buffer(stream: object) -> bool:
    """Hugging Face's, whose samples its state leaves out."""
    kinds = (type(obj).__name__ for _, obj in held.objects_in({"": stream}))
    return "BufferShuffledExamplesIterable" in kinds


class _Attribute(NamedTuple):
    holder: Any
    name: str
    value: Any
    #: Its `repr`, if that gives it back. A deque's is that of a list.
    text: str | None
    #: Otherwise, something that changes when it is changed in place.
    glimpse: object


class Tracker:
    """Watches one copy of a stream, which lies under `roots["dataset"]`."""

    def __init__(self, roots: dict[str, Any], is_alone: bool) -> None:
        """Unless it `is_alone` in its process, the loop may change things too."""
        self._roots, self._is_alone = roots, is_alone
        self._stream = roots["dataset"]
        #: Whether it keeps a state that may be exact.
        self.has_state = has_state(self._stream) and not _has_shuffle_buffer(self._stream)
        #: The states that a fresh worker has too.
        self._seeded = generators.states_of(generators.GLOBAL) if is_alone else {}
        self.generators: dict[str, Generator] = {}
        #: The paths of the attributes that the stream has changed.
        self._changed: set[str] = set()
        #: The attributes and the generators' states at the start of the latest pass.
        self._start: dict[str, _Attribute] = {}
        self.start_states: dict[str, Any] = {}
        self._start_own: Any = None
        #: The objects and the generators that a fresh copy has.
        self._first: tuple[set[str], set[str]] | None = None
        #: Whether a condition can say all that the latest pass has left for the next.
        self.is_describable = True
        #: By path, what `load` has set from nothing: each as it was before, and after.
        self._loaded: dict[str, tuple[_Attribute, _Attribute]] = {}

    @property
    def is_fresh(self) -> bool:
        return self._first is None

    def _look(self) -> dict[str, _Attribute]:
        self.generators = generators.GLOBAL | held.generators_in(self._roots)
        return {
            f"{path}.{name}": _Attribute(obj, name, value, *_described(value))
            for path, obj in held.objects_in(self._roots)
            if not issubclass(type(obj), generators.KINDS)
            for name, value in held.variables_of(obj).items()
        }

    def restore(self, condition: dict[str, Any] | None) -> None:
        """Brings a fresh copy to `condition`."""
        self._look()
        holders = dict(held.objects_in(self._roots))
        self._first = set(holders), set(self.generators)
        if condition is None:
            return
        self._changed = set(condition["attributes"])
        self._set(holders, condition["attributes"])
        if condition["state"] is not None and self.has_state:
            self.load(condition["state"])
            self.forget_load()
        self._look()
        generators.restore(self.generators, condition["generators"])
        self._start_own = condition["state"]

    def _set(self, holders: dict[str, Any], texts: dict[str, str | None]) -> None:
        for path, text in texts.items():
            where, _, name = path.rpartition(".")
            if text is None:
                held.attributes_of(holders.get(where)).pop(name, None)
                continue
            old: Any = held.variables_of(holders.get(where)).get(name)
            new = ast.literal_eval(text)
            # Something else may hold the same container.
            if (type(old), type(new)) in ((list, list), (deque, list), (dict, dict), (set, set)):
                old.clear()
                (old.extend if type(new) is list else old.update)(new)
            else:
                held.assign(holders.get(where), name, new)

    def load(self, state: Any) -> None:
        """Gives the stream a state of its own."""
        before = self._look()
        self._stream.load_state_dict(copy.deepcopy(state))
        self._loaded = {
            path: (old, new)
            for path, new in self._look().items()
            if (old := before.get(path)) and old.text is not None and old.text != new.text
            if not ast.literal_eval(old.text) and path not in self._changed
        }

    def forget_load(self) -> None:
        """Clears what `load` has left for the next `iter`, so that a pass starts at its start.

        Hugging Face's streams would otherwise start every later pass where the state says.
        """
        for path in filter(self._is_as_loaded, self._loaded):
            old = self._loaded[path][0]
            blank = ast.literal_eval(old.text or "")
            is_deque = type(old.value) is deque
            held.assign(old.holder, old.name, deque(maxlen=old.value.maxlen) if is_deque else blank)
        self._loaded = {}

    def _is_as_loaded(self, path: str) -> bool:
        if path not in self._loaded:
            return False
        new = self._loaded[path][1]
        now = held.variables_of(new.holder).get(new.name)
        return now is new.value and _described(now)[0] == new.text

    def begin_pass(self) -> None:
        if self._start:
            self._start_own = self._own_state()
        self._start = self._look()
        self.start_states = generators.states_of(self.generators)

    def rewind(self) -> None:
        """Takes the stream back to the start of the pass, after a false start."""
        self.forget_load()
        changed = self._note_changes(self._look(), is_own_doing=True)
        self._set(dict(held.objects_in(self._roots)), _texts(self._start, changed))
        generators.restore(self.generators, self.start_states)

    def at_start(self) -> dict[str, Any] | None:
        """The condition in which this pass began. It is asked for after the first batch."""
        self._note_changes(self._look(), is_own_doing=True)
        if not self.is_describable:
            return None
        return self._condition(self._start, self.start_states, self._start_own)

    def end_pass(self) -> None:
        self.forget_load()
        now = self._look()
        self._note_changes(now, self._is_alone)
        suspects = (path for path, it in now.items() if self._may_blame(it, self._is_alone))
        self.is_describable = self.has_state or not any(
            self._is_beyond_words(path, now[path]) for path in suspects
        )

    def at_end(self) -> dict[str, Any] | None:
        """The condition in which the next pass would begin."""
        self.end_pass()
        if not self.is_describable:
            return None
        now = self._look()
        return self._condition(now, generators.states_of(self.generators), self._own_state())

    def _own_state(self) -> Any:
        return copy.deepcopy(self._stream.state_dict()) if self.has_state else None

    def _condition(
        self, attributes: dict[str, _Attribute], states: dict[str, Any], own: Any
    ) -> dict[str, Any]:
        new = {name: it for name, it in states.items() if it != self._seeded.get(name)}
        texts = {name: generators.to_text(state) for name, state in new.items()}
        return {"generators": texts, "attributes": _texts(attributes, self._changed), "state": own}

    def _may_blame(self, attribute: _Attribute, is_own_doing: bool) -> bool:
        if is_own_doing:
            return True
        holder = attribute.holder
        if type(holder) is FunctionType:
            return held.is_assigned_by(holder, attribute.name)
        kind = holder if issubclass(type(holder), type) else type(holder)
        return issubclass(kind, torch.utils.data.Dataset)

    def _note_changes(self, now: dict[str, _Attribute], is_own_doing: bool) -> set[str]:
        assert self._first is not None
        changed = {
            path
            for path, it in now.items()
            if it.text != getattr(self._start.get(path), "text", None)
            and self._may_blame(it, is_own_doing)
            and not self._is_as_loaded(path)
            and path.rpartition(".")[0] in self._first[0]
        }
        self._changed |= changed
        return changed

    def _is_beyond_words(self, path: str, now: _Attribute) -> bool:
        """Whether it carries something into the next pass that a condition would not have."""
        assert self._first is not None
        if now.text is not None:
            return False
        old = self._start.get(path)
        if old is not None and old.text is None and old.value is not now.value:
            return False  # Each pass makes it anew.
        if generators.of(now.value):
            return path in self.generators and path not in self._first[1]
        is_iterator = hasattr(type(now.value), "__next__") and not held.attributes_of(now.value)
        if is_iterator and not isinstance(now.value, io.IOBase):
            return True
        return now.glimpse != getattr(old, "glimpse", None)


def _texts(attributes: dict[str, _Attribute], paths: set[str]) -> dict[str, str | None]:
    """One that is there, but cannot be written down, is left out."""
    return {
        path: it and it.text
        for path in sorted(paths)
        if (it := attributes.get(path)) is None or it.text is not None
    }


def _described(value: Any) -> tuple[str | None, object]:
    """An `_Attribute`'s text and glimpse."""
    if type(value) is deque and len(value) <= _MOST_VALUES:
        value = list(value)
    if all(place < _MOST_VALUES and is_so for place, is_so in enumerate(_are_literal(value))):
        return repr(value), None
    kind = type(value)
    if kind is list:
        return None, (len(value), *map(id, value[:: len(value) // _LOOKS + 1]))
    if issubclass(kind, _FILES):
        return None, _place_in(value)
    if kind in (dict, set, deque):
        return None, (len(value), id(next(iter(value), None)))
    if numpy and kind is numpy.ndarray and value.size and find_shared(value.ctypes.data) is None:
        return None, value.flat[:: value.size // _LOOKS + 1].tobytes()
    if kind is torch.Tensor and not _is_shared(value):
        with contextlib.suppress(RuntimeError):  # One from inference mode counts no changes.
            return None, torch_private.changes_to(value)
    return None, None


def _place_in(file: Any) -> object:
    try:
        return None if file.closed or not file.readable() or not file.seekable() else file.tell()
    except OSError:
        return object()  # A text file does not tell while it is being iterated over.


def _is_shared(tensor: Any) -> bool:
    """What is written to shared memory outlasts the worker."""
    return tensor.layout is torch.strided and bool(
        tensor.untyped_storage().is_shared() or find_shared(tensor.data_ptr()) is not None
    )


def _are_literal(value: Any) -> Iterator[bool]:
    """For each of the values in it, whether `ast.literal_eval` reads it."""
    unvisited = [iter((value,))]
    while unvisited:
        for part in unvisited[-1]:
            kind = type(part)
            if kind in (list, tuple, set, dict):
                yield len(unvisited) < 32 and len(part) <= _MOST_VALUES
                unvisited.append(iter(part.items() if kind is dict else part))
                break
            is_short = kind not in (str, bytes) or len(part) <= _MOST_VALUES
            yield kind in held.ATOMS and is_short and (kind is not float or math.isfinite(part))
        else:
            unvisited.pop()
