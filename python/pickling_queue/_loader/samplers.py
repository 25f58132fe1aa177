"""What decides a loader's order: its samplers, and the generators that they may draw from."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader

from . import generators
from .generators import Generator


def chain_of(loader: DataLoader[Any]) -> list[Any]:
    """Its batch sampler or its sampler, then the sampler that this wraps, and so on."""
    chain: list[Any] = []
    sampler = loader._index_sampler
    while sampler is not None and not any(sampler is it for it in chain):
        chain.append(sampler)
        parts = getattr(sampler, "__dict__", {})
        sampler = parts.get("sampler", parts.get("batch_sampler"))
    return chain


def distributed_one(chain: list[Any]) -> Any:
    """The one that works as a `DistributedSampler` does, if any."""
    names = "rank", "num_replicas", "epoch", "set_epoch"
    return next((it for it in chain if all(hasattr(it, name) for name in names)), None)


def with_epoch(chain: list[Any]) -> Any:
    """The one whose order follows from `set_epoch`, if any."""
    has_epoch = (it for it in chain if type(getattr(it, "epoch", None)) is int)
    return next((it for it in has_epoch if hasattr(it, "set_epoch")), None)


def rank_of(chain: list[Any]) -> tuple[int, int]:
    """This loader's rank, and how many there are."""
    if (sampler := distributed_one(chain)) is not None:
        return int(sampler.rank), int(sampler.num_replicas)
    return process_rank()


def process_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def generators_of(loader: DataLoader[Any], chain: list[Any]) -> dict[str, Generator]:
    """Each generator that may decide the order or the seed, by the name that is stored for it."""
    sources = {"generator": loader.generator}
    for depth, sampler in enumerate(chain):
        for name, part in getattr(sampler, "__dict__", {}).items():
            if not any(part is it for it in sources.values()):
                sources[f"sampler {depth}: {name}"] = part
    found = {name: it for name, source in sources.items() if (it := generators.of(source))}
    modules = {type(sampler).__module__.partition(".")[0] for sampler in chain}
    if not modules <= {"torch", "builtins"}:
        return found | generators.GLOBAL
    if any(getattr(it, "generator", True) is None for it in (loader, *chain)):
        return found | {"torch": generators.GLOBAL["torch"]}
    return found
