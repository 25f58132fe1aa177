"""Pickling an object as it is now, as the native package does."""

from __future__ import annotations

import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any


class Snapshot:
    """Arrives as the object that it was made from, as that was then.

    The standard classes pickle later, and so would send a buffer that has been used again.
    """

    def __init__(self, obj: object) -> None:
        self._data = bytes(_Pickler.dumps(obj))

    def __reduce__(self) -> Any:
        return pickle.loads, (self._data,)


class _Pickler(ForkingPickler):
    def reducer_override(self, obj: Any) -> Any:
        """Copies a tensor that is not shared. torch would share it, with all its later changes."""
        torch: Any = sys.modules.get("torch")
        if type(obj) is not getattr(torch, "UntypedStorage", None):
            return NotImplemented
        if obj.device.type != "cpu" or obj.is_shared():
            return NotImplemented
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(obj)
        return _storage_of, (pickle.dumps(whole),)


def _storage_of(pickled_tensor: bytes) -> Any:
    return pickle.loads(pickled_tensor).untyped_storage()
