"""What Arrow's tables and arrays consist of, whatever their chunks, offsets and hidden values.

A column is taken apart into flat runs, such as which rows are null, each list's length, and the
items of all the lists. Each run is hashed a chunk at a time, so that where a chunk ends leaves no
trace. This is imported only once one of Arrow's objects turns up.
"""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Iterable
from typing import Any

# pyarrow has no type annotations.
pa: Any = importlib.import_module("pyarrow")
pc: Any = importlib.import_module("pyarrow.compute")


def describe(obj: Any) -> tuple[Any, ...]:
    """The parts of a `Table`, `RecordBatch`, `Array` or `ChunkedArray`."""
    if isinstance(obj, pa.Array | pa.ChunkedArray):
        return type_of(obj.type), values_of(obj)
    fields, columns = map(_field, obj.schema), map(values_of, obj.columns)
    return list(fields), _metadata(obj.schema), obj.num_rows, list(columns)


def type_of(kind: Any) -> Any:
    """A type's parts. As in Arrow, what a list or a map calls its items does not count."""
    if isinstance(kind, pa.BaseExtensionType):
        is_python = isinstance(kind, pa.ExtensionType)
        detail = (type(kind), kind.__arrow_ext_serialize__()) if is_python else str(kind)
        return "extension", kind.extension_name, detail, type_of(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return "dictionary", str(kind.index_type), type_of(kind.value_type), kind.ordered
    if pa.types.is_map(kind):
        return "map", _field(kind.key_field)[1:], _field(kind.item_field)[1:], kind.keys_sorted
    fields = [_field(kind.field(n)) for n in range(kind.num_fields)]
    if not fields:
        return str(kind)
    name = str(kind).partition("<")[0]
    if _is_list(kind):
        return name, fields[0][1:], getattr(kind, "list_size", None)
    return name, fields, getattr(kind, "type_codes", None)


def values_of(column: Any) -> Any:
    """What tells a column from others of its type."""
    if not getattr(column, "is_cpu", True):
        raise TypeError("an Arrow array is on a device; copy it to the CPU first")
    try:
        return _values(column.type, getattr(column, "chunks", [column]))
    except pa.ArrowException as error:
        raise TypeError(f"Arrow cannot take apart an array of {column.type}: {error}") from error


def _field(field: Any) -> tuple[Any, ...]:
    return field.name, type_of(field.type), field.nullable, _metadata(field)


def _metadata(owner: Any) -> list[tuple[bytes, bytes]]:
    return sorted((owner.metadata or {}).items())


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _values(kind: Any, chunks: list[Any]) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return _values(kind.storage_type, [it.storage for it in chunks])
    if pa.types.is_dictionary(kind):
        return _dictionary(kind, [it for it in chunks if len(it)] or chunks)
    if pa.types.is_run_end_encoded(kind):
        return _values(kind.value_type, [pc.run_end_decode(it) for it in chunks])
    if pa.types.is_union(kind):
        return _union(kind, chunks)
    if pa.types.is_null(kind):
        return sum(map(len, chunks))
    has_nulls = any(it.null_count for it in chunks)
    nulls = _flat(it.is_null() for it in chunks) if has_nulls else None
    return sum(map(len, chunks)), nulls, _present(kind, chunks)


def _present(kind: Any, chunks: list[Any]) -> Any:
    """The rows that are not null."""
    if pa.types.is_struct(kind):
        fields = [_fields(it) for it in chunks]
        return [_values(field.type, [it[n] for it in fields]) for n, field in enumerate(kind)]
    if pa.types.is_map(kind):
        kind = pa.list_(kind.field(0))
        chunks = [
            pa.Array.from_buffers(kind, len(it), it.buffers()[:2], -1, it.offset, [it.values])
            for it in chunks
        ]
    if _is_list(kind):
        lengths = _flat(it.value_lengths() for it in chunks)
        return lengths, _values(kind.value_type, [it.flatten() for it in chunks])
    if str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        return _texts(chunks)
    return _flat(chunks)


def _fields(chunk: Any) -> list[Any]:
    """Arrow's `flatten` would pass a struct's nulls on to a union, and that ends the process."""
    if not chunk.null_count:
        return [chunk.field(n) for n in range(chunk.type.num_fields)]
    rows = pc.indices_nonzero(chunk.is_valid())
    return [_take(chunk.field(n), rows) for n in range(chunk.type.num_fields)]


def _take(chunk: Any, rows: Any) -> Any:
    if str(chunk.type) in ("string_view", "binary_view"):
        return _as_binary(chunk).take(rows)
    try:
        return chunk.take(rows)
    except pa.ArrowNotImplementedError:
        null = pa.nulls(1, chunk.type)
        parts = (null if row is None else chunk.slice(row, 1) for row in rows.to_pylist())
        return pa.concat_arrays([chunk.slice(0, 0), *parts])


def _as_binary(chunk: Any) -> Any:
    try:
        return chunk.cast(pa.large_binary())
    except pa.ArrowNotImplementedError:  # An older Arrow cannot cast a view.
        return pa.array(chunk.to_pylist(), pa.large_binary())


def _flat(chunks: Iterable[Any]) -> bytes:
    """The hash of items that have one width, without the nulls."""
    hashed = hashlib.sha256()
    for chunk in chunks:
        chunk = chunk.drop_null() if chunk.null_count else chunk
        if not len(chunk):
            continue
        if pa.types.is_boolean(chunk.type):
            chunk = chunk.cast(pa.uint8())
        elif pa.types.is_floating(chunk.type):
            chunk = chunk.cast(pa.float32()) if pa.types.is_float16(chunk.type) else chunk
            if pc.any(is_nan := chunk.is_nan()).as_py():
                chunk = pc.if_else(is_nan, pa.scalar(float("nan"), chunk.type), chunk)
        width = chunk.type.bit_width // 8
        if width:
            hashed.update(chunk.buffers()[1].slice(chunk.offset * width, len(chunk) * width))
    return hashed.digest()


def _texts(chunks: list[Any]) -> tuple[bytes, bytes]:
    hashed, lengths = hashlib.sha256(), []
    for chunk in chunks:
        chunk = _as_binary(chunk)
        chunk = chunk.drop_null() if chunk.null_count else chunk
        if len(chunk):
            _, offsets, data = chunk.buffers()
            ends = _in_buffer(pa.int64(), offsets, chunk.offset, len(chunk) + 1)
            start, stop = ends[0].as_py(), ends[-1].as_py()
            hashed.update(data.slice(start, stop - start) if stop > start else b"")
            lengths.append(pc.binary_length(chunk))
    return _flat(lengths), hashed.digest()


def _in_buffer(kind: Any, buffer: Any, offset: int, length: int) -> Any:
    return pa.Array.from_buffers(kind, length, [None, buffer], offset=offset)


def _dictionary(kind: Any, chunks: list[Any]) -> Any:
    """Chunks that have dictionaries of their own count as Arrow would join them."""
    tables = [it.dictionary for it in chunks]
    by_place = {_place(it): it for it in tables}
    dictionaries: list[Any] = []
    for dictionary in by_place.values():
        if (values := _values(kind.value_type, [dictionary])) not in dictionaries[-1:]:
            dictionaries.append(values)
    if len(dictionaries) <= 1:
        only = dictionaries[0] if dictionaries else _values(kind.value_type, [])
        return only, _values(kind.index_type, [it.indices for it in chunks])
    try:
        joined = pa.concat_arrays(list(by_place.values())).unique()
        places = {at: pc.index_in(it, joined) for at, it in by_place.items()}
        indices = [places[_place(a)].take(b.indices) for a, b in zip(tables, chunks, strict=True)]
        indices = [it.cast(kind.index_type) for it in indices]
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        # The values are of a nested type, or too many for the type of the indices.
        decoded = [_take(it.dictionary, it.indices) for it in chunks]
        return "not joined", dictionaries, _values(kind.value_type, decoded)
    return _values(kind.value_type, [joined]), _values(kind.index_type, indices)


def _place(array: Any) -> object:
    """A key that two arrays share only if they are the same memory."""
    if array.type.num_fields or isinstance(array, pa.DictionaryArray | pa.ExtensionArray):
        return id(array)  # Its children have offsets of their own.
    return array.offset, len(array), *(it and it.address for it in array.buffers())


def _union(kind: Any, chunks: list[Any]) -> Any:
    """Which member each row is, and each member's rows."""
    chunks = [it for it in chunks if len(it)]
    codes = [_in_buffer(pa.int8(), it.buffers()[1], it.offset, len(it)) for it in chunks]
    members = []
    for n, code in enumerate(kind.type_codes):
        parts = []
        for chunk, chosen in zip(chunks, codes, strict=True):
            rows = pc.indices_nonzero(pc.equal(chosen, code))
            if kind.mode == "dense":
                offsets = _in_buffer(pa.int32(), chunk.buffers()[2], chunk.offset, len(chunk))
                rows = offsets.take(rows)
            parts.append(_take(chunk.field(n), rows))
        members.append(_values(kind.field(n).type, parts))
    return _flat(codes), members
