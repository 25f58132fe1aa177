"""Lightning's checkpoints.

Left alone, Lightning keeps rank 0's state only, takes it after it has read ahead, loads it before
it knows the epoch, and loads none from an epoch's end. So a checkpoint gets two states from each
rank, under the key `ranks`: one for the `rest` of the epoch, and one for the `next`. On a resume,
our loaders do not start until training begins, when Lightning's counts say which one it wants.
torch's generator is restored too, since validation and the model draw from it between shuffles.
"""

from __future__ import annotations

import contextlib
from collections import deque
from types import ModuleType
from typing import Any

import torch

from ..._native import Assigned
from ..generators import GLOBAL, restore, to_text
from .wrapping import run_of, wrap

#: Lightning may be training on one batch, with the next one read.
_MOST_AHEAD = 2


def attach(module: ModuleType) -> None:
    fit, epoch = module._FitLoop, module._TrainingEpochLoop
    wrap(
        (fit, on_save_checkpoint),
        (fit, teardown),
        (fit, _load_combined_loader_states),
        (epoch, reset),
        (epoch, on_run_start),
    )


def _stateful_loaders(fit: Any) -> list[Any]:
    """The loaders that the checkpoint has a state for. There are none unless one is ours."""
    loaders = fit._combined_loader.flattened if fit._combined_loader is not None else []
    stateful = [
        it for it in loaders if hasattr(it, "state_dict") and hasattr(it, "load_state_dict")
    ]
    return stateful if any(map(run_of, stateful)) else []


def on_save_checkpoint(stock: Any, fit: Any) -> dict[str, Any]:
    saved: dict[str, Any] = stock(fit)
    if not (loaders := _stateful_loaders(fit)):
        return saved
    if fit._combined_loader_states_to_load:
        return saved | {"combined_loader": fit._combined_loader_states_to_load}
    ranks = [[_both_states(fit, loader) for loader in loaders]]
    if fit.trainer.world_size > 1 and torch.distributed.is_initialized():
        own, ranks = ranks[0], ranks * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(ranks, own)
    for place, of_ranks in enumerate(zip(*ranks, strict=True)):
        if of_ranks[0] is not None:
            saved["combined_loader"][place] = of_ranks[0]["rest"] | {"ranks": list(of_ranks)}
    return saved


def _both_states(fit: Any, loader: Any) -> dict[str, Any] | None:
    if (run := run_of(loader)) is None:
        return None
    if fit._data_fetcher is None and run.kept_states is not None:
        return run.kept_states
    counts, recent = fit.epoch_loop.batch_progress.current, run.recent or ()
    ahead = len(getattr(fit._data_fetcher, "batches", ())) + counts.ready - counts.processed
    rest = recent[-ahead] if 0 < ahead <= len(recent) else run.state_of_rest(loader)
    following = run.state_of_next_epoch(loader) if counts.processed else rest
    return {"rest": rest, "next": following, "torch": to_text(GLOBAL["torch"].get())}


def teardown(stock: Any, fit: Any) -> None:
    """Lightning drops the workers and what it has read ahead, but may save a checkpoint later."""
    for loader in _stateful_loaders(fit) if fit._data_fetcher is not None else ():
        if run := run_of(loader):
            run.kept_states = _both_states(fit, loader)
    stock(fit)


def _load_combined_loader_states(stock: Any, fit: Any) -> None:
    """Lightning iterates over the loaders right after this."""
    loaders, states = _stateful_loaders(fit), fit._combined_loader_states_to_load
    for run in filter(None, map(run_of, loaders)):
        run.recent = deque(maxlen=_MOST_AHEAD)
        run.skips_iteration = len(loaders) == len(states)
    if len(loaders) != len(states) or not states:
        stock(fit)
        if loaders:
            fit._combined_loader_states_to_load = []


def reset(stock: Any, epoch: Any) -> None:
    fit, progress = epoch.trainer.fit_loop, epoch.batch_progress
    # After the last batch of a stream with no length, it would count the next epoch as done too.
    is_over = epoch.restarted_on_train_batch_end and progress.is_last_batch
    is_ours = is_over and _stateful_loaders(fit)
    with Assigned(fit, "max_batches", progress.current.processed if is_ours else fit.max_batches):
        stock(epoch)


def on_run_start(stock: Any, epoch: Any, fetcher: Any) -> None:
    fit = epoch.trainer.fit_loop
    loaders, states = _stateful_loaders(fit), fit._combined_loader_states_to_load
    if not (loaders and states):
        stock(epoch, fetcher)
        return
    with contextlib.ExitStack() as stack:
        for run in filter(None, map(run_of, loaders)):
            stack.enter_context(Assigned(run, "skips_iteration", True))
        stock(epoch, fetcher)
    if (done := epoch.batch_progress.current.ready) and epoch._num_ready_batches_reached():
        return  # It only finishes the old epoch's hooks.
    fit._combined_loader_states_to_load = []
    for loader, state in zip(loaders, states, strict=True):
        if run_of(loader) and "ranks" in state:
            rank = fit.trainer.global_rank
            both = state["ranks"][rank if rank < len(state["ranks"]) else 0]
            if rank < len(state["ranks"]):
                restore(GLOBAL, {"torch": both["torch"]})
            loader.load_state_dict(both["rest" if done else "next"])
        elif done or (run_of(loader) and state.get("progress", ...) is None):
            loader.load_state_dict(state)
    iter(fetcher)
    fetcher.fetched += done
