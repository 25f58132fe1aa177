"""What a loader remembers between epochs, and how that is stored.

An epoch's order is not stored. The state has what the order follows from, as it was at the epoch's
start, and a resume draws from the sampler again. This is a stored format: version 1 is a dict of

| Key | Value |
| --- | --- |
| version | 1 |
| loader | What the loader that loads it must have in common with the one that saved it |
| rank | The rank that saved it |
| epoch | How many epochs came before this one |
| seed, seed_epoch | The workers' seed, `None` at first, and the epoch in which it was drawn |
| generators | Their states by name, as base64 of zlib |
| torch_at_save | A checksum of torch's global generator when the state was saved |
| samplers | For each in the chain, its own state if it keeps one, or else `None` |
| sampler_epoch | What `set_epoch` had been given, or `None` |
| progress | `None` between epochs. Else see `IndexedEpoch.progress` or `StreamEpoch.progress` |
| openings | How often the epoch called `iter` on its sampler |
| pipe_seed | The seed that a data pipe's shards share, or `None` |
"""

from __future__ import annotations

import copy
import hashlib
import zlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, dataloader

from . import samplers
from .generators import GLOBAL, Swapped
from .makers import has_state

VERSION = 1
_KEYS = {"loader", "rank", "epoch", "seed", "seed_epoch", "generators", "samplers"}
_KEYS |= {"sampler_epoch", "progress", "openings", "pipe_seed", "torch_at_save"}


@dataclass
class Opening:
    """What an epoch begins with."""

    sampler: Iterator[Any]
    #: What a worker's seed follows from, and what this epoch's random streams do.
    workers_seed: int
    seed: int
    pipe_seed: int | None
    #: Where to go on from, and whether this rank saved that.
    progress: dict[str, Any] | None
    is_own: bool


class History:
    def __init__(self) -> None:
        #: After a resume, the loader draws from its own copies of the global generators.
        self.own = Swapped({})
        #: torch's seed at that time. The copy of its generator serves later epochs too, until the
        #: program seeds that. It is `None` if the program has restored the generator itself.
        self._torch_seed: int | None = None
        self._epoch, self._seed_epoch = 0, 0
        self._seed: int | None = None
        #: The state that was loaded, until an epoch begins.
        self._loaded: dict[str, Any] | None = None
        #: The latest epoch's state at its start, with the generators' states not yet as text.
        self._at_start: dict[str, Any] = {}

    @property
    def is_resuming(self) -> bool:
        return self._loaded is not None

    def copy(self) -> History:
        other = copy.copy(self)
        other.own = Swapped(dict(self.own.states))
        return other

    def begin(self, loader: DataLoader[Any], has_workers: bool) -> Opening:
        """Draws what the stock loader would, in the same order."""
        chain, loaded = samplers.chain_of(loader), self._loaded
        progress = loaded and loaded["progress"]
        if loaded is not None and progress is not None:
            self._restore(loader, loaded)
            if _torch_checksum() == loaded["torch_at_save"]:
                self._torch_seed = None
        elif "torch" in self.own.states and torch.initial_seed() == self._torch_seed:
            self.own = Swapped({"torch": self.own.states["torch"]})
        else:
            self.own = Swapped({})
        self.own.drop_equal()

        at_start = self._snapshot(loader, chain)
        keeps_seed = loader.persistent_workers and self._seed is not None
        openings = 2 if has_workers and not keeps_seed else 1
        if loaded is not None and progress is not None:
            keeps_seed, openings = self._seed_epoch < self._epoch, loaded["openings"]
        with self.own:
            pipe_seed = _pipe_seed(loader)
            sampler = iter(loader._index_sampler)
            drawn = None if keeps_seed else _draw_seed(loader)
            if openings == 2:
                # So does the stock loader as it starts workers, and these may draw numbers.
                sampler, _ = iter(loader._index_sampler), _pipe_seed(loader)
        if loaded is not None and progress is not None:
            pipe_seed = loaded["pipe_seed"]
        elif drawn is not None:
            self._seed, self._seed_epoch = drawn, self._epoch

        assert self._seed is not None
        seeds = self._seed, _seed_after(self._seed, self._epoch - self._seed_epoch)
        self._at_start = at_start | self._counts() | {"openings": openings, "pipe_seed": pipe_seed}
        self._epoch, self._loaded = self._epoch + 1, None
        is_own = loaded is None or loaded["rank"] == at_start["rank"]
        return Opening(sampler, *seeds, pipe_seed, progress, is_own)

    def _counts(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "seed": self._seed, "seed_epoch": self._seed_epoch}

    def _snapshot(self, loader: DataLoader[Any], chain: list[Any]) -> dict[str, Any]:
        with self.own:
            states = {name: it.get() for name, it in samplers.generators_of(loader, chain).items()}
        return {
            "version": VERSION,
            "loader": _outline(loader, chain),
            "rank": samplers.rank_of(chain)[0],
            "generators": states,
            "samplers": [copy.deepcopy(it.state_dict()) if has_state(it) else None for it in chain],
            "sampler_epoch": getattr(samplers.with_epoch(chain), "epoch", None),
        }

    def save(self, loader: DataLoader[Any], progress: dict[str, Any] | None) -> dict[str, Any]:
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        chain = samplers.chain_of(loader)
        state: dict[str, Any]
        if progress is None:
            state = (
                self._snapshot(loader, chain) | self._counts() | {"openings": 0, "pipe_seed": None}
            )
            # Nothing would show if the program had seeded these for the next epoch.
            for name in GLOBAL.keys() - {"torch"}:
                state["generators"].pop(name, None)
        else:
            state = self._at_start
        known = samplers.generators_of(loader, chain) | GLOBAL
        texts = {
            name: known[name].to_text(it)
            for name, it in state["generators"].items()
            if name in known
        }
        with self.own:
            now = {"generators": texts, "torch_at_save": _torch_checksum()}
        return copy.deepcopy(state | now) | {"progress": progress}

    def load(self, loader: DataLoader[Any], state: dict[str, Any]) -> None:
        _check(loader, state)
        state = copy.deepcopy(state)
        self._restore(loader, state)
        self._loaded = state

    def reload(self, state: dict[str, Any]) -> None:
        """Keeps a state that could not be resumed, so that trying again does not start afresh."""
        self._loaded = state

    def _restore(self, loader: DataLoader[Any], state: dict[str, Any]) -> None:
        chain, is_under_way = samplers.chain_of(loader), state["progress"] is not None
        is_own = state["rank"] == samplers.rank_of(chain)[0]
        known = samplers.generators_of(loader, chain) | GLOBAL
        texts = state["generators"] if is_own else {}
        try:
            states = {name: known[name].from_text(text) for name, text in texts.items()}
        except KeyError as error:
            raise ValueError(f"the state has a generator that this loader lacks: {error}") from None
        except (ValueError, zlib.error) as error:
            raise ValueError(f"a generator's state is damaged: {error}") from error
        self.own = Swapped({name: states.pop(name) for name in GLOBAL if name in states})
        for name, one in states.items():
            known[name].set(one)
        for sampler, own_state in zip(chain, state["samplers"], strict=False):
            if own_state is not None and has_state(sampler):
                sampler.load_state_dict(copy.deepcopy(own_state))
        sampler, epoch = samplers.with_epoch(chain), state["sampler_epoch"]
        # Between epochs, the program may have set the next one already.
        if sampler is not None and epoch is not None and (is_under_way or sampler.epoch == 0):
            sampler.set_epoch(epoch)
        self._epoch, self._seed, self._seed_epoch = (
            state["epoch"],
            state["seed"],
            state["seed_epoch"],
        )
        self._torch_seed = torch.initial_seed()


