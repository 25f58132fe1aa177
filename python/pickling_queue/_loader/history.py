"""What a loader remembers between epochs. `states` says how that is stored."""

from __future__ import annotations

import copy
import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from .._private import torch as torch_private
from . import generators, samplers, states
from .conditions import has_state
from .generators import GLOBAL, Swapped
from .seeds import EpochSeed


@dataclass
class Opening:
    """What an epoch begins with."""

    sampler: Iterator[Any]
    #: A worker's seed follows from this.
    workers_seed: int
    seed: EpochSeed
    pipe_seed: int | None
    #: Where to go on from, and whether this rank saved that.
    progress: dict[str, Any] | None
    is_own: bool


class History:
    #: Of the last loader to resume between epochs: a checksum of its copy of torch's generator, its
    #: seed, and whether the program had restored that generator itself.
    _last_resumed: ClassVar[tuple[int | None, int | None, bool]] = None, None, False

    def __init__(self) -> None:
        #: After a resume, the loader draws from its own copies of the global generators.
        self.own = Swapped({})
        #: For each copy that may serve later epochs too, a sign of the program's generator at the
        #: time. Once that has changed, the program sees to the generator itself.
        self._signs: dict[str, Any] = {}
        self._epoch, self._seed_epoch = 0, 0
        self._seed: int | None = None
        #: What `set_epoch` has been given, until an epoch begins.
        self.chosen_epoch: int | None = None
        #: The state that was loaded, until an epoch begins.
        self.loaded: dict[str, Any] | None = None
        #: The latest epoch's state at its start. Its generators become text when it is first saved.
        self._at_start: dict[str, Any] = {}
        #: The same from before its seed was drawn, until it has started.
        self._before: dict[str, Any] | None = None

    def copy(self) -> History:
        other = copy.copy(self)
        other.own = Swapped({name: it for name, it in self.own.states.items() if name in GLOBAL})
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"own": self.own.states}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, own=Swapped(state["own"]))

    def forget_workers(self) -> None:
        """The next persistent workers get a seed of their own."""
        self._seed = self._seed if self.loaded else None

    def begin(self, loader: DataLoader[Any]) -> Opening:
        """Draws what the stock loader would, in the same order."""
        chain, loaded = samplers.chain_of(loader), self.loaded
        resumed = loaded if loaded is not None and loaded["progress"] is not None else None
        self._choose_generators(loader, chain, resumed)
        at_start = self._snapshot(loader, chain)
        self._before = at_start | self._counts()
        is_own = resumed is None or resumed["rank"] == at_start["rank"]
        keeps_seed = loader.persistent_workers and self._seed is not None
        if resumed is not None:
            keeps_seed = self._seed_epoch < self._epoch
        openings = resumed["openings"] if resumed else 1
        with self.own:
            pipe_seed = _pipe_seed(loader)
            sampler = (
                iter(torch_private.index_sampler(loader))
                if is_own
                else self._for_all_ranks(loader, chain)
            )
            drawn = None if keeps_seed else _draw_seed(loader)
            if loader.num_workers and not keeps_seed:
                _pipe_seed(loader)  # The stock loader draws another as it starts workers.
            if openings == 2 and is_own:
                sampler = iter(torch_private.index_sampler(loader))
            if not loader.num_workers and not isinstance(loader.dataset, IterableDataset):
                known = {name: GLOBAL[name] for name in at_start["generators"].keys() & GLOBAL}
                if resumed is not None and not is_own:
                    known = {it: known[it] for it in known.keys() & _shared(loader, chain, resumed)}
                first = at_start["first_draw"] = dict(resumed["first_draw"] if resumed else {})
                sampler = _with_first_draw(sampler, known, first)
        if resumed is not None:
            pipe_seed = resumed["pipe_seed"]
        elif drawn is not None:
            self._seed, self._seed_epoch = drawn, self._epoch

        assert self._seed is not None
        age = self._epoch - self._seed_epoch
        seed = EpochSeed(states.seed_after(self._seed, age), age, at_start["rank"])
        self._at_start = at_start | self._counts() | {"openings": openings, "pipe_seed": pipe_seed}
        self._epoch, self.loaded, self.chosen_epoch = self._epoch + 1, None, None
        return Opening(
            sampler, self._seed, seed, pipe_seed, resumed and resumed["progress"], is_own
        )

    def _choose_generators(
        self, loader: DataLoader[Any], chain: list[Any], resumed: dict[str, Any] | None
    ) -> None:
        if resumed is not None:
            self._restore(loader, resumed)
            if _torch_checksum() == resumed["torch_at_save"]:
                del self._signs["torch"]
        elif self.chosen_epoch is not None:
            sources = samplers.sources_of(loader, chain)
            seeded = {
                name: _seeded_state(generators.mixed(it.initial_seed(), self.chosen_epoch), it)
                for name, it in sources.items()
                if isinstance(it, torch.Generator)
            }
            self.own, self._signs = Swapped(seeded, samplers.generators_of(loader, chain)), {}
        else:
            kept = (name for name, sign in self._signs.items() if sign == _sign_of(name))
            self.own = Swapped({it: self.own.states[it] for it in kept if it in self.own.states})
            if self.loaded is not None and "torch" in self.own.states:
                self._part_from_other_loaders(self.own.states)
        self.own.drop_equal()

    def _part_from_other_loaders(self, states: dict[str, Any]) -> None:
        """Loaders that were saved together have one state of torch's, and would shuffle alike."""
        checksum, seed, was_restored = History._last_resumed
        if checksum != _torch_checksum(states["torch"]) or seed == self._seed:
            is_restored = states["torch"] == GLOBAL["torch"].get()
            History._last_resumed = _torch_checksum(states["torch"]), self._seed, is_restored
        elif was_restored:
            del states["torch"]
        else:
            states["torch"] = _seeded_state(generators.mixed(self._seed), torch.default_generator)

    def _for_all_ranks(self, loader: DataLoader[Any], chain: list[Any]) -> Iterator[Any]:
        """The sampler for another rank's state, whose checksum is of no use on this one."""
        assert self.loaded is not None
        known, shared = samplers.generators_of(loader, chain), _shared(loader, chain, self.loaded)
        others = {name: it for name, it in known.items() if name not in shared}
        loaded, before = self.loaded, generators.states_of(others)

        def first_batch(sampler: Iterator[Any], has_drawn: bool) -> Iterator[Any]:
            before, first = generators.states_of(others), list(itertools.islice(sampler, 1))
            if has_drawn or before != generators.states_of(others):
                why = ", whose sampler draws from a generator that may be its own"
                raise states.of_another_rank(loaded, loader, why)
            yield from first

        sampler = iter(torch_private.index_sampler(loader))
        return itertools.chain(
            first_batch(sampler, before != generators.states_of(others)), sampler
        )

    def _counts(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "seed": self._seed, "seed_epoch": self._seed_epoch}

    def _snapshot(self, loader: DataLoader[Any], chain: list[Any]) -> dict[str, Any]:
        with self.own:
            found = generators.states_of(samplers.generators_of(loader, chain))
        return {
            "version": states.VERSION,
            "loader": states.outline(loader, chain),
            "rank": samplers.rank_of(chain)[0],
            "generators": found,
            "first_draw": {},
            "samplers": [samplers.state_of(it) for it in chain],
            "sampler_fields": [samplers.fields_of(it) for it in chain],
            "sampler_epoch": getattr(samplers.with_epoch(chain), "epoch", None),
        }

    def within_epoch(self, progress: dict[str, Any]) -> dict[str, Any]:
        """The state for a place in the latest epoch. A framework may ask after every step."""
        state = self._stored(self._at_start)
        return state | {
            "progress": progress,
            "origins": None,
            "first_draw": {**state["first_draw"]},
        }

    def before_epoch(self, loader: DataLoader[Any], origins: Any) -> dict[str, Any]:
        """The state for the start of the next epoch."""
        state = self._snapshot(loader, samplers.chain_of(loader)) | self._counts()
        return self._between_epochs(loader, state, origins)

    def end_start(self, loader: DataLoader[Any], origins: Any, is_undone: bool) -> None:
        """If the start `is_undone`, as after Ctrl-C, the next one is for the same epoch."""
        before, self._before = self._before, None
        if is_undone and before is not None:
            self.load(loader, self._between_epochs(loader, before, origins))

    def _between_epochs(
        self, loader: DataLoader[Any], state: dict[str, Any], origins: Any
    ) -> dict[str, Any]:
        for name in GLOBAL.keys() - _lasting(loader):
            state["generators"].pop(name, None)
        rest = {"openings": 0, "pipe_seed": None, "progress": None, "origins": origins}
        return self._stored(state) | rest

    def _stored(self, state: dict[str, Any]) -> dict[str, Any]:
        state["generators"] = {
            name: it if type(it) is str else generators.to_text(it)
            for name, it in state["generators"].items()
        }
        return state | {"torch_at_save": _torch_checksum(self.own.states.get("torch"))}

    def load(self, loader: DataLoader[Any], state: dict[str, Any]) -> None:
        self._restore(loader, state := states.accepted(loader, state))
        self.loaded = state

    def _restore(self, loader: DataLoader[Any], state: dict[str, Any]) -> None:
        chain, is_under_way = samplers.chain_of(loader), state["progress"] is not None
        samplers.add_generators(chain, state["generators"])
        known = samplers.generators_of(loader, chain) | GLOBAL
        if lacking := state["generators"].keys() - known.keys():
            raise ValueError(f"the state has a generator that this loader lacks: {min(lacking)!r}")
        try:
            found = {name: known[name].from_text(it) for name, it in state["generators"].items()}
        except (ValueError, zlib.error) as error:
            raise ValueError(f"a generator's state is damaged: {error}") from error
        is_own = state["rank"] == samplers.rank_of(chain)[0]
        shared = found.keys() if is_own else _shared(loader, chain, state)
        found = {name: it for name, it in found.items() if name in shared}
        self.own = Swapped({name: found.pop(name) for name in GLOBAL if name in found})
        generators.restore(known, found)
        saved = zip(chain, state["samplers"], state["sampler_fields"], strict=False)
        for sampler, own_state, fields in saved:
            if own_state is not None and has_state(sampler):
                samplers.load_state(sampler, own_state, fields)
        sampler, epoch = samplers.with_epoch(chain), state["sampler_epoch"]
        # Between epochs, the program may have set the next one already.
        if sampler is not None and epoch is not None and (is_under_way or sampler.epoch == 0):
            sampler.set_epoch(epoch)
        self._epoch, self._seed_epoch = state["epoch"], state["seed_epoch"]
        self._seed = state["seed"] if is_own or is_under_way or shared else None
        self._signs = {name: _sign_of(name) for name in _lasting(loader)}


