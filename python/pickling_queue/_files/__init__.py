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
    """Writes an object to a file, in the format that its extension names.

    After a kill or a full disk, a path holds the old file or the new one, whole.

    Args:
        obj: Anything that can be pickled.
        file: A path, or a binary stream. `.pt` and `.pth` are torch's zip, `.joblib` is joblib's,
            and any other is a plain pickle. A last extension such as `.gz` compresses it.
        format: The format, whatever the extension.
        compression: The compressor, whatever the extension.
        level: The compressor's level, from 0 to 9. The default is 3.
        protocol: The pickle protocol, from 2 to 5. The default is 5, or 2 in torch's formats.
        reducers: A dict from types, or their full names, to reducers. See `Queue.register`.
        sync: Whether to wait for the disk, so that the file also survives a power cut.

    Raises:
        FileError: The format cannot hold the object, or an option is out of range.
        OSError: The file cannot be written.

    Whatever pickling raises comes through too, and then nothing has been written.

    >>> import torch
    >>> pq.save({"weight": torch.ones(2)}, "model.pt")
    >>> torch.load("model.pt")
    {'weight': tensor([1., 1.])}
    """
    target = _path(file) or _method(file, "write")
    Storer(reducers).store(obj).save(
        target, format=format, compression=compression, level=level, protocol=protocol, sync=sync
    )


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
    """Reads a file of any known format, which it tells from the content.

    By default, no code of the file's choosing is run: an object of an unknown class loads as an
    `Unknown`.

    Args:
        file: A path, or a binary stream.
        tensors: `"numpy"` or `"torch"`, to get all arrays and tensors as that kind. By default each
            comes back as it was saved.
        allow: Classes and functions, or their full names, that the file may call.
        trusted: Whether the file may call anything, as with `pickle.load`.
        share: Whether arrays and tensors of 8 KiB or more go to shared memory, as by `share`. They
            are then sent without a copy. By default they are in ordinary memory.
        format: The format, whatever the content suggests.
        max_size: How many bytes the file may expand to. By default, 4 GiB plus 16 times its size.

    Raises:
        FileError: The file is damaged, is of a kind that is not handled, or passes a limit. If
            there is no memory for its arrays, the error is a `MemoryError` too.
        OSError: The file cannot be read.
        ImportError: The file needs a library that is not installed.

    >>> import numpy as np
    >>> pq.save({"counts": np.arange(3)}, "data.joblib.gz")
    >>> pq.load("data.joblib.gz", tensors="torch")
    {'counts': tensor([0, 1, 2])}
    """
    if tensors not in (None, "numpy", "torch"):
        raise ValueError(f'tensors must be "numpy", "torch" or None, not {tensors!r}')
    source = path = _path(file)
    if path is None and not isinstance(source := _method(file, "read")(), bytes):
        raise TypeError("the stream must be opened in binary mode")
    message = _native.load(source, format=format, max_size=max_size, trusted=trusted, share=share)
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
