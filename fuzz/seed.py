"""Writes a starting corpus for the `decode` target: target/venv/bin/python fuzz/seed.py"""

import collections
import pathlib
import pickle

import numpy as np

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
]
corpus = pathlib.Path(__file__).parent / "corpus" / "decode"
corpus.mkdir(parents=True, exist_ok=True)
for number, value in enumerate(values):
    for protocol in range(6):
        data = pickle.dumps(value, protocol)
        (corpus / f"seed-{number}-{protocol}").write_bytes(data)
    (corpus / f"seed-{number}-unframed").write_bytes(data[11:])
view = b"cnumpy\nndarray\n(K\x02\x85\x8c\x03<i2\x97K\x02J\xfe\xff\xff\xff\x85tR."
(corpus / "seed-view").write_bytes(view)
