"""Saving and loading."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, Literal, TypeAlias

from .. import _native
from .._adapters import Tensors
from .._errors import FileError
from .._pickling.reducers import Table
from .._signals import is_interrupt
from .allowed import Allowed
from .parts import Parts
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
    metadata: Mapping[str, str] | None = None,
    sync: bool = False,
    max_depth: int | None = None,
    progress: bool = False,
) -> None:
    """Writes an object to a file, in the format that its extension names.

    After a kill, Ctrl-C or a full disk, a path holds the old file or the new one, whole.

    Args:
        obj: Anything that can be pickled.
        file: A path, or a binary stream. `.pt`, `.pth` and `.tar` are torch's zip, `.joblib` is
            joblib's, `.safetensors`, `.npy` and `.npz` are those formats, and any other is a plain
            pickle. A last extension such as `.gz` compresses it.
        format: The format, whatever the extension.
        compression: The compressor, whatever the extension.
        level: The compressor's level, from 0 to 9, or 1 to 22 for zstd. The default is 3.
        protocol: The pickle protocol, from 2 to 5. The default is 5, or 2 in torch's formats.
        reducers: A dict from types, or their full names, to reducers. See `Queue.register`.
        metadata: Text for the header of a safetensors file. `metadata_in` reads it.
        sync: Whether to wait for the disk, so that the file also survives a power cut.
        max_depth: How deep it may nest, if it has tensors. The default is 20,000 levels.
        progress: Whether to show a progress bar. That needs tqdm.

    Raises:
        FileError: The format cannot hold the object, the name is of a format that is not written,
            such as `.json`, or an option is out of range.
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
    options |= {"sync": sync, "max_depth": max_depth}
    with _bar(progress, pickled.size) as report:
        pickled.save(target, options, dict(metadata or {}), report)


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
    inert: bool = False,
    checksums: bool = True,
    progress: bool = False,
) -> Any:
    """Reads a file of any known format, which it tells from the content.

    By default, no code of the file's choosing is run: a file that needs a class which is not
    allowed is an error, which lists all such names.

    Args:
        file: A path, or a binary stream. Of several pickles, joblib's files or `.npy`s in a stream,
            it reads the next.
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
        inert: Whether an object of a class that is not allowed loads as an `Unknown`. It is still
            an error for an allowed object to be built on one.
        checksums: Whether a wrong checksum in a zip is an error. torch leaves a stale one if a
            tensor changes while it is saved.
        progress: Whether to show a progress bar. That needs tqdm.

    Raises:
        FileError: The file is damaged, is of a kind that is not handled, needs what is not
            allowed, or passes a limit. If there is no memory for its arrays, the error is a
            `MemoryError` too. At the end of a stream, it is an `EOFError` too.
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
    source = _source(file)
    with _bar(progress, lambda: _size(source)) as report:
        machine = _native.load(
            source,
            format=format,
            max_size=max_size,
            max_depth=max_depth,
            checksums=checksums,
            arrays=arrays,
            progress=report,
        )
        where = _where(file)
        value = _make(unpickler := Unpickler(machine, tensors, allowed, trusted), where)
    if not inert and (names := unpickler.inert_names(value)):
        problem = f"it needs code that is not allowed. If you trust that, add allow={sorted(names)}"
        if all(name.startswith("matlab.") for name in names):
            problem = f"it has objects that only MATLAB can make: {sorted(names)}"
        raise FileError(f"{where}{problem}. With inert=True, its objects load as pq.Unknown")
    if unpickler.half_made:
        raise FileError(
            f"{where}{', '.join(sorted(unpickler.half_made))} would not work, since parts of it "
            f"are inert; also allow {sorted(unpickler.lacking)}"
        )
    return value


def metadata_in(file: File) -> dict[str, str]:
    """Reads the metadata of a safetensors file. From a path, it reads none of the tensors.

    Args:
        file: A path, or a binary stream.

    Raises:
        FileError: The file is damaged, or is not safetensors.
        OSError: The file cannot be read.

    >>> import torch
    >>> pq.save({"weight": torch.ones(2)}, "model.safetensors", metadata={"step": "7"})
    >>> pq.metadata_in("model.safetensors")
    {'format': 'pt', 'step': '7'}
    """
    return _native.metadata_in(_source(file))


def names_in(file: File, *, max_size: int | None = None, max_depth: int | None = None) -> list[str]:
    """Lists the classes and functions that a file needs, and that `load` refuses by default.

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
    source = _source(file)
    machine = _native.load(
        source,
        format=None,
        max_size=max_size,
        max_depth=max_depth,
        checksums=True,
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


def _size(source: str | Parts) -> int:
    return os.path.getsize(source) if isinstance(source, str) else source.left or 0


def _source(file: object) -> str | Parts:
    if (path := _path(file)) is not None:
        return path
    _method(file, "read")
    return Parts(file)


def _where(file: object) -> str:
    return f"{path}: " if (path := _path(file)) else ""


def _path(file: object) -> str | None:
    return os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else None


def _method(file: object, name: str) -> Any:
    if not hasattr(file, name):
        raise TypeError(f"the file must be a path or a stream, not a {type(file).__name__}")
    return getattr(file, name)
