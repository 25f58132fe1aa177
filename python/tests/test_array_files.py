"""safetensors, `.npy`, `.npz` and zstd, against their own libraries."""

import io
import json
import pickle
import struct
import zipfile

import joblib
import numpy as np
import pytest
from common import MB, torch
from test_files import same

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Stored array in format")

TORCH_TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 uint16"


def weights():
    base = torch.arange(24.0).reshape(2, 3, 4)
    typed = {
        name: base[0, 0, :3].to(getattr(torch, name), copy=True) for name in TORCH_TYPES.split()
    }
    odd = {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 2), 'é "\n': torch.rand(10 * MB)}
    return typed | odd | {"base": base}


def test_safetensors_both_ways(tmp_path):
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    value, path = weights(), tmp_path / "a.safetensors"
    save_file(value, path, metadata={"by": "someone"})
    same(sorted(pq.load(path).items()), sorted(value.items()))
    same(pq.load(path, tensors="numpy")["base"], value["base"].numpy())

    value |= {"view": value["base"].mT[1:], "small": torch.ones(3).to(torch.float8_e4m3fn)}
    pq.save(value, path)
    same(sorted(load_file(path).items()), sorted(value.items()))
    same(pq.load(path), value)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_safetensors_takes_a_state_dict_and_parameters_and_gives_arrays_back(tmp_path):
    model, path = torch.nn.Linear(2, 3), tmp_path / "a.safetensors.zst"
    for value in model.state_dict(), dict(model.named_parameters()):
        pq.save(value, path)
        same(pq.load(path), dict(model.state_dict()))
    pq.save(arrays := {"b": np.arange(3, dtype=">i2"), "a": np.eye(2).T}, path)
    same(pq.load(path), arrays)


def safetensors_of(header, data=b"", length=None):
    text = (header if type(header) is str else json.dumps(header)).encode().ljust(length or 0)
    return io.BytesIO(struct.pack("<Q", len(text)) + text + data)


def bytes_from(start, end):
    return {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}


@pytest.mark.parametrize("length", [0x0178, 0x9C78, 0x8B1F, 0x0280, 0x5D])
def test_a_header_whose_length_looks_like_another_format_is_read(length):
    file = safetensors_of({"a": bytes_from(0, 1)}, b"\x07", length)
    assert pq.load(file)["a"].tolist() == [7]


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": bytes_from(0, 2)}, 1, "cut short"),
        ({"a": bytes_from(0, 2)}, 3, "more bytes"),
        ({"a": bytes_from(0, 2), "b": bytes_from(1, 3)}, 3, '"b" lies from 1'),
        ({"a": bytes_from(0, 2) | {"shape": [3]}}, 2, 'tensor "a"'),
        ({"a": bytes_from(0, 2) | {"shape": [1 << 63, 4]}}, 2, 'tensor "a"'),
        ({"a": bytes_from(0, 2) | {"dtype": "F6_E2M3"}}, 2, "F6_E2M3"),
        (json.dumps({"a": bytes_from(0, 0), "b": 1}).replace('"b"', '"a"'), 0, "twice"),
        ('{"a": ' + "[" * 10_000, 0, "header is damaged"),
    ],
    ids=range(8),
)
def test_damaged_safetensors_say_what_is_wrong(header, size, cause):
    with pytest.raises(pq.FileError, match=cause):
        pq.load(safetensors_of(header, bytes(size)))


def arrays():
    base = np.arange(24).reshape(2, 3, 4)
    point = np.dtype([("x", "u1"), (("title", "it's"), ">f8", (2, 1)), ("名", "U2")], align=True)
    records = np.zeros(3, [("point", point, (2,)), ("when", "M8[10ms]")])
    records["point"]["it's"], records["point"]["名"] = 1.5, "é"
    codes = "? u1 >i4 f2 c16 >c8 g S3 >U2 M8[D] m8[ns] V8"
    return {
        **{code: base.astype(code) for code in codes.split()},
        "columns": np.asfortranarray(base),
        "text in columns": np.asfortranarray(base.astype("U2")),
        "backwards": base[::-1, :, 1:],
        "none": np.ones((0, 3)),
        "scalar": np.array(2.5),
        "records": records,
        "a/large one": np.arange(5 * MB, dtype=">u8"),
    }


