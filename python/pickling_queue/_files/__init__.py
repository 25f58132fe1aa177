"""Saving and loading."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import IO, Any, Literal, TypeAlias

from .. import _native
from .._adapters import Tensors
from .._errors import FileError
from .._pickling.reducers import Table
from .storer import Storer
from .unpickler import Unpickler

File: TypeAlias = "str | os.PathLike[str] | IO[bytes]"
Written: TypeAlias = Literal["pickle", "joblib", "torch", "torch-tar"]
Compression: TypeAlias = Literal["none", "zlib", "gzip", "bz2", "xz", "lzma", "lz4"]


def save(
    obj: object,
    file: File,
    *,
    format: Written | None = None,
    compression: Compression | None = None,
    level: int | None = None,
    protocol: int | None = None,
    reducers: Table | None = None,
    sync: bool = False,
) -> None:
    """Writes `obj` to a path or a binary stream, in the format that the extension names.

    `.pt` and `.pth` are torch's zip, `.joblib` is joblib's, and an unknown one is a plain pickle. A
    last extension such as `.gz` compresses it. After a kill or a full disk, a path holds the old
    file or the new one, whole. With `sync`, that holds after a power cut too.
    """
    target = _path(file) or _method(file, "write")
    Storer(reducers).store(obj).save(target, (format, compression), level, protocol, sync)


def load(
    file: File,
    *,
    tensors: Tensors | None = None,
    allow: Iterable[Any] = (),
    trusted: bool = False,
    share: bool = False,
    format: Written | Literal["flo", "mat", "categories"] | None = None,
    max_size: int | None = None,
) -> Any:
    """Reads a path or a binary stream, and tells its format from its content.

    No code of the file's choosing is run. An object of an unknown class loads as an `Unknown`,
    unless its class or that class's full name is in `allow`, or the file is `trusted`. `tensors` is
    `"numpy"` or `"torch"`; by default each comes back as it was saved. `max_size` is how many bytes
    the file may expand to: by default, 4 GiB plus 16 times its size.

    Arrays and tensors are in ordinary memory. With `share`, those of 8 KiB or more are shared on
    purpose instead, as by `pq.share`, and so are sent without a copy.
    """
    if tensors not in (None, "numpy", "torch"):
        raise ValueError(f'tensors must be "numpy", "torch" or None, not {tensors!r}')
    source = path = _path(file)
    if path is None and not isinstance(source := _method(file, "read")(), bytes):
        raise TypeError("the stream must be opened in binary mode")
    message = _native.load(source, format, max_size, trusted, share)
    unpickler = Unpickler(
        message, tensors, [allow] if isinstance(allow, str | type) else allow, trusted
    )
    try:
        return unpickler.load()
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise FileError(
            f"{f'{path}: ' if path else ''}cannot make its objects: {error!r}"
        ) from error


def _path(file: object) -> str | None:
    return os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else None


def _method(file: object, name: str) -> Any:
    if not hasattr(file, name):
        raise TypeError(f"the file must be a path or a stream, not a {type(file).__name__}")
    return getattr(file, name)
