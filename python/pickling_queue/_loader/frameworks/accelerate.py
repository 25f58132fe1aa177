"""accelerate's prepared loaders. Each takes our state before it reads ahead, and keeps that."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from types import ModuleType
from typing import Any

from ..._native import Assigned
from .wrapping import run_of, wrap


def attach(module: ModuleType) -> None:
    adapter, dispatcher = module.DataLoaderAdapter, module.DataLoaderDispatcher
    wrap((adapter, _update_state_dict), (adapter, load_state_dict), (dispatcher, _fetch_batches))
    wrap((module.DataLoaderShard, __iter__), (dispatcher, __iter__))


def _update_state_dict(stock: Any, prepared: Any) -> None:
    stock(prepared)
    # accelerate gives this count to `set_epoch` before each epoch, and would restart it from zero.
    if run_of(prepared.base_dataloader) and hasattr(prepared, "iteration"):
        prepared.dl_state_dict["iteration"] = prepared.iteration + prepared.end_of_dataloader


def load_state_dict(stock: Any, prepared: Any, state_dict: Any) -> None:
    is_ours = run_of(prepared.base_dataloader) is not None
    # With a dispatcher, rank 0 reads for all.
    if not (is_ours and hasattr(prepared, "_fetch_batches") and prepared.state.process_index):
        stock(prepared, state_dict)
    if is_ours:
        prepared.iteration, prepared.dl_state_dict = state_dict.get("iteration", 0), state_dict


def _fetch_batches(stock: Any, dispatcher: Any, iterator: Any) -> Any:
    """accelerate reads a batch for each rank, and would keep the state from before the last."""
    if run_of(dispatcher.base_dataloader) is None:
        return stock(dispatcher, iterator)
    dispatcher._update_state_dict()
    before, batches = dispatcher.dl_state_dict, stock(dispatcher, iterator)
    dispatcher.dl_state_dict = before
    return batches


def __iter__(stock: Any, prepared: Any) -> Any:
    if (run := run_of(prepared.base_dataloader)) is None:
        return stock(prepared)
    run.is_copy = True  # Even if it has wrapped the dataset.
    # Its shard of a stream has `__len__`, whether or not the stream does.
    has_length = isinstance(getattr(prepared.dataset, "dataset", prepared.dataset), Sized)
    is_plain = has_length or not prepared.skip_batches
    return stock(prepared) if is_plain else _skipping_over_epochs(stock, prepared)


def _skipping_over_epochs(stock: Any, prepared: Any) -> Iterator[Any]:
    """The Trainer counts no epochs in a stream with no length, and skips all its steps so far."""
    left = prepared.skip_batches
    with Assigned(prepared, "skip_batches", 0):
        while before := left:
            for batch in stock(prepared):
                if left:
                    left -= 1
                else:
                    yield batch
            if left == before:
                return
