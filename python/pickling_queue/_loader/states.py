"""A loader's stored state: its format, and whether one suits a loader.

An epoch's order is not stored. The state has what the order follows from, as it was at the epoch's
start, and a resume draws from the sampler again. Version 2 is a dict of

| Key | Value |
| --- | --- |
| version | 2 |
| loader | What the loader that loads it must have in common with the one that saved it |
| rank | The rank that saved it |
| epoch | How many epochs came before this one |
| seed, seed_epoch | The workers' seed, `None` at first, and the epoch in which it was drawn |
| generators | Their states by name, as base64 of zlib |
| first_draw | The global ones that others had drawn from by the sampler's first batch, as then |
| torch_at_save | A checksum of torch's global generator when the state was saved |
| samplers | For each in the chain, its own state if it keeps one, or else `None` |
| sampler_fields | For each in the chain, see `samplers.fields_of` |
| sampler_epoch | What `set_epoch` had been given, or `None` |
| progress | `None` between epochs. Else see `IndexedEpoch.progress` or `StreamEpoch.progress` |
| origins | Between epochs, each shard's *origin*, if the stream lasts from one epoch to the next |
| openings | How often the epoch called `iter` on its sampler. Only version 1 did so twice |
| pipe_seed | The seed that a data pipe's shards share, or `None` |

An origin has a stream's condition or `None`, and for each pass after that: how many batches were
read, how many of them the loop took, and the checksum of those.
"""

from __future__ import annotations

import copy
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from . import held, samplers
from .generators import mixed

VERSION = 2
_KEYS_OF_1 = {"loader", "rank", "epoch", "seed", "seed_epoch", "generators", "samplers"}
_KEYS_OF_1 |= {"sampler_epoch", "progress", "openings", "pipe_seed", "torch_at_save"}
_KEYS = {1: _KEYS_OF_1, 2: _KEYS_OF_1 | {"sampler_fields", "origins", "first_draw"}}

#: For a shard that has not been read before.
FIRST_ORIGIN: dict[str, Any] = {"condition": None, "passes": []}

#: What a sampler's own state may say, and still suit every rank. torchdata's says no more.
_COMMON_TO_RANKS = "yielded", "epoch"


def outline(loader: DataLoader[Any], chain: list[Any]) -> dict[str, Any]:
    is_stream, dataset = isinstance(loader.dataset, IterableDataset), loader.dataset
    return {
        "dataset": "a stream" if is_stream else "indexed",
        "samples": len(dataset) if isinstance(dataset, Sized) and not is_stream else None,
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "shards": max(loader.num_workers, 1) if is_stream else None,
        "ranks": samplers.rank_of(chain)[1],
        "seed": getattr(samplers.distributed_one(chain), "seed", None),
    }


def seed_after(seed: int, epochs: int) -> int:
    """The seed of an epoch that comes this many after the one that drew the workers' `seed`."""
    return mixed(seed, epochs) if epochs else seed


def of_another_rank(state: dict[str, Any], loader: DataLoader[Any], why: str = "") -> ValueError:
    rank = samplers.rank_of(samplers.chain_of(loader))[0]
    text = f"the state is rank {state['rank']}'s, and this is rank {rank}{why}"
    return ValueError(f"{text}; save one on each")


def accepted(loader: DataLoader[Any], state: Any) -> dict[str, Any]:
    """A copy of `state` in today's version, for this loader. It raises if there can be none."""
    if not isinstance(state, dict) or "version" not in state:
        raise ValueError("this is not the state of a pq.DataLoader")
    if (keys := _KEYS.get(version := state["version"])) is None:
        raise ValueError(f"the state has version {version}, and this release reads up to {VERSION}")
    if missing := keys - state.keys():
        raise ValueError(f"the state lacks {', '.join(sorted(missing))}")
    chain, ours = samplers.chain_of(loader), copy.deepcopy({key: state[key] for key in keys})
    is_own = ours["rank"] == samplers.rank_of(chain)[0]
    if ours["progress"] is not None:
        _check_outline(loader, chain, ours)
    if not is_own:
        _check_other_rank(loader, chain, ours)
    ours = migrated(loader, ours) if version == 1 else ours
    theirs, own = ours["loader"], outline(loader, chain)
    if ours["origins"] and not (
        is_own and all(theirs[it] == own[it] for it in ("shards", "ranks"))
    ):
        ours["origins"] = _for_other_shards(loader, ours["origins"])
    return ours | {"version": VERSION}


