"""What a file's objects may cost, which is `max_size`. Time is counted in bytes too."""

from __future__ import annotations

import gc
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from time import thread_time_ns
from typing import Any, TypeVar

from .._native import Machine

T = TypeVar("T")

#: What a place in a list takes, and one in a dict or a set.
ITEM, ENTRY = 8, 64

#: Keys are added in runs of this many. A smaller table than this is quick whatever its keys.
_RUN = 256

#: These add a key without running Python code. In any other table, it has `_SLOWER` times as long.
_BUILT_IN_TABLES = (dict, set, OrderedDict, defaultdict, Counter)
_SLOWER = 25

#: CPython frees these by plain recursion. So the levels that each counts for, when it lies directly
#: in another, follow the stack that this takes. Any other container puts off what lies over 50
#: deep, so there may be 50 such chains at once.
_LEVELS = {deque: 20, defaultdict: 20, slice: 20}
_LEVELS_OF_AN_ARRAY = 100


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


class Allowance:
    """The machine counts what it makes itself. A guard spends here before it copies or computes."""

    def __init__(self, machine: Machine) -> None:
        self.spend, self._machine = machine.spend, machine
        self._levels: dict[type, int] = dict(_LEVELS)
        #: By the identity of such a container: the longest chain that begins there.
        self._depths: dict[int, int] = {}
        #: The values that lie in another, and how much they have deepened without its knowing.
        self._held: set[int] = set()
        self._unseen_depth = 0

    def add_keys(
        self,
        keys: Sequence[Any],
        table: Any,
        add: Callable[[Sequence[T]], object],
        items: Sequence[T],
    ) -> None:
        """Calls `add` with the `items`, which put `keys` into `table`, in runs that are timed.

        A file can give keys that all have one hash, or that all look for a place in the same slots.
        """
        self._machine.spend_on_keys(keys)
        if len(keys) + (len(table) if isinstance(table, dict | set) else _RUN) < _RUN:
            add(items)
            return
        slower = 1 if type(table) in _BUILT_IN_TABLES else _SLOWER
        for start in range(0, len(items), _RUN):
            run, collections = items[start : start + _RUN], _full_collections()
            began = thread_time_ns()
            add(run)
            nanos = thread_time_ns() - began
            # One takes seconds in a large program, and they are too rare for a file to hide behind.
            if _full_collections() == collections:
                self._machine.spend_on_probing(slower * len(run), nanos)

    def set_of(self, keys: Collection[Any]) -> set[Any]:
        self.spend(len(keys) * ENTRY)
        self.add_keys(listed := list(keys), made := set[Any](), made.update, listed)
        return made

    def dict_of(self, entries: Iterable[Any]) -> dict[Any, Any]:
        self.spend(len(pairs := list(entries)) * ENTRY)
        self.add_keys([key for key, _ in pairs], made := dict[Any, Any](), made.update, pairs)
        return made

    def spend_on_copy(self, items: Collection[Any]) -> None:
        """For a list or a tuple."""
        self.spend(len(items) * ITEM)

    def count_arrays(self, *kinds: type) -> None:
        """Makes `nest` count these too."""
        self._levels |= dict.fromkeys(kinds, _LEVELS_OF_AN_ARRAY)

    def nest(self, container: object, parts: Iterable[Any]) -> None:
        """For putting `parts` into a container. It raises if freeing that might overflow."""
        levels = self._levels
        if type(container) not in levels or not (
            inner := [id(p) for p in parts if type(p) in levels]
        ):
            return
        old = self._depths.get(id(container), 0)
        depth = max(old, levels[type(container)] + max(self._depths.get(it, 0) for it in inner))
        self._unseen_depth += (depth - old) * (id(container) in self._held)
        self._depths[id(container)] = depth
        self._held.update(inner)
        self._machine.check_depth(depth + self._unseen_depth)

    def close(self) -> None:
        self._depths.clear()
        self._held.clear()
