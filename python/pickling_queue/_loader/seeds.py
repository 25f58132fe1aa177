"""Seeding each batch of an indexed dataset, so that it is the same whichever worker makes it.

A generator's seed follows from the epoch, the rank and the batch, and from the loader's seed. If
`worker_init_fn` has seeded the generator, what it gave worker 0 takes the place of the loader's
seed. That worker publishes it, as one 64-bit word for each of these:

    | whether the rest is there | each global generator | all that the dataset holds |

A word is zero if `worker_init_fn` has left its generators alone.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._native import Block
from . import held
from .generators import GLOBAL, Generator, mixed, states_of, to_text

_LOOK_EVERY = 0.001
_WORDS = len(GLOBAL) + 2


class EpochSeed(NamedTuple):
    #: The loader's seed for this epoch, which is rank 0's.
    seed: int
    #: How many epochs the workers have run before this one.
    age: int
    rank: int

    def for_word(self, word: int) -> int:
        if word:
            return mixed(word, self.age, self.rank)
        return mixed(self.seed, "rank", self.rank) if self.rank else self.seed


def new_table() -> Block:
    memoryview(block := Block.shared(8 * _WORDS))[:] = bytes(8 * _WORDS)
    return block


class Seeder:
    """Make a seeder before `worker_init_fn` runs. `roots` hold the generators to be seeded."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots, self._words = roots, [0] * (_WORDS - 1)
        self.held: dict[str, Generator] = {}
        #: By path, what is added to a generator's seed.
        self._offset_of: dict[str, int] = {}
        #: The latest epoch. For each generator, what seeds it and its seed for that one's batch 0.
        self._epoch: tuple[int, ...] = ()
        self._firsts: list[tuple[Callable[[int], object], int]] = []
        self.search()
        self._before = self._states()

    def search(self) -> bool:
        """Finds the generators that are held now, and says whether any is new.

        Those that are found in one state stay alike, as the transforms of an image and a mask must.
        """
        before, self.held = self.held, held.generators_in(self._roots)
        first_with = dict[str, str]()
        for path, it in self.held.items():
            if path not in self._offset_of:
                first = first_with.setdefault(to_text(it.get()), path)
                self._offset_of[path] = zlib.crc32(first.encode())
        self._epoch = ()
        return not self.held.keys() <= before.keys()

    def _states(self) -> list[dict[str, Any]]:
        return [*({name: it.get()} for name, it in GLOBAL.items()), states_of(self.held)]

    def agree(self, worker: int, table: Block) -> None:
        """Is called after `worker_init_fn`. It waits for worker 0's, or that of its replacement."""
        self._offset_of.clear()
        self.search()
        words = memoryview(table).cast("q")
        if worker == 0 and not words[0]:
            for place, (before, now) in enumerate(zip(self._before, self._states(), strict=True)):
                changed = [to_text(it) for name, it in now.items() if it != before.get(name)]
                words[1 + place] = mixed(*changed) if changed else 0
            words[0] = 1
        while not words[0]:
            time.sleep(_LOOK_EVERY)
        self._words = words[1:].tolist()

    def seed(self, epoch: tuple[int, ...], batch: int) -> None:
        """`epoch` has the fields of an `EpochSeed`."""
        if epoch != self._epoch:
            self._epoch, self._firsts = epoch, [*self._first_seeds(EpochSeed(*epoch))]
        for seed, first in self._firsts:
            seed(first + batch)

    def _first_seeds(self, epoch: EpochSeed) -> Iterator[tuple[Callable[[int], object], int]]:
        *of_global, of_held = map(epoch.for_word, self._words)
        yield from zip((it.seed for it in GLOBAL.values()), of_global, strict=True)
        yield from ((it.seed, of_held + self._offset_of[path]) for path, it in self.held.items())