def migrated(loader: DataLoader[Any], state: dict[str, Any]) -> dict[str, Any]:
    """From version 1, which checked only a shard's first batch, by its `digest`.

    It also seeded a stream again: at the start of a pass that was not a worker's first, and before
    each batch if the stream kept a state. The pass that is under way can be replayed only so.
    """
    progress, age = state["progress"], state["epoch"] - state["seed_epoch"]
    for number, old in enumerate(shards := (progress or {}).get("shards", [])):
        seeding = {"seed": seed_after(state["seed"], age) + number, "digest": old["digest"]}
        saved = {"batch": old["state_after"], "checksum": None, "state": old["state"]}
        shards[number] = {
            "origin": FIRST_ORIGIN,
            "taken": old["taken"],
            "has_ended": old["has_ended"],
            "checksum": None,
            "checkpoint": None if old["state"] is None else saved | {"generators": {}},
            "version_1": seeding | {"seeds_start": bool(age) or not loader.num_workers},
        }
    fields: list[dict[str, Any]] = [{} for _ in state["samplers"]]
    return state | {"sampler_fields": fields, "origins": None, "first_draw": {}}


def _check_outline(loader: DataLoader[Any], chain: list[Any], state: dict[str, Any]) -> None:
    for name, ours in outline(loader, chain).items():
        if (theirs := state["loader"].get(name)) != ours:
            text = f"has {name}={theirs!r}, and this loader has {name}={ours!r}"
            raise ValueError(f"the state is from the middle of an epoch of a loader that {text}")


def _check_other_rank(loader: DataLoader[Any], chain: list[Any], state: dict[str, Any]) -> None:
    if (progress := state["progress"]) is not None:
        # Ranks that share out one order, and take their batches in order, are all at one place.
        pending, drawn = progress.get("pending", []), progress.get("drawn", 0)
        is_in_order = pending == list(range(drawn - len(pending), drawn))
        if samplers.distributed_one(chain) is None or not is_in_order:
            raise of_another_rank(state, loader)
    has_dealer = False
    for sampler, theirs in zip(chain, state["samplers"], strict=False):
        # What a dealer wraps is the same on all ranks.
        if not has_dealer and theirs is not None and not _suits_every_rank(theirs):
            raise of_another_rank(state, loader, ", whose sampler keeps a state of its own")
        has_dealer = has_dealer or samplers.is_dealer(sampler)


def _suits_every_rank(own_state: Any) -> bool:
    return isinstance(own_state, dict) and all(key in _COMMON_TO_RANKS for key in own_state)


def _for_other_shards(loader: DataLoader[Any], origins: list[dict[str, Any]]) -> Any:
    """Keeps what all the shards agree on, such as a count of epochs."""
    if not isinstance(loader.dataset, IterableDataset):
        return None
    conditions = [origin["condition"] or {"attributes": {}, "state": None} for origin in origins]
    # Hugging Face's streams begin each pass afresh, whatever their state.
    has_state = any(it["state"] is not None for it in conditions)
    if has_state and not held.has_part_from("datasets", loader.dataset):
        raise ValueError(
            "the state has the stream's own for each shard, and this loader's shards are others; "
            "resume with the same number of workers, and with each rank's own state"
        )
    first, *others = (it["attributes"] for it in conditions)
    agreed = {path: it for path, it in first.items() if all(one.get(path) == it for one in others)}
    condition = {"generators": {}, "attributes": agreed, "state": None}
    return [{"condition": condition, "passes": []}] * max(loader.num_workers, 1)
