"""Random generators of torch, NumPy and `random`: seeding them, and saving their states."""

from __future__ import annotations

import base64
import functools
import json
import random
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

try:
    import numpy as numpy
except ImportError:
    numpy = None  # type: ignore[assignment]


class Generator(NamedTuple):
    """Any library's generator. `dumps` gives a state's bytes, and `loads` is the reverse."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    dumps: Callable[[Any], bytes]
    loads: Callable[[bytes], Any]

    def to_text(self, state: Any) -> str:
        return base64.b64encode(zlib.compress(self.dumps(state))).decode()

    def from_text(self, text: str) -> Any:
        return self.loads(zlib.decompress(base64.b64decode(text)))


def _json(state: Any) -> bytes:
    return json.dumps(state, default=lambda array: array.tolist()).encode()


def _of_torch(source: torch.Generator) -> Generator:
    def loads(data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    return Generator(source.get_state, source.set_state, lambda it: bytes(it.tolist()), loads)


def _of_random(source: Any) -> Generator:
    def loads(data: bytes) -> tuple[Any, ...]:
        version, words, spare = json.loads(data)
        return version, tuple(words), spare

    return Generator(source.getstate, source.setstate, _json, loads)


def _of_numpy(source: Any) -> Generator:
    if isinstance(source, numpy.random.Generator):
        bits = source.bit_generator
        return Generator(
            lambda: bits.state, functools.partial(setattr, bits, "state"), _json, json.loads
        )

    def set_state(state: dict[str, Any]) -> None:
        # NumPy reads the words one by one, which is fifteen times as fast from a list.
        if isinstance(key := state["state"].get("key"), numpy.ndarray):
            state = state | {"state": state["state"] | {"key": key.tolist()}}
        source.set_state(state)

    return Generator(functools.partial(source.get_state, False), set_state, _json, json.loads)


def of(source: object) -> Generator | None:
    """`None` unless it is a generator that has a state."""
    if isinstance(source, torch.Generator):
        return _of_torch(source)
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return _of_random(source)
    if numpy and isinstance(source, numpy.random.Generator | numpy.random.RandomState):
        return _of_numpy(source)
    return None


#: Those that a library's plain functions draw from. Stored states have these names.
GLOBAL = {"torch": _of_torch(torch.default_generator), "random": _of_random(random)}
if numpy:
    GLOBAL["numpy"] = _of_numpy(numpy.random)


def seed_all(seed: int) -> None:
    """Seeds the global generators. Seeds that are near each other give unrelated streams."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy:
        # torch has the same generator, and so would give the same bits from the same seed.
        numpy.random.seed((seed + (1 << 31)) % (1 << 32))


class Swapped:
    """Inside `with`, the global generators named in `states` go on from those, and update them.

    The program's own states are put back afterwards.
    """

    def __init__(self, states: dict[str, Any], *, is_seeded_inside: bool = False) -> None:
        """If the code inside seeds them anyway, only the names in `states` matter."""
        self.states, self._is_kept = states, not is_seeded_inside
        self._outer: dict[str, Any] = {}

    def __enter__(self) -> None:
        self._outer = {name: GLOBAL[name].get() for name in self.states}
        for name, state in self.states.items() if self._is_kept else ():
            GLOBAL[name].set(state)

    def __exit__(self, *_exception: object) -> None:
        for name, outer in self._outer.items():
            if self._is_kept:
                self.states[name] = GLOBAL[name].get()
            GLOBAL[name].set(outer)

    def drop_equal(self) -> None:
        """Stops swapping those that the program has brought to the same state itself."""
        for name, state in list(self.states.items()):
            if GLOBAL[name].dumps(state) == GLOBAL[name].dumps(GLOBAL[name].get()):
                del self.states[name]
