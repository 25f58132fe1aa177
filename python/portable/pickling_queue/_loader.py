"""torch's loader, with `device`."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from ._batches import mapped
from ._unavailable import absent, refuse

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, whose batches arrive on `device`. A worker's death ends the epoch."""

    state_dict, load_state_dict = absent("state_dict"), absent("load_state_dict")
    report, set_epoch = absent("report"), absent("set_epoch")

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        device: torch.device | str | int | None = None,
        direct_bytes: int = 0,
        retries: int = 0,
        skip_bad_samples: bool = False,
        **kwargs: Any,
    ) -> None:
        refuse("a loader", direct_bytes=direct_bytes, retries=retries)
        is_auto = any(type(it) is str for it in (*args[4:5], kwargs.get("num_workers")))
        refuse("a loader", skip_bad_samples=skip_bad_samples, **{'num_workers="auto"': is_auto})
        self.device = None if device is None else torch.device(device)
        # Unlike torch's, ours lets a program with a context turn its workers off.
        if not (args[4] if len(args) > 4 else kwargs.get("num_workers")):
            kwargs.pop("multiprocessing_context", None)
        super().__init__(dataset, *args, **kwargs)

    def __iter__(self) -> Iterator[T_co]:  # type: ignore[override]
        batches = super().__iter__()
        return batches if self.device is None else _OnDevice(batches, self.device)


class _OnDevice(Iterator[Any]):
    def __init__(self, batches: Any, device: torch.device) -> None:
        self._batches, self._move = batches, operator.methodcaller("to", device)

    def __next__(self) -> Any:
        return mapped(next(self._batches), self._move)

    def __len__(self) -> int:
        return len(self._batches)
