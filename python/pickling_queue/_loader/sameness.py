"""Noticing that a cached dataset would not give the same sample each time."""

from __future__ import annotations

import os
import secrets
from time import perf_counter
from typing import Any

from .._digests.fingerprint import fingerprint
from . import generators, held
from .sample_parts import from_parts, to_parts

#: Comparing kept samples with fresh ones takes one part in this many of a process's time.
_SELDOM = 200

#: The threads that have read any cache. One's transform may draw while another loads.
readers: set[int] = set()
os.register_at_fork(after_in_child=readers.clear)


class Watcher:
    """Loads one process's samples, as the parts that a cache keeps."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._known: dict[str, generators.Generator] = {}
        self._loads, self._next_check = 0, 0.0

    def load(self, index: Any) -> list[Any]:
        # A load may make a generator, most likely an early one. Searching takes milliseconds.
        if is_thorough := self._loads < 8 or self._loads.bit_count() == 1:
            self._known = generators.GLOBAL | held.generators_in({"dataset": self.dataset})
        self._loads += 1
        before = self._states(is_thorough)
        parts = to_parts(self.dataset[index])
        after = self._states(is_thorough)
        name = next((it for it in before if before[it] != after[it]), None)
        if name is None or self._is_blameless(index, parts, self._known[name]):
            return parts
        source = f"the global generator of {name}" if name in generators.GLOBAL else name
        raise RuntimeError(
            f"the dataset uses {source} as it loads sample {index}, and a cache would repeat "
            "that draw in every epoch; move the random step into the cache's `transform`"
        )

    def check_now_and_then(self, index: Any, kept: list[Any]) -> None:
        """The first call always checks."""
        if (began := perf_counter()) < self._next_check:
            return
        fresh = self.load(index)
        if not self._are_same(fresh, kept):
            raise RuntimeError(
                f"sample {index} now differs from the one that was cached. If the dataset has "
                "changed, make a new cache. If it is random, move that step into `transform`"
            )
        self._next_check = began + _SELDOM * (perf_counter() - began)

    def _states(self, is_thorough: bool) -> dict[str, Any]:
        return {
            name: it.get() if is_thorough or it.glance is None else it.glance()
            for name, it in self._known.items()
        }

    def _is_blameless(self, index: Any, parts: list[Any], moved: generators.Generator) -> bool:
        """Loads the sample again, since it may have been another thread or an import that drew."""
        if len(readers) > 1:
            return self._are_same(to_parts(self.dataset[index]), parts)
        # From another state, so that a dataset which seeds the generator changes it again.
        state = moved.get()
        moved.seed(secrets.randbits(32))
        other = moved.get()
        try:
            self.dataset[index]
            return bool(moved.get() == other)
        finally:
            moved.set(state)

    def _are_same(self, first: list[Any], second: list[Any]) -> bool:
        """Equal values may pickle differently, as a set of strings does in another process."""
        return first == second or self._digest(first) == self._digest(second)

    def _digest(self, parts: list[Any]) -> str:
        return fingerprint(from_parts([parts[0], *map(bytearray, parts[1:])]))
