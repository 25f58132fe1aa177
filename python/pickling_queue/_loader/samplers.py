"""What decides a loader's order: its samplers, and the generators that they may draw from."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._private import torch as torch_private
from . import generators
from .conditions import has_state
from .generators import Generator
from .held import attributes_of


def chain_of(loader: DataLoader[Any]) -> list[Any]:
    """Its batch sampler or its sampler, then the sampler that this wraps, and so on."""
    chain: list[Any] = []
    sampler = torch_private.index_sampler(loader)
    while sampler is not None and not any(sampler is it for it in chain):
        chain.append(sampler)
        parts = getattr(sampler, "__dict__", {})
        # Lightning's wrapper takes the sampler for its dataset.
        wrapped = (
            attributes_of(parts.get("dataset")).get("_sampler") if is_dealer(sampler) else None
        )
        sampler = parts.get("sampler", parts.get("batch_sampler", wrapped))
    return chain


def is_dealer(sampler: object) -> bool:
    """Whether it is Lightning's or accelerate's, which deals another's order out to the ranks."""
    names = {kind.__name__ for kind in type(sampler).__mro__}
    return not names.isdisjoint(("DistributedSamplerWrapper", "BatchSamplerShard"))


def distributed_one(chain: list[Any]) -> Any:
    """The one that works as a `DistributedSampler` does, if any."""
    names = "rank", "num_replicas", "epoch", "set_epoch"
    return next((it for it in chain if is_dealer(it) or all(hasattr(it, n) for n in names)), None)


def with_epoch(chain: list[Any]) -> Any:
    """The one whose order follows from `set_epoch`, if any."""
    has_epoch = (it for it in chain if type(getattr(it, "epoch", None)) is int)
    return next((it for it in has_epoch if hasattr(it, "set_epoch")), None)


def rank_of(chain: list[Any]) -> tuple[int, int]:
    """This loader's rank, and how many there are."""
    if (sampler := distributed_one(chain)) is None:
        return process_rank()
    if hasattr(sampler, "num_replicas"):
        return int(sampler.rank), int(sampler.num_replicas)
    return sampler.process_index, sampler.num_processes


def process_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def passed_over(chain: list[Any]) -> int:
    """How many batches accelerate leaves out, to resume the Hugging Face Trainer."""
    return sum(it.skip_batches for it in chain if type(it).__name__ == "SkipBatchSampler")


def sources_of(loader: DataLoader[Any], chain: list[Any]) -> dict[str, Any]:
    """Each generator that may decide the order or the seed, by the name that is stored for it."""
    sources = {"generator": loader.generator}
    for depth, sampler in enumerate(chain):
        for name, part in getattr(sampler, "__dict__", {}).items():
            if not any(part is it for it in sources.values()):
                sources[f"sampler {depth}: {name}"] = part
    found = {name: it for name, it in sources.items() if generators.of(it)}
    modules = {type(sampler).__module__.partition(".")[0] for sampler in chain}
    if not modules <= {"torch", "builtins"} or reads_stream_itself(loader):
        return found | generators.GLOBAL_SOURCES
    if any(getattr(it, "generator", True) is None for it in (loader, *chain)):
        return found | {"torch": torch.default_generator}
    return found


def generators_of(loader: DataLoader[Any], chain: list[Any]) -> dict[str, Generator]:
    found = sources_of(loader, chain).items()
    return {name: it for name, source in found if (it := generators.of(source))}


def add_generators(chain: list[Any], names: Collection[str]) -> None:
    """A sampler such as accelerate's makes its `generator` only when it is first iterated."""
    for depth, sampler in enumerate(chain):
        if f"sampler {depth}: generator" in names and getattr(sampler, "generator", True) is None:
            sampler.generator = torch.Generator()


def reads_stream_itself(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset) and not loader.num_workers


def state_of(sampler: Any) -> Any:
    return copy.deepcopy(sampler.state_dict()) if has_state(sampler) else None


def fields_of(sampler: Any) -> dict[str, Any]:
    """Its numbers and flags, if it keeps a state."""
    attributes = attributes_of(sampler).items() if has_state(sampler) else ()
    return {name: it for name, it in attributes if it is None or type(it) in (bool, int)}


def load_state(sampler: Any, state: Any, fields: dict[str, Any]) -> None:
    """Makes it as it was when `state` and `fields` were taken, which was before an `iter`.

    A state such as torchdata's says how far the last `iter` got, and loading it leaves a note for
    the next to go on from there. Putting the fields back takes that note away.
    """
    before = dict(attributes := attributes_of(sampler))
    sampler.load_state_dict(copy.deepcopy(state))
    attributes.update({k: it for k, it in fields.items() if attributes.get(k) is not before.get(k)})
