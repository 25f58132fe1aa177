"""Saving and loading."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Literal, TypeAlias

from .. import _native
from .._adapters import Tensors
from .._errors import FileError
from .._pickling.reducers import Table
from .._signals import is_interrupt
from .allowed import Allowed
from .storer import Storer
from .unpickler import Unpickler

File: TypeAlias = "str | os.PathLike[str] | IO[bytes]"
Written: TypeAlias = Literal["pickle", "joblib", "torch", "torch-tar", "safetensors", "npy", "npz"]
Compression: TypeAlias = Literal["none", "zlib", "gzip", "bz2", "xz", "lzma", "lz4", "zstd"]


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
    max_depth: int | None = None,
    progress: bool = False,
) -> None:
    """Writes an object to a file, in the format that its extension names.

    After a kill, Ctrl-C or a full disk, a path holds the old file or the new one, whole. It warns
    if it has to write a pickle under the name of another format.

    Args:
        obj: Anything that can be pickled.
        file: A path, or a binary stream. `.pt` and `.pth` are torch's zip, `.joblib` is joblib's,
            `.safetensors`, `.npy` and `.npz` are those formats, and any other is a plain pickle. A
            last extension such as `.gz` compresses it.
        format: The format, whatever the extension.
        compression: The compressor, whatever the extension.
        level: The compressor's level, from 0 to 9, or 1 to 22 for zstd. The default is 3.
        protocol: The pickle protocol, from 2 to 5. The default is 5, or 2 in torch's formats.
        reducers: A dict from types, or their full names, to reducers. See `Queue.register`.
        sync: Whether to wait for the disk, so that the file also survives a power cut.
        max_depth: How deep it may nest, if it has tensors. The default is 20,000 levels.
        progress: Whether to show a progress bar. That needs tqdm.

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
    options = {"format": format, "compression": compression, "level": level, "protocol": protocol}
    pickled = Storer(reducers).store(obj)
    with _bar(progress, pickled.size) as report:
        warning = pickled.save(target, options | {"sync": sync, "max_depth": max_depth}, report)
    if warning:
        warnings.warn(warning, stacklevel=2)


def load(
    file: File,
    *,
    tensors: Tensors | None = None,
    allow: Iterable[Any] = (),
    trusted: bool = False,
    share: bool = False,
    format: Written | Literal["flo", "mat", "categories"] | None = None,
    max_size: int | None = None,
    max_depth: int | None = None,
    strict: bool = False,
    progress: bool = False,
) -> Any:
    """Reads a file of any known format, which it tells from the content.

    By default, no code of the file's choosing is run: an object of an unknown class loads as an
    `Unknown`. It warns if an allowed object is built on such a one.

    Args:
        file: A path, or a binary stream.
        tensors: `"numpy"` or `"torch"`, to get all arrays and tensors as that kind. By default each
            comes back as it was saved.
        allow: Classes and functions, or their full names, that the file may call. A name such as
            `"sklearn.*"` allows all of a package. `names_in` lists what a file needs.
        trusted: Whether the file may call anything, as with `pickle.load`.
        share: Whether arrays and tensors of 8 KiB or more go to shared memory, as by `share`. They
            are then sent without a copy. By default they are in ordinary memory.
        format: The format, whatever the content suggests.
        max_size: How many bytes the file may expand to, and how many its objects may take. The
            defaults are 4 GiB plus 16 times its size, and 4 GiB plus 256 times.
        max_depth: How deep it may nest. The default is 20,000 levels.
        strict: Whether it is an error for an allowed object to be built on an `Unknown`.
        progress: Whether to show a progress bar. That needs tqdm.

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
    allowed = Allowed([allow] if isinstance(allow, str | type) else allow)
    for warning in allowed.warnings:
        warnings.warn(warning, stacklevel=2)
    arrays = "arena" if share else "one form" if tensors == "torch" else "any form"
    source = _source(file, max_size)
    with _bar(progress, lambda: _size(source)) as report:
        machine = _native.load(
            source,
            format=format,
            max_size=max_size,
            max_depth=max_depth,
            arrays=arrays,
            progress=report,
        )
        where, source = _where(file), b""  # A stream's bytes are no longer needed.
        value = _make(unpickler := Unpickler(machine, tensors, allowed, trusted), where)
    if unpickler.half_made:
        problem = (
            f"{where}{', '.join(sorted(unpickler.half_made))} may not work, since parts of it were "
            f"left inert; also allow {sorted(unpickler.lacking)}"
        )
        if strict:
            raise FileError(problem)
        warnings.warn(problem, stacklevel=2)
    return value


def names_in(file: File, *, max_size: int | None = None, max_depth: int | None = None) -> list[str]:
    """Lists the classes and functions that a file needs, and that `load` leaves inert by default.

    It runs no code of the file's choosing. Read the list before you allow it.

    Args:
        file: A path, or a binary stream.
        max_size, max_depth: As for `load`.

    Raises:
        FileError: The file is damaged, is of a kind that is not handled, or passes a limit.
        OSError: The file cannot be read.
        ImportError: The file needs a library that is not installed.

    >>> import ipaddress
    >>> pq.save({"hosts": [ipaddress.IPv4Address(1)]}, "hosts.pkl")
    >>> pq.names_in("hosts.pkl")
    ['ipaddress.IPv4Address']
    """
    source = _source(file, max_size)
    machine = _native.load(
        source,
        format=None,
        max_size=max_size,
        max_depth=max_depth,
        arrays="any form",
        progress=None,
    )
    _make(unpickler := Unpickler(machine, None, Allowed(()), trusted=False), _where(file))
    return sorted(unpickler.missing)


def _make(unpickler: Unpickler, where: str) -> Any:
    try:
        return unpickler.load()
    except (ImportError, MemoryError):
        raise
    except FileError as error:
        raise FileError(f"{where}{error}") from None
    except Exception as error:
        if is_interrupt(error):
            raise
        inert = sorted(unpickler.missing) if unpickler.has_allowed() else None
        advice = f"; these were left inert, and may need to be allowed: {inert}" if inert else ""
        raise FileError(f"{where}cannot make its objects: {error!r}{advice}") from error


@contextlib.contextmanager
def _bar(is_shown: bool, size: Callable[[], int]) -> Iterator[Callable[[int], object] | None]:
    """Gives a function to tell how many bytes are done."""
    if not is_shown:
        yield None
        return
    from tqdm.auto import tqdm

    total = size()
    with tqdm(total=total or None, unit="B", unit_scale=True) as bar:
        # A file's headers, and what is read twice, would take it past its end.
        yield lambda done: bar.update(min(done, total or done) - bar.n)
        bar.update(max(total - bar.n, 0))


def _size(source: str | bytes) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def _source(file: object, max_size: int | None) -> str | bytes:
    """A path, or a stream's bytes. Those are read in parts, so that Ctrl-C is noticed."""
    if (path := _path(file)) is not None:
        return path
    if type(file) is io.BytesIO:
        return file.read()  # This makes no copy.
    read, contents = _method(file, "read"), io.BytesIO()
    while max_size is None or contents.tell() <= max_size:
        if not isinstance(part := read(4 << 20), bytes):
            raise TypeError("the stream must be opened in binary mode")
        if not contents.write(part):
            break
    return contents.getvalue()


def _where(file: object) -> str:
    return f"{path}: " if (path := _path(file)) else ""


def _path(file: object) -> str | None:
    return os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else None


def _method(file: object, name: str) -> Any:
    if not hasattr(file, name):
        raise TypeError(f"the file must be a path or a stream, not a {type(file).__name__}")
    return getattr(file, name)