def _torch_checksum() -> int:
    return zlib.crc32(GLOBAL["torch"].dumps(torch.get_rng_state()))


def _draw_seed(loader: DataLoader[Any]) -> int:
    generator = loader.generator
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def _pipe_seed(loader: DataLoader[Any]) -> int | None:
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    has_peers = samplers.process_rank()[1] > 1
    group = torch.distributed.new_group(backend="gloo") if has_peers else None
    return int(dataloader._share_dist_seed(loader.generator, group))  # type: ignore[no-untyped-call]


def _seed_after(seed: int, epochs: int) -> int:
    """The seed of an epoch that comes this many after the one that drew the workers' `seed`."""
    digest = hashlib.sha256(f"{seed} {epochs}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1 if epochs else seed


def _outline(loader: DataLoader[Any], chain: list[Any]) -> dict[str, Any]:
    is_stream, dataset = isinstance(loader.dataset, IterableDataset), loader.dataset
    return {
        "dataset": "a stream" if is_stream else "indexed",
        "samples": len(dataset) if isinstance(dataset, Sized) and not is_stream else None,
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "shards": max(loader.num_workers, 1) if is_stream else None,
        "ranks": samplers.rank_of(chain)[1],
        "seed": getattr(samplers.distributed_one(chain), "seed", None),
    }


def _check(loader: DataLoader[Any], state: Any) -> None:
    if not isinstance(state, dict) or "version" not in state:
        raise ValueError("this is not the state of a pq.DataLoader")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has version {state['version']}, and this release reads {VERSION}"
        )
    if missing := _KEYS - state.keys():
        raise ValueError(f"the state lacks {', '.join(sorted(missing))}")
    if (progress := state["progress"]) is None:
        return
    chain = samplers.chain_of(loader)
    for name, ours in _outline(loader, chain).items():
        if (theirs := state["loader"].get(name)) != ours:
            text = f"has {name}={theirs!r}, and this loader has {name}={ours!r}"
            raise ValueError(f"the state is from the middle of an epoch of a loader that {text}")
    # Ranks that share out one order, and take their batches in order, are all at the same place.
    pending, drawn = progress.get("pending", []), progress.get("drawn", 0)
    is_in_order = pending == list(range(drawn - len(pending), drawn))
    is_common = samplers.distributed_one(chain) is not None and is_in_order
    if state["rank"] != (rank := samplers.rank_of(chain)[0]) and not is_common:
        raise ValueError(
            f"the state is rank {state['rank']}'s, and this is rank {rank}; save one on each"
        )
