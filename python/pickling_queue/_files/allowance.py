"""What a file's objects may cost, which is `max_size`. Time is counted in bytes too."""

from __future__ import annotations

import collections
import os
from collections.abc import Collection, Sequence
from typing import Any

from .._native import Machine

#: What a place in a list takes, and one in a dict or a set.
ITEM, ENTRY = 8, 64

#: One key in this many is checked for collisions.
_SAMPLED = 64


class Allowance:
    """The machine counts what it makes itself. A guard spends here before it copies or computes."""

    def __init__(self, machine: Machine) -> None:
        self.spend, self._spend_on_hashing = machine.spend, machine.spend_on_keys
        self._samples: dict[int, tuple[object, collections.Counter[int]]] = {}
        # A file must not be able to tell which keys those are.
        self._until_sample = os.urandom(1)[0] % _SAMPLED

    def spend_on_keys(self, keys: Sequence[Any], container: object = None) -> None:
        """For putting `keys` into a dict or a set, which is a new one if there is no `container`.

        A key is compared with each earlier one of the same hash, and a file can give all the same.
        """
        self._spend_on_hashing(keys)
        sample = keys[self._until_sample :: _SAMPLED]
        self._until_sample = (self._until_sample - len(keys)) % _SAMPLED
        if not sample:
            return
        seen = collections.Counter[int]()
        if container is not None:
            seen = self._samples.setdefault(id(container), (container, seen))[1]
        for code in map(hash, sample):
            self.spend(seen[code] * _SAMPLED**2 * ITEM)
            seen[code] += 1

    def spend_on_copy(self, items: Collection[Any], *, as_keys: bool) -> None:
        self.spend(len(items) * (ENTRY if as_keys else ITEM))
        if as_keys:
            self.spend_on_keys(list(items))

    def close(self) -> None:
        self._samples.clear()
