"""A running checksum of a stream's batches, by which a replay is known to be exact.

It covers every value in a batch, and nothing that differs between processes, such as an address or
the order of a set. Stored states have it, so it never changes.

People tag samples with their worker's process id, which a replacement cannot repeat. But a number
may also equal that id by chance. So a checksum is a pair of sums, of which the second passes over
any part of a batch that holds only the id. It is enough if either agrees.
"""

from __future__ import annotations

import functools
import marshal
import os
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, TypeAlias

import torch

from .._adapters.torch import is_wrapper, pinned_layout
from .._native import bytes_at, checksum, checksum_at
from .generators import numpy
from .held import ATOMS

Checksum: TypeAlias = Sequence[int]

#: Of no batches.
NOTHING: Checksum = (0, 0)

# This version of marshal's format does not depend on which objects are shared or interned.
_MARSHAL = 2
_TEXT = frozenset([str])
# The factor makes the order of the batches count. The mask suits formats whose integers are floats.
_FACTOR, _MASK = 0x1_7F4A_7C15, (1 << 53) - 1


def agrees(known: Checksum | None, found: Checksum) -> bool:
    """Any checksum agrees if none is `known`."""
    return known is None or known[0] == found[0] or known[1] == found[1]


class Summer:
    """For use in the process that has made it."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._pid_bytes = self._pid.to_bytes(8, sys.byteorder)
        self._has_met_pid = self._passes_over_pid = False
        #: The objects that the one being summed lies in.
        self._parents: set[int] = set()

    def after(self, batch: Any, so_far: Checksum) -> Checksum:
        self._has_met_pid = self._passes_over_pid = False
        self._parents.clear()
        whole = without_pid = self._of(batch, 0)
        if self._has_met_pid:
            self._passes_over_pid = True
            without_pid = self._of(batch, 0)
        return (so_far[0] * _FACTOR + whole) & _MASK, (so_far[1] * _FACTOR + without_pid) & _MASK

    def _is_passed_over(self, is_pid: bool) -> bool:
        self._has_met_pid |= is_pid
        return is_pid and self._passes_over_pid

    def _of(self, value: Any, so_far: int) -> int:
        kind = type(value)
        if issubclass(kind, torch.Tensor) and _has_elements(value):
            return self._of_tensor(value, so_far)
        if kind in ATOMS:
            if kind is int and self._is_passed_over(value == self._pid):
                return so_far
            return checksum(value if kind is bytes else marshal.dumps(value, _MARSHAL), so_far)
        if numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
            if value.dtype.hasobject or value.dtype.kind == "V":
                return self._of(value.tolist(), so_far)
            data = numpy.ascontiguousarray(value).reshape(-1).view("u1") if value.nbytes else b""
            return checksum(data, checksum(_header(value.shape, value.dtype), so_far))
        if kind in (list, tuple) and len(value) > 8 and ATOMS.issuperset(map(type, value)):
            is_pid = value[0] == self._pid and value.count(self._pid) == len(value)
            data = b"" if self._is_passed_over(is_pid) else marshal.dumps(value, _MARSHAL)
            return checksum(data, so_far)
        if id(value) in self._parents:
            return so_far
        self._parents.add(id(value))
        for part in (parts := self._parts_of(value)):
            so_far = self._of(part, so_far)
        self._parents.remove(id(value))
        return checksum(len(parts).to_bytes(8), so_far)

    def _of_tensor(self, tensor: torch.Tensor, so_far: int) -> int:
        on_cpu = tensor if tensor.is_cpu else tensor.cpu()
        _storage, address, _, is_contiguous, (shape, dtype, size) = pinned_layout(on_cpu)
        if not is_contiguous:
            return self._of_tensor(on_cpu.contiguous(), so_far)
        so_far = checksum(_header(shape, dtype), so_far)
        if not size:
            return so_far
        may_be_pid = dtype is torch.int64 and bytes_at(address, 8) == self._pid_bytes
        if may_be_pid and self._is_passed_over(
            bytes_at(address, size) == self._pid_bytes * (size // 8)
        ):
            return so_far
        return checksum_at(address, size, so_far)

    def _parts_of(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return value
        if isinstance(value, (dict, Mapping)):
            # The order of the keys may have come from a set.
            if _TEXT.issuperset(map(type, value)):
                keys = sorted(value)
                return ["\0".join(keys), *map(value.__getitem__, keys)]
            keys = sorted(value, key=lambda key: self._of(key, 0))
            return [keys, *map(value.__getitem__, keys)]
        if isinstance(value, set | frozenset):
            return sorted(self._of(item, 0) for item in value)
        if isinstance(value, bytearray | memoryview):
            return (bytes(value),)
        if isinstance(value, type | FunctionType):
            return (value.__qualname__,)
        if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            return (torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped()),)  # type: ignore[no-untyped-call]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return ()  # It could not be sent from a worker. With none, a batch may hold anything.
        if isinstance(reduced, str):
            return (reduced,)
        return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _has_elements(tensor: torch.Tensor) -> bool:
    is_odd = is_wrapper(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return not is_odd and tensor.layout is torch.strided


@functools.lru_cache(maxsize=1024)
def _header(shape: tuple[int, ...], dtype: object) -> bytes:
    return f"{dtype} {tuple(shape)}".encode()
