"""Arrow's buffers and arrays, and pandas' columns that lie in those."""

from __future__ import annotations

import copyreg
from typing import Any

import pyarrow as pa

from .._native import SHARED_FROM, gather
from . import MessageWriter
from .placement import Memory

#: The bytes of each element of a string view.
_VIEW = 16


def reduce_buffer(buffer: pa.Buffer, writer: MessageWriter) -> Any:
    if buffer.size < SHARED_FROM or not buffer.is_cpu or not writer.placement.shares_memory:
        return NotImplemented
    address, size = buffer.address, buffer.size
    data = writer.placement.copy(
        buffer, size, lambda it: gather(it, address, size), lambda: address
    )
    return _rebuild_buffer, (data, buffer.is_mutable)


def _rebuild_buffer(data: Memory, is_mutable: bool) -> pa.Buffer:
    return pa.py_buffer(data if is_mutable else memoryview(data).toreadonly())


def reduce_array(array: pa.Array, writer: MessageWriter) -> Any:
    """Arrow pickles a slice with all of its parent's buffers."""
    if type(array).__reduce__ is not pa.Array.__reduce__:
        return NotImplemented
    try:
        if (total := array.get_total_buffer_size()) < SHARED_FROM:
            return NotImplemented
        if str(array.type) in ("string_view", "binary_view"):
            if 4 * array.buffers()[1].size <= 5 * _VIEW * len(array):
                return NotImplemented
            whole = pa.large_string() if array.type == pa.string_view() else pa.large_binary()
            return array.cast(whole).cast(array.type).__reduce__()
        if 4 * total <= 5 * array.nbytes:
            return NotImplemented
        return pa.concat_arrays([array]).__reduce__()
    except pa.ArrowException:
        return NotImplemented  # Arrow cannot measure or copy this type.


def reduce_column(column: Any, writer: MessageWriter) -> Any:
    """pandas joins a column's chunks as it pickles them, which copies even a single one."""
    kind, chunks = type(column), column.__arrow_array__()
    if chunks.num_chunks != 1 or not kind.__module__.startswith("pandas."):
        return NotImplemented
    state = column[:0].__getstate__()
    state |= {name: chunks.chunk(0) for name, it in state.items() if isinstance(it, pa.Array)}
    return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]