def same_arrays(found, wanted):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        assert found[name].dtype.newbyteorder("=") == array.dtype.newbyteorder("="), name
        assert found[name].shape == array.shape and (found[name] == array).all(), name


def test_npy_both_ways(tmp_path):
    for name, array in arrays().items():
        np.save(path := tmp_path / "a.npy", array)
        same_arrays({name: (loaded := pq.load(path))}, {name: array})
        assert loaded.flags.writeable and loaded.flags.aligned
        pq.save(array, path)
        same_arrays({name: np.load(path, mmap_mode="r" if array.size else None)}, {name: array})


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_npz_both_ways(tmp_path, savez):
    for value in arrays(), {}:
        savez(path := tmp_path / "a.npz", **value)
        same_arrays(pq.load(path), value)
        pq.save(value, path)
        with np.load(path) as loaded:
            same_arrays(loaded, value)


def test_a_record_of_thousands_of_fields_has_a_longer_header(tmp_path):
    array = np.ones(2, [(f"field {number}", "u1") for number in range(5000)])
    pq.save(array, path := tmp_path / "a.npy")
    assert path.read_bytes()[6] == 2
    assert (np.load(path, max_header_size=MB) == array).all() and (pq.load(path) == array).all()


def test_a_header_of_python_2_is_read():
    text = b"{'descr': [(u'a', '<i2')], 'fortran_order': False, 'shape': (2L,), }\n"
    file = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text + b"\x01\x00\x02\x00"
    assert pq.load(io.BytesIO(file))["a"].tolist() == [1, 2]


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_objects_in_numpys_files_stay_inert(save):
    save(file := io.BytesIO(), np.array([1, zipfile.ZipInfo()]))
    loaded = pq.load(io.BytesIO(file.getvalue()), inert=True)
    one, info = loaded if save is np.save else loaded["arr_0"]
    assert one == 1 and info.name == "zipfile.ZipInfo"


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.npy.zst"])
def test_every_cut_is_an_error(tmp_path, name):
    pq.save(np.arange(3) if ".npy" in name else {"a": np.arange(3)}, tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    for length in range(len(whole)):
        with pytest.raises(pq.FileError):
            pq.load(io.BytesIO(whole[:length]))


def test_a_flipped_bit_in_an_npz_fails_its_checksum(tmp_path):
    pq.save({"a": np.zeros(1000)}, path := tmp_path / "a.npz")
    path.write_bytes(path.read_bytes().replace(bytes(1000), b"\x01" + bytes(999), 1))
    with pytest.raises(pq.FileError, match=r"a\.npy.*checksum"):
        pq.load(path)


def assert_is_refused(path, value, why):
    path.write_bytes(b"old")
    with pytest.raises(pq.FileError, match=f"{path.name}: .*{why}.*give a format"):
        pq.save(value, path)
    assert path.read_bytes() == b"old"
    pq.save(value, path, format="pickle")
    for load in pq.load, joblib.load:
        assert repr(load(path)) == repr(value)


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("a.npy", [1, 2], "not a plain array"),
        ("a.npy", np.array([None]), "holds objects"),
        ("a.npy", np.ma.masked_all(1), "not a plain array"),
        ("a.npz", np.ones(1), "not a dict"),
        ("a.npz.gz", {1: np.ones(1)}, "keys is not a string"),
        ("a.safetensors", {"step": 1}, '"step" is not'),
        ("a.safetensors", {"a": np.ones(1, "c16")}, "complex128"),
        ("a.parquet", [1], r"\.parquet files"),
        ("a.CSV.gz", [1], r"\.csv files"),
    ],
    ids=range(9),
)
def test_a_pickle_is_saved_under_another_formats_name_only_if_asked_for(tmp_path, name, value, why):
    assert_is_refused(tmp_path / name, value, why)


def test_a_tensor_whose_dtype_numpy_lacks_is_not_saved_as_npy(tmp_path):
    assert_is_refused(tmp_path / "a.npy", torch.ones(1, dtype=torch.bfloat16), "bfloat16")


