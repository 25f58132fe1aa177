"""Fuzzes `pq.load` of a file that is not trusted. It takes libFuzzer's arguments.

Any file gives a value or a `FileError`, changes nothing outside that value, and stays near
`max_size` in memory and time. An input is a file, or with an odd first byte, the choices from which
a pickle of calls is made: changing the bytes of a pickle seldom gets as far as a guard.
"""

import contextlib
import decimal
import io
import pickle
import resource
import struct
import sys
import time
import warnings
import zoneinfo
from collections.abc import Iterator
from typing import Any

import atheris
import numpy as np
import scipy.sparse  # noqa: F401 (a file may import it, which is no change to watch for)
import torch

with atheris.instrument_imports(include=["pickling_queue"]):
    import pickling_queue as pq
    from pickling_queue._adapters import rust_tensors  # noqa: F401
    from pickling_queue._files import safe_builtins, safe_numpy, safe_torch  # noqa: F401

MAX_SIZE = 1 << 20
MOST_MEGABYTES, MOST_SECONDS = 64, 2

NUMPY = "ndarray dtype matrix recarray memmap record float32 ma.core._mareconstruct"
NUMPY_CORE = (
    "multiarray._reconstruct multiarray.scalar numeric._frombuffer"
    " _internal._convert_to_stringdtype_kwargs"
)
TORCH = (
    "Tensor float32 int64 qint8 per_tensor_affine per_channel_affine _tensor._rebuild_from_type_v2"
)
NAMES = [
    *safe_builtins._CLASSES,
    *safe_builtins._HELPERS,
    *safe_builtins.ANY_CLASS,
    *safe_torch._CLASSES,
    *safe_torch._FUNCTIONS,
    *(f"numpy.{name}" for name in NUMPY.split()),
    *(f"numpy._core.{name}" for name in NUMPY_CORE.split()),
    *(f"torch.{name}" for name in TORCH.split()),
    *("pickling_queue._torch.rebuild", "pickling_queue._torch.storage", "scipy.sparse.csc_matrix"),
    *("os.getpid", "builtins.type", "unknown.Class"),
]
WORDS = (
    "< > | a b C F O O8 T f4 <f8 >i2 U2 S3 V8 V16 M8 ns int64 qint8 cpu UTC 1/3 1e999999999 latin1"
)
WORDS += " __class__ __dict__ __init__ data int _unpickle torch.sparse_coo torch.sparse_csr"
NUMBERS = 0, 1, 2, 3, 4, 8, 16, -1, -8, 63, 1 << 20, 1 << 31, 1 << 40, 1 << 62, -(1 << 63), 1 << 200


def text(word: str) -> bytes:
    return bytes([pickle.SHORT_BINUNICODE[0], len(word)]) + word.encode()


def name(full: str) -> bytes:
    return b"".join(map(text, full.rsplit(".", 1))) + pickle.STACK_GLOBAL


def plain(value: object) -> bytes:
    """Without a memo, so that its numbers do not mix with those of the rest."""
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True
    pickler.dump(value)
    code = file.getvalue()[2:-1]
    return code[9:] if code.startswith(pickle.FRAME) else code


def tensor(*arguments: object) -> bytes:
    return name("pickling_queue._torch.rebuild") + plain((*arguments, False)) + pickle.REDUCE


#: Whole values, which it would take long to come upon.
READY = [
    *map(plain, [(), (0,), (1,), (2,), (1, 1), (2, 2), (8,), b"", bytes(8), bytearray(16)]),
    *map(plain, map(np.dtype, ["f8", "O", "M8[s]", "U2", [("a", "O"), ("b", "i4", (2,))]])),
    *map(plain, [np.arange(2), np.array([None]), np.ma.masked_all(1), np.dtypes.StringDType()]),
    tensor((2,), "int64", struct.pack("2q", 0, 1), 0, (1,)),
    tensor((1, 2), "int64", struct.pack("2q", 1, 5), 0, (2, 1)),
    tensor((1 << 40,), "float32", bytes(4), 0, (0,)),
    name("pickling_queue._torch.storage") + plain(("qint8", bytes(4))) + pickle.REDUCE,
    pickle.NONE + b"q\x09h\x09\x86" * 50,
]


