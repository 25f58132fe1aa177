"""Writes a starting corpus for each target: target/venv/bin/python fuzz/seed.py"""

import collections
import datetime
import decimal
import fractions
import pathlib
import pickle
import random
import uuid
import zoneinfo

import joblib
import numpy as np
import scipy.io
import scipy.sparse
import torch

import pickling_queue as pq

cycle: list[object] = [{}]
cycle.append((cycle, frozenset([1])))
cube = np.arange(8, dtype="i2").reshape(2, 2, 2)
pair = {"Pair": (-5, {"Wide": (True, 7, 1.5, "é")})}
values = [
    cycle,
    [None, 10**30, b"\xff", bytearray(b"a"), {2}, "\udc80", collections.OrderedDict(a=1)],
    cube.transpose(1, 0, 2),
    np.float32(1),
    {"List": [pair, "Unit", {"Map": {1: "Unit", 300: "Unit"}}]},
    {"Record": {"id": 2**70, "name": "x"}},
    {"List": [{"Array": cube.T}, {"Flat": cube.astype(">i2")}]},
    {"Time": (datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(1, 2, 3))},
    [datetime.time(1, tzinfo=zoneinfo.ZoneInfo("CET")), uuid.UUID(int=7), decimal.Decimal("1.5")],
    [1e300, np.array(2.5), range(3), pathlib.Path("a/b")],
    np.array([["a", "bb"], ["c", ""]]).T,
]
corpus = pathlib.Path(__file__).parent / "corpus" / "decode"
corpus.mkdir(parents=True, exist_ok=True)
for number, value in enumerate(values):
    for protocol in range(6):
        data = pickle.dumps(value, protocol)
        (corpus / f"seed-{number}-{protocol}").write_bytes(data)
    (corpus / f"seed-{number}-unframed").write_bytes(data[11:])
note = b"(h\0\x8c\x15pickling_queue.fields\x8c\1a\x85}\x8c\1bK\2s\x87\x861."
(corpus / "seed-note").write_bytes(b"cm\nP\n\x94K\1\x85\x81" + note)
view = b"cnumpy\nndarray\n(K\x02\x85\x8c\x03<i2\x97K\x02J\xfe\xff\xff\xff\x85tR."
(corpus / "seed-view").write_bytes(view)

corpus = corpus.with_name("load")
corpus.mkdir(exist_ok=True)
base = torch.arange(6.0).reshape(2, 3)
tensors = {"a": base, "b": [base.T, torch.nn.Parameter(base[1])], "c": base.to(torch.uint16)}
torch.save(tensors, corpus / "seed-legacy", _use_new_zipfile_serialization=False)
torch.serialization.set_crc32_options(False)  # Or nearly every change would stop at the sum.
torch.save(tensors, corpus / "seed-zip")
pq.save(tensors["b"], corpus / "seed-tar", format="torch-tar")
(corpus / "seed-tensors").write_bytes(pickle.dumps(tensors))
for compressor in 0, "zlib", "gzip", "bz2", "xz", "lzma", "lz4":
    joblib.dump([cube.T, np.array([None])], corpus / f"seed-joblib-{compressor}", compressor)
matrices = {"a": np.eye(2) * 1j, "b": "text", "c": scipy.sparse.eye(2, format="csc")}
scipy.io.savemat(corpus / "seed-4.mat", matrices, format="4")
matrices["d"] = {"cell": np.array([1, "x"], object), "mask": np.array([True])}
for packs in False, True:
    scipy.io.savemat(corpus / f"seed-5-{packs}.mat", matrices, do_compression=packs)
(corpus / "seed-flo").write_bytes(b"PIEH\x02\0\0\0\x01\0\0\0" + bytes(16))
(corpus / "seed-categories").write_text('cat\n"a, b",c\n')
records = np.zeros(2, np.dtype([("a", "u1"), (("title", "b"), ">f4", (2,)), ("c", "M8[s]")], True))
for number, array in enumerate([cube.T, records, np.array([None])]):
    np.save(corpus / f"seed-{number}.npy", array)
np.savez_compressed(corpus / "seed.npz", a=cube, b=records)
pq.save({"a": base, "b": base.bfloat16()}, corpus / "seed.safetensors")
pq.save(cube, corpus / "seed.npy.zst")

# The first byte of an input of load.py says how the rest is loaded.
files = [path.read_bytes() for path in corpus.glob("seed*")]
unusual = [
    [base.to_sparse(), base.to_sparse_csr(), base.to("meta"), base.shape, torch.__version__],
    [torch.quantize_per_tensor(base, 1, 0, torch.qint8), torch.nested.nested_tensor([base])],
    [records, records[0], np.ma.masked_all(2), np.array(["a"], "T"), np.zeros(1, "O,i4")],
    [datetime.datetime.now(zoneinfo.ZoneInfo("UTC")), fractions.Fraction(1, 3), uuid.uuid4()],
]
files += (pickle.dumps(value, protocol) for value in values + unusual for protocol in (1, 4, 5))
corpus = corpus.with_name("python")
corpus.mkdir(exist_ok=True)
for number, file in enumerate(files):
    (corpus / f"seed-{number}").write_bytes(b"\0" + file)
    (corpus / f"seed-choices-{number}").write_bytes(b"\1" + random.randbytes(100))