def test_a_format_that_is_asked_for_and_cannot_hold_the_value_is_an_error(tmp_path):
    with pytest.raises(pq.FileError, match="not a plain array"):
        pq.save([1], tmp_path / "a.npy", format="npy")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.pkl.zst"])
def test_a_pickle_that_was_saved_under_such_a_name_still_loads(tmp_path, name):
    pq.save(value := {"a": np.arange(3)}, tmp_path / name, format="pickle", compression="none")
    same(pq.load(tmp_path / name), value)


def test_zstd_both_ways(tmp_path):
    import zstandard

    value, path = {"a": np.arange(MB) % 7}, tmp_path / "a.pkl.zst"
    for level in 1, 19:
        pq.save(value, path, level=level)
        with zstandard.open(path) as file:
            same(pickle.loads(file.read()), value)
    data, skipped = pickle.dumps(value), struct.pack("<II", 0x184D2A50, 4) + bytes(4)
    path.write_bytes(skipped + zstandard.compress(data[:99]) + zstandard.compress(data[99:]))
    same(pq.load(path), value)


def test_safetensors_metadata_both_ways(tmp_path):
    import safetensors.torch

    path, value, notes = tmp_path / "a.safetensors", {"a": torch.ones(2)}, {"é": '"7"', "b": ""}
    safetensors.torch.save_file(value, path, notes)
    assert pq.metadata_in(path) == pq.metadata_in(io.BytesIO(path.read_bytes())) == notes
    pq.save(value, path, metadata=notes)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == notes | {"format": "pt"}
    pq.save(value, packed := tmp_path / "a.safetensors.zst", metadata={"format": "flax"})
    assert pq.metadata_in(packed) == {"format": "flax"}
    with pytest.raises(pq.FileError, match="only safetensors"):
        pq.save(1, tmp_path / "a.pkl", metadata=notes)
    pq.save(1, tmp_path / "a.pkl")
    with pytest.raises(pq.FileError, match="not safetensors"):
        pq.metadata_in(tmp_path / "a.pkl")


def test_safetensors_of_half_bytes_both_ways(tmp_path):
    import safetensors.torch

    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch does not have it")
    raw, path = torch.arange(6, dtype=torch.uint8).reshape(2, 3), tmp_path / "a.safetensors"
    for save, load in (
        (safetensors.torch.save_file, pq.load),
        (pq.save, safetensors.torch.load_file),
    ):
        save({"a": raw.view(torch.float4_e2m1fn_x2)}, path)
        assert load(path)["a"].view(torch.uint8).equal(raw)


def test_a_field_of_subarrays_of_subarrays_loads():
    value = np.ones(2, [("a", np.dtype(("i4", (2,))), (3,)), ("b", "u1")])
    np.save(file := io.BytesIO(), value)
    loaded = pq.load(io.BytesIO(file.getvalue()))
    assert loaded["a"].shape == (2, 3, 2) and loaded.tobytes() == value.tobytes()


@pytest.mark.parametrize("save", [torch.save, lambda value, file: np.savez(file, **value)])
def test_damage_to_a_zips_directory_is_an_error_or_changes_nothing(save):
    save(value := {"first": torch.ones(2), "second": torch.zeros(3)}, file := io.BytesIO())
    whole, errors = file.getvalue(), 0
    for place in range(whole.index(b"PK\1\2"), len(whole)):
        for byte in 0, whole[place] ^ 1:
            try:
                loaded = pq.load(io.BytesIO(whole[:place] + bytes([byte]) + whole[place + 1 :]))
            except pq.FileError:
                errors += 1
            else:
                same({name: torch.as_tensor(it) for name, it in loaded.items()}, value)
    assert errors > 50


def test_a_stale_checksum_can_be_passed_over():
    torch.save(torch.zeros(1000, dtype=torch.uint8), file := io.BytesIO())
    changed = file.getvalue().replace(bytes(1000), b"\1" * 1000, 1)
    with pytest.raises(pq.FileError, match="checksum"):
        pq.load(io.BytesIO(changed))
    same(pq.load(io.BytesIO(changed), checksums=False), torch.load(io.BytesIO(changed)))
