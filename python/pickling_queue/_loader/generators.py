"""Random generators of torch, NumPy and `random`: seeding them, and saving their states."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import random
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .._native import bytes_at
from .._private import stdlib

try:
    import numpy as numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

#: 624 words, and the place among them.
_MT19937_BYTES = 4 * 625


class Generator(NamedTuple):
    """Any library's generator. A state is bytes or plain values, so two can be compared."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    #: Seeds that are near each other give unrelated streams.
    seed: Callable[[int], object]
    #: Gives a state from the bytes that `to_text` has packed.
    loads: Callable[[bytes], Any] = json.loads
    #: Is much quicker than `get`. It changes with each draw, but for that of a spare normal number.
    glance: Callable[[], Any] | None = None

    def from_text(self, text: str) -> Any:
        return self.loads(zlib.decompress(base64.b64decode(text)))


def to_text(state: Any) -> str:
    data = state if type(state) is bytes else json.dumps(state).encode()
    return base64.b64encode(zlib.compress(data, 1)).decode()


def of_torch(source: torch.Generator) -> Generator:
    def get() -> bytes:
        state = source.get_state()
        return bytes(bytes_at(state.data_ptr(), state.nbytes))

    def set_state(state: bytes) -> None:
        source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return Generator(get, set_state, source.manual_seed, bytes)


def _of_random(source: Any) -> Generator:
    def loads(data: bytes) -> tuple[Any, ...]:
        version, words, spare = json.loads(data)
        return version, tuple(words), spare

    seed_words = super(random.Random, source).seed

    def seed(number: int) -> None:
        """What `Random.seed` comes to for an integer, after its many questions about the type."""
        seed_words(number)
        source.gauss_next = None

    if type(source) is not random.Random:
        return Generator(source.getstate, source.setstate, source.seed, loads)
    glance = functools.partial(stdlib.twisters_memory, source)
    return Generator(source.getstate, source.setstate, seed, loads, glance)


def _with_lists(state: Any) -> Any:
    if type(state) is dict:
        return {key: _with_lists(part) for key, part in state.items()}
    return state.tolist() if type(state) is numpy.ndarray else state


def _of_numpy(source: Any) -> Generator:
    bits = source.bit_generator
    set_state = functools.partial(setattr, bits, "state")
    return Generator(
        lambda: _with_lists(bits.state), set_state, lambda it: set_state(type(bits)(it).state)
    )


def _of_old_numpy(source: Any) -> Generator:
    def seed(number: int) -> None:
        try:
            # torch has the same generator, and so would give the same bits from the same seed.
            source.seed((number & 0xFFFF_FFFF) ^ 0x8000_0000)
        except TypeError:  # Only MT19937 can be seeded so.
            source.set_state(
                numpy.random.RandomState(type(source._bit_generator)(number)).get_state(False)
            )

    def get() -> Any:
        return _with_lists(source.get_state(False))

    def glance() -> Any:
        if type(bits := source._bit_generator) is not numpy.random.MT19937:
            return get()
        return bytes(bytes_at(bits.ctypes.state_address, _MT19937_BYTES))

    return Generator(get, source.set_state, seed, glance=glance)


#: The types of those that may have a state.
KINDS: tuple[type, ...] = (torch.Generator, random.Random)
KINDS += (numpy.random.Generator, numpy.random.RandomState) if numpy else ()


def of(source: Any) -> Generator | None:
    """`None` unless it is a generator that has a state."""
    if not issubclass(type(source), KINDS) or isinstance(source, random.SystemRandom):
        return None
    if isinstance(source, torch.Generator):
        return of_torch(source)
    if isinstance(source, random.Random):
        return _of_random(source)
    return (_of_numpy if isinstance(source, numpy.random.Generator) else _of_old_numpy)(source)


#: The generators that a library's plain functions draw from. Stored states have these names.
GLOBAL_SOURCES: dict[str, Any] = {"torch": torch.default_generator, "random": stdlib.GLOBAL_RANDOM}
GLOBAL_SOURCES |= {"numpy": vars(numpy.random.mtrand)["_rand"]} if numpy else {}
GLOBAL = {name: it for name, source in GLOBAL_SOURCES.items() if (it := of(source))}


def seed_all(seed: int) -> None:
    for generator in GLOBAL.values():
        generator.seed(seed)


def mixed(*parts: object) -> int:
    """A seed that follows from all of `parts`. Stored states rely on its values."""
    digest = hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def states_of(known: Mapping[str, Generator]) -> dict[str, Any]:
    return {name: generator.get() for name, generator in known.items()}


def restore(known: Mapping[str, Generator], states: Mapping[str, Any]) -> None:
    """Each state may be as text. One whose generator is not among the `known` is passed over."""
    for name, state in states.items():
        if (generator := known.get(name)) is not None:
            generator.set(generator.from_text(state) if type(state) is str else state)


class Swapped:
    """Inside `with`, the generators named in `states` go on from those, and update them.

    The program's own states are put back afterwards.
    """

    def __init__(self, states: dict[str, Any], known: Mapping[str, Generator] = GLOBAL) -> None:
        self.states, self._known = states, known
        self._outer: dict[str, Any] = {}

    def __enter__(self) -> None:
        self._outer = {name: self._known[name].get() for name in self.states}
        restore(self._known, self.states)

    def __exit__(self, *_exception: object) -> None:
        for name, outer in self._outer.items():
            self.states[name] = self._known[name].get()
            self._known[name].set(outer)

    def drop_equal(self) -> None:
        """Stops swapping those that the program has brought to the same state itself."""
        for name, state in list(self.states.items()):
            if state == self._known[name].get():
                del self.states[name]
