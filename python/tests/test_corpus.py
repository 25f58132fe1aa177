"""Public files, against what their own libraries read in them."""

import hashlib
import json

import numpy as np
import pytest
import scipy.sparse
from common import ROOT, torch

import pickling_queue as pq

CORPUS = ROOT.parent / "shared" / "corpus"
if not CORPUS.is_dir():
    pytest.skip("the public files are absent", allow_module_level=True)
FILES = json.loads((CORPUS / "expected.json").read_text())["files"]
REFUSED = {"joblib_0.8.4": "joblib", "joblib_0.9.2": "joblib", "testhdf5": r"7\.3"}


def follow(value, path):
    for key in path:
        if isinstance(value, pq.Unknown):
            value = value.state
        if not (isinstance(key, str) and key.startswith("[")):
            value = value[key]
        elif not isinstance(value, dict):  # A single struct stands alone.
            for index in json.loads(key):
                value = value[index]
    return value


def facts(array):
    if scipy.sparse.issparse(array):
        array = array.toarray()
    if hasattr(array, "requires_grad"):
        data = array.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    else:
        data = array.tobytes()
    dtype = str(array.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(".npy")])
def test_it_holds_what_its_own_library_finds(name):
    for mark, cause in REFUSED.items():
        if mark in name:
            with pytest.raises(pq.FileError, match=f"{name}: .*{cause}"):
                pq.load(CORPUS / name)
            return
    value, known = (
        pq.load(CORPUS / name, inert=True),
        FILES[name] | FILES[name].get("from_opcodes", {}),
    )
    if "rows" in known:
        assert json.loads(json.dumps(value)) == known["rows"]
    for array in [known["channels_first"]] if "channels_first" in known else known["arrays"]:
        found, array = follow(value, array["path"]), array | array.get("as_matlab_class", {})
        if "text" in array:
            assert np.ravel(found).tolist() == array["text"]
        else:
            assert facts(found).items() <= array.items(), array["path"]