def _with_first_draw(
    sampler: Iterator[Any], known: dict[str, generators.Generator], first_draw: dict[str, str]
) -> Iterator[Any]:
    """With no workers, a sampler first draws at the first batch, maybe after another loader.

    Restores the `known` generators to the `first_draw`, or notes in that those that have changed.
    """
    at_start = generators.states_of(known)

    def before_first() -> Iterator[Any]:
        generators.restore(known, first_draw)
        for name, state in generators.states_of(known).items():
            if state != at_start[name]:
                first_draw[name] = generators.to_text(state)
        yield from ()

    return itertools.chain(before_first(), sampler)


def _lasting(loader: DataLoader[Any]) -> set[str]:
    """The global generators whose copies go on into later epochs.

    Only torch's tells when the program has seeded it for the next epoch. But a stream that has no
    workers would repeat its first epochs without the others.
    """
    return set(GLOBAL) if samplers.reads_stream_itself(loader) else {"torch"}


def _sign_of(name: str) -> Any:
    return torch.initial_seed() if name == "torch" else GLOBAL[name].get()


def _shared(loader: DataLoader[Any], chain: list[Any], state: dict[str, Any]) -> set[str]:
    """The generators in another rank's state that this rank has in common with it."""
    if any(map(samplers.is_dealer, chain)):
        return set(state["generators"])
    sources, shared = samplers.sources_of(loader, chain) | generators.GLOBAL_SOURCES, set()
    for name, text in state["generators"].items():
        if isinstance(source := sources[name], torch.Generator):
            theirs = torch.Generator(source.device)
            generators.restore({name: generators.of_torch(theirs)}, {name: text})
            shared |= {name} if theirs.initial_seed() == source.initial_seed() else set()
        elif name not in GLOBAL:
            raise states.of_another_rank(state, loader, ", whose sampler has a generator")
    # A program that gives all ranks one seed for torch does so for the others too.
    return shared | (GLOBAL.keys() if "torch" in shared else set())


def _seeded_state(seed: int, like: torch.Generator) -> Any:
    return generators.of_torch(torch.Generator(like.device).manual_seed(seed)).get()


def _torch_checksum(state: bytes | None = None) -> int:
    return zlib.crc32(state or GLOBAL["torch"].get())


def _draw_seed(loader: DataLoader[Any]) -> int:
    generator = loader.generator
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def _pipe_seed(loader: DataLoader[Any]) -> int | None:
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    has_peers = samplers.process_rank()[1] > 1
    group = torch.distributed.new_group(backend="gloo") if has_peers else None
    return int(torch_private.share_pipe_seed(loader.generator, group))