class Generator:
    def __init__(self, choices: bytes) -> None:
        self._choices, self._kept = iter(choices), []

    def pick(self, options: Any) -> Any:
        return options[next(self._choices, 0) % len(options)]

    def several(self, depth: int, closing: bytes, each: int = 1) -> bytes:
        values = (self.value(depth + 1) for _ in range(each * self.pick(range(10))))
        return pickle.MARK + b"".join(values) + closing

    def value(self, depth: int) -> bytes:
        match self.pick(range(16 if depth < 12 else 6)):
            case 0:
                return self.pick([pickle.NONE, pickle.NEWTRUE, pickle.NEWFALSE, plain(0.5)])
            case 1:
                return plain(self.pick(NUMBERS))
            case 2:
                return text(self.pick(WORDS.split()))
            case 3:
                return name(self.pick(NAMES))
            case 4:
                return self.pick(READY)
            case 5:
                return pickle.BINGET + self.pick(self._kept) if self._kept else pickle.NONE
            case 6:
                code, place = self.value(depth + 1), bytes([self.pick(range(8))])
                self._kept.append(place)
                return code + pickle.BINPUT + place
            case 7:
                return self.several(depth, pickle.TUPLE)
            case 8:
                return pickle.EMPTY_LIST + self.several(depth, pickle.APPENDS)
            case 9:
                return pickle.EMPTY_DICT + self.several(depth, pickle.SETITEMS, 2)
            case 10:
                return self.value(depth + 1) + self.value(depth + 1) + pickle.BUILD
            case 11:
                return self.value(depth + 1) + self.several(depth, self.pick([b"e", b"u"]), 2)
            case 12:
                return self.value(depth + 1) + self.several(depth, pickle.TUPLE) + pickle.REDUCE
        making = self.pick([pickle.REDUCE, pickle.REDUCE, pickle.NEWOBJ])
        return name(self.pick(NAMES)) + self.several(depth, pickle.TUPLE) + making


def watched() -> Iterator[object]:
    """The classes and functions that a file can name, and what they share with the program."""
    for full in NAMES:
        module, _, last = full.rpartition(".")
        yield getattr(sys.modules.get(module), last, None)
    yield from (torch.nn.Parameter, np.ma.MaskedArray, pq.Unknown, zoneinfo.ZoneInfo("UTC"))


def outside() -> list[object]:
    attributes = [list(map(id, getattr(it, "__dict__", {}).values())) for it in WATCHED]
    dtypes = [(it.str, it.flags, it.metadata, it.names) for it in map(np.dtype, "dO")]
    return [attributes, dtypes, list(decimal.getcontext().flags.values()), len(effects)]


def note_effect(event: str, arguments: tuple[Any, ...]) -> None:
    is_write = event == "open" and arguments[2] & 3
    if is_write or event.startswith(("os.system", "os.exec", "subprocess", "socket", "os.remove")):
        effects.append(event)


def read_arrays(value: Any) -> None:
    """An array that reaches past its memory crashes here."""
    if type(value) is np.ndarray and value.size < 1000 and value.nbytes < MAX_SIZE:
        with contextlib.suppress(ValueError, OverflowError, SystemError):
            value.copy()


def check(data: bytes) -> None:
    if not data:
        return
    mode, file = data[0], data[1:]
    if mode & 1:
        # An opcode of Python 2's sends it the long way, through Rust's values.
        file = b"\x80\x05" + (b"I0\n0" if mode & 2 else b"") + Generator(file).value(0) + b"."
    peak, began = peak_megabytes(), time.thread_time()
    with contextlib.suppress(pq.FileError):
        tensors = (None, "numpy", "torch")[(mode >> 2) % 3]
        read_arrays(pq.load(io.BytesIO(file), tensors=tensors, max_size=MAX_SIZE, inert=True))
    assert time.thread_time() - began < MOST_SECONDS
    assert peak_megabytes() - peak < MOST_MEGABYTES
    assert outside() == BEFORE, effects


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for module in {"argparse", "fractions", "pathlib", "uuid"}:
        __import__(module)
    WATCHED, effects = list(watched()), []
    BEFORE = outside()
    sys.addaudithook(note_effect)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
