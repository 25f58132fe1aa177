"""Saving and loading, against real torch, joblib and SciPy."""

import collections
import dataclasses
import datetime
import gzip
import io
import os
import pickle
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import zoneinfo

import joblib
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from common import MB, finish, in_use, kill, run, run_script, start, through, torch

import pickling_queue as pq

COMPRESSORS = "zlib", "gzip", "bz2", "xz", "lzma", "lz4"
PICKLING = "pickle", "torch", "joblib", "torch-tar"


@dataclasses.dataclass
class Config:
    rate: float


class Command:
    def __init__(self, line):
        self.line = line

    def __reduce__(self):
        return os.system, (self.line,)


def torch_save(value, path):
    torch.save(value, path)


def same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        same(list(found.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            same(*pair)
    elif hasattr(wanted, "requires_grad"):
        assert found.requires_grad == wanted.requires_grad
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    elif isinstance(wanted, np.ndarray):
        assert found.dtype.newbyteorder("=") == wanted.dtype.newbyteorder("=")
        assert found.shape == wanted.shape and found.tolist() == wanted.tolist()
    else:
        assert found == wanted


def tensors():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    return {
        "base": base,
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "transposed": base.transpose(1, 3),
        "offset": base[1, 1:],
        "expanded": torch.arange(3).expand(4, 3),
        "parameter": torch.nn.Parameter(torch.rand(3)),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5),
        "large": torch.rand(MB),
        "dtypes": [base.to(t) for t in (torch.bool, torch.half, torch.bfloat16, torch.int8)],
    }


def arrays():
    base = np.arange(24.0).reshape(2, 3, 4)
    return {
        "layouts": [base, base.T, base[:, ::-1, 1:], base.transpose(1, 0, 2), base[:0]],
        "dtypes": [base.astype(code) for code in (">i4", "?", "f2", "c16", "U3", "M8[s]", "O")],
        "records": np.array([(1, b"a")], [("x", ">f4"), ("y", "S2")]),
        "matrix": np.eye(2).view(np.matrix),
        "scalars": [np.float32(1.5), np.int64(7), np.bool_(True), np.array(3)],
        "large": np.random.default_rng(0).random(MB),
    }


def is_tied(loaded):
    loaded["base"][1, 1, 0, 0] = -1
    return loaded["offset"][0, 0, 0] == loaded["transposed"][1, 0, 0, 1] == -1


@pytest.mark.parametrize("protocol", range(6))
def test_standard_types_keep_their_order_names_and_state(protocol):
    config = Config(0.1)
    plain = [
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        2**64 - 1,
        {b"\xff", 1.5},
    ]
    data = pickle.dumps([plain, config, config], protocol)
    loaded, first, second = pq.load(io.BytesIO(data), inert=True)
    same(loaded, plain)
    assert first is second and isinstance(first, pq.Unknown)
    assert (first.name, first.args, first.state) == ("test_files.Config", (), {"rate": 0.1})
    for options in {"allow": [Config]}, {"allow": ["test_files.Config"]}, {"trusted": True}:
        assert pq.load(io.BytesIO(data), **options)[1] == config


@pytest.mark.parametrize("dump", [torch_save, joblib.dump, pq.save])
def test_no_code_runs(tmp_path, dump):
    dump(np.array([Command(f"touch {tmp_path}/ran")]), tmp_path / "file")
    with pytest.raises(pq.FileError, match=r"posix\.system"):
        pq.load(tmp_path / "file")
    [command] = pq.load(tmp_path / "file", inert=True)
    assert command.name == "posix.system" and os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("format", PICKLING)
def test_cycles_and_many_references_stay_shared(tmp_path, format):
    value = [list(range(100_000))] * 10_000
    value.append(value)
    pq.save(value, tmp_path / "a", format=format)
    loaded = pq.load(tmp_path / "a")
    assert loaded[-1] is loaded and loaded[0] is loaded[-2] and loaded[0] == value[0]


@pytest.mark.parametrize("how", ["zip", "legacy", "pickle"])
def test_what_torch_saved_loads(tmp_path, how):
    path, value = tmp_path / "weights", tensors()
    if how == "pickle":
        path.write_bytes(pickle.dumps(value))
    else:
        torch.save(value, path, _use_new_zipfile_serialization=how == "zip")
    same(pq.load(path), value)
    same(pq.load(io.BytesIO(gzip.compress(path.read_bytes(), 1))), value)
    as_numpy = pq.load(path, tensors="numpy")
    same(as_numpy["transposed"], value["transposed"].numpy())
    assert how == "pickle" or (is_tied(pq.load(path)) and is_tied(as_numpy))


def test_torch_loads_what_we_saved_with_each_storage_once(tmp_path):
    value = tensors()
    value["again"] = value["large"][1:]
    pq.save(value, tmp_path / "a.pt")
    for load in torch.load, pq.load, lambda path: torch.load(path, mmap=True):
        same(load(tmp_path / "a.pt"), value)
        assert is_tied(load(tmp_path / "a.pt"))
    assert (tmp_path / "a.pt").stat().st_size < 5 * MB


def test_torch_loads_a_checkpoint_named_tar_and_the_real_tar(tmp_path):
    value = tensors()
    pq.save(value, tmp_path / "a.tar")
    same(torch.load(tmp_path / "a.tar", weights_only=True), value)
    pq.save(value, tmp_path / "a.tar", format="torch-tar")
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert sorted(archive.getnames()) == ["pickle", "storages", "sys_info", "tensors"]
    for loaded in torch.load(tmp_path / "a.tar", weights_only=False), pq.load(tmp_path / "a.tar"):
        same(loaded, value)
        assert is_tied(loaded)


def test_a_whole_checkpoint_under_an_odd_extension(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimiser = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimiser.step()
    value = {
        "model": model.state_dict(),
        "optimiser": optimiser.state_dict(),
        "more": [torch.tensor([True]), np.float64(0.5), torch.half, torch.Size([2]), np.arange(3)],
    }
    torch.save(value, tmp_path / "last.mat")
    loaded = pq.load(tmp_path / "last.mat")
    same(loaded, value)
    assert loaded["model"]._metadata == value["model"]._metadata

    pq.save(model, tmp_path / "whole.pt")
    assert (
        pq.load(tmp_path / "whole.pt", inert=True).name == "torch.nn.modules.container.Sequential"
    )
    same(pq.load(tmp_path / "whole.pt", trusted=True).state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dump", [torch_save, pq.save])
def test_bare_storages_and_unusual_tensors(tmp_path, dump):
    dense = torch.eye(3)
    unusual = [dense.to_sparse(), dense.to(torch.complex64).conj()]
    # torch 2.3 has this dtype, but cannot save it.
    if dump is pq.save or torch.__version__ >= "2.4":
        unusual.append(dense.to(torch.uint16))
    dump([torch.arange(3.0).storage(), unusual], tmp_path / "a.pt")
    storage, loaded = pq.load(tmp_path / "a.pt")
    assert storage.tolist() == [0, 1, 2]
    same(loaded, unusual)


@pytest.mark.parametrize("level", [1, 9])
@pytest.mark.parametrize("compressor", ["none", *COMPRESSORS])
def test_joblib_both_ways(tmp_path, compressor, level):
    if compressor == "lz4":
        import lz4  # noqa: F401 (joblib would report its absence as a ValueError)
    path, value = tmp_path / "a.joblib", arrays()
    value["large"] = np.arange(MB) % 1000
    joblib.dump(value, path, compress=0 if compressor == "none" else (compressor, level))
    same(pq.load(path), value)
    pq.save(value, path, compression=compressor, level=level)
    same(joblib.load(path), value)
    same(pq.load(path), value)


def test_joblib_can_map_our_arrays(tmp_path):
    pq.save(["odd", np.arange(9.0)], tmp_path / "a.joblib")
    mapped = joblib.load(tmp_path / "a.joblib", mmap_mode="r")[1]
    assert isinstance(mapped, np.memmap) and mapped.flags.aligned and mapped.sum() == 36


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_pickles_both_ways(protocol):
    value, stream = arrays(), io.BytesIO()
    same(pq.load(io.BytesIO(pickle.dumps(value, protocol))), value)
    pq.save([value, tensors()["offset"]], stream, protocol=protocol)
    assert stream.getvalue()[1] == protocol
    same(pickle.loads(stream.getvalue()), [value, tensors()["offset"]])


def test_reducers_and_the_choice_of_tensors(tmp_path):
    reducers = {Config: lambda config: (float, (config.rate,))}
    pq.save([Config(0.5), np.arange(3)], tmp_path / "a.pkl", reducers=reducers)
    same(pq.load(tmp_path / "a.pkl", tensors="torch"), [0.5, torch.arange(3)])


@pytest.mark.parametrize("name", ["a.pkl", "a.pt", "a.joblib", "a.pt.gz"])
def test_what_is_loaded_lies_in_the_arena_only_if_it_is_to_be_shared(tmp_path, name):
    pq.save(np.ones(MB) if name == "a.joblib" else torch.ones(2 * MB), tmp_path / name)
    queue, before = pq.Queue(), in_use()
    loaded = pq.load(tmp_path / name)
    assert in_use() == before
    received = through(loaded, queue)
    received[0] = 5
    assert loaded[0] == 1
    del loaded, received

    loaded = pq.load(tmp_path / name, share=True)
    received = through(loaded, queue)
    received[0] = 5
    assert loaded[0] == 5 and in_use() - before < 12 * MB


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("format", PICKLING)
def test_large_things_keep_their_types_and_ties(tmp_path, format, share):
    base = torch.zeros(MB)
    value = [base, base[5:], b"x" * MB, bytearray(MB), np.full(MB, "ab")]
    pq.save(value, tmp_path / "a", format=format)
    loaded = pq.load(tmp_path / "a", share=share)
    same(loaded, value)
    loaded[0][5] = 1
    assert loaded[1][0] == 1 and loaded[4].flags.writeable


@pytest.mark.parametrize("options", [{"format": "4"}, {}, {"do_compression": True}])
def test_what_scipy_saved_for_matlab(tmp_path, options):
    sparse = scipy.sparse.csc_matrix(np.triu(np.ones((3, 4))))
    value = {"real": np.arange(6.0).reshape(2, 3), "complex": np.array([[1 + 2j]]), "text": "hello"}
    if "format" not in options:
        value |= {"mask": np.array([[True, False]]), "struct": {"a": np.ones((1, 2), "i2")}}
    scipy.io.savemat(tmp_path / "a.mat", value | {"sparse": sparse}, **options)
    loaded = pq.load(tmp_path / "a.mat")
    same(loaded.pop("sparse").toarray(), sparse.toarray())
    same(loaded, value)


def matlab(*variables):
    return io.BytesIO(b"MATLAB".ljust(124) + b"\0\1IM" + b"".join(variables))


def element(kind, data):
    return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)


def matrix(kind, shape, name, *parts):
    head = element(6, struct.pack("<II", kind, 0)), element(5, np.int32(shape).tobytes())
    return element(14, b"".join([*head, element(1, name), *parts]))


def characters(name, units):
    return matrix(4, units.shape, name, element(4, units.tobytes("F")))


def units_of(*rows):
    return np.array([np.frombuffer(row.encode("utf-16-le", "surrogatepass"), "u2") for row in rows])


def test_matlab_names_that_repeat_lose_nothing():
    names = element(5, struct.pack("<i", 4)), element(1, b"a\0\0\0_1_aa\0\0\0a\0\0\0")
    fields = (characters(b"", units_of(text)) for text in "wxyz")
    file = matlab(matrix(2, (1, 1), b"s", *names, *fields), characters(b"s", units_of("t")))
    assert pq.load(file) == {"s": {"a": "w", "_1_a": "x", "_2_a": "y", "_3_a": "z"}, "_1_s": "t"}


def test_matlab_text_outside_the_basic_plane_stays_whole(tmp_path):
    pages = np.stack([units_of("a😀", "😁b"), units_of("cde", "𝄞f")], axis=2)
    loaded = pq.load(matlab(characters(b"pages", pages), characters(b"cut", units_of("a\ud83d"))))
    assert loaded == {"pages": [["a😀", "cde"], ["😁b", "𝄞f"]], "cut": "a\ud83d"}
    scipy.io.savemat(tmp_path / "a.mat", {"rows": np.array(rows := [["a😀", "bc"], ["😁d", "ef"]])})
    assert pq.load(tmp_path / "a.mat") == {"rows": rows}


def test_matlab_text_that_does_not_decode_is_an_error():
    with pytest.raises(pq.FileError, match="UTF-8"):
        pq.load(matlab(matrix(4, (1, 2), b"a", element(16, b"a\xff"))))


class Zone(datetime.tzinfo):
    class Inner:
        pass


@pytest.mark.parametrize("protocol", range(6))
def test_any_time_zone_and_a_nested_class_load(protocol):
    paris = datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    data = pickle.dumps([paris, datetime.time(1, tzinfo=Zone()), Zone.Inner()], protocol)
    real, inert, inner = pq.load(io.BytesIO(data), inert=True)
    assert real == paris and real.tzinfo is paris.tzinfo and inner.name == "test_files.Zone.Inner"
    assert inert.name == "datetime.time" and inert.args[1].name == "test_files.Zone"
    _, time, inner = pq.load(io.BytesIO(data), allow=[Zone, Zone.Inner])
    assert time.hour == 1 and type(time.tzinfo) is Zone and type(inner) is Zone.Inner


def nested_lists(depth):
    return b"]" * depth + b"a" * (depth - 1) + b"."


@pytest.mark.parametrize("start", [b"\x80\x04", b"I0\n0"])
def test_nesting_has_a_limit_that_can_be_raised(start):
    for depth, options in (20_000, {}), (30_000, {"max_depth": 30_000}), (5, {"max_depth": 5}):
        value, levels = pq.load(io.BytesIO(start + nested_lists(depth)), **options), 1
        while value:
            value, levels = value[0], levels + 1
        assert levels == depth
        with pytest.raises(pq.FileError, match=f"{depth} levels; raise max_depth"):
            pq.load(io.BytesIO(start + nested_lists(depth + 1)), **options)


@pytest.mark.parametrize("format", PICKLING)
def test_a_long_chain_of_objects_is_saved_and_loaded(tmp_path, format):
    code = """
        import sys, types, torch
        sys.setrecursionlimit(20_000)
        chain = torch.ones(2)
        for _ in range(350 if sys.version_info[:2] == (3, 12) else 1000):
            chain = types.SimpleNamespace(rest=chain)
        pq.save(chain, sys.argv[1], format=sys.argv[2])
        loaded = pq.load(sys.argv[1])
        assert pq.fingerprint(loaded) == pq.fingerprint(chain) != pq.fingerprint(chain.rest)
    """
    assert run_script(tmp_path, code, tmp_path / "a", format) == ""


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", ["cpu_tensor", "numpy"])
def test_tensors_that_were_saved_on_xla_load_on_the_cpu(tmp_path, dtype, form):
    dtype = getattr(torch, dtype)
    tensor, rest = torch.tensor([[1.5, -2], [3, 1e30]]).to(dtype).T, (dtype, "xla:0", True)
    if (rebuild := getattr(torch._utils, f"_rebuild_device_tensor_from_{form}", None)) is None:
        pytest.skip("this torch does not have it")
    data = tensor.float().numpy() if form == "numpy" else tensor
    torch.save(Reduced(rebuild, (data, *rest)), tmp_path / "a.pt")
    same(pq.load(tmp_path / "a.pt"), tensor.requires_grad_())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["bcomplex32", "float8_e5m3fnu", "float4_e2m1fn_x2", "uint4", "int1"]
)
def test_torchs_newest_dtypes_are_saved_and_loaded(tmp_path, name):
    if not hasattr(torch, name):
        pytest.skip("this torch does not have it")
    raw = torch.arange(8, dtype=torch.uint8)
    storage, dtype = raw.untyped_storage(), getattr(torch, name)
    layout = 0, (8 // dtype.itemsize,), (1,), False, {}
    torch.save(
        Reduced(torch._utils._rebuild_tensor_v3, (storage, *layout, dtype)), tmp_path / "a.pt"
    )
    loaded = pq.load(tmp_path / "a.pt")
    assert loaded.dtype is dtype and loaded.view(torch.uint8).equal(raw)


def test_torchs_version_is_loaded_and_saved_again(tmp_path):
    torch.save({"version": torch.__version__}, path := tmp_path / "a.pt")
    pq.save(pq.load(path), path)
    for loaded in pq.load(path), torch.load(path, weights_only=False):
        assert loaded["version"] == torch.__version__ and loaded["version"] > "2.2"
    assert type(pq.load(path, tensors="numpy")["version"]) is str


@pytest.mark.filterwarnings("ignore")
def test_quantised_nested_and_meta_tensors_and_attributes_load(tmp_path):
    rows, scales = torch.arange(6.0).reshape(2, 3), torch.tensor([0.5, 1.0])
    tagged, parameter = rows.clone(), torch.nn.Parameter(rows)
    tagged.tag = parameter.tag = "a"
    value = [
        torch.quantize_per_tensor(rows, 0.5, 1, torch.quint8),
        torch.quantize_per_channel(rows, scales, torch.tensor([0, 1]), 0, torch.qint8),
        rows.to_sparse_csr(),
        tagged,
        parameter,
    ]
    torch.save(
        [value, torch.nested.nested_tensor([rows, rows[1:]]), rows.to("meta")], tmp_path / "a"
    )
    loaded, nested, meta = pq.load(tmp_path / "a")
    same(loaded, value)
    same(nested.unbind(), (rows, rows[1:]))
    assert loaded[3].tag == loaded[4].tag == "a" and meta.is_meta and meta.shape == (2, 3)


def save_forever(path, saved, kind):
    for number in range(1, 1 << 30):
        pq.save(kind(np.full(MB, number)), path)
        saved.put(number)


@pytest.mark.parametrize("name", ["a.pt", "a.joblib"])
def test_a_killed_save_leaves_a_whole_file(tmp_path, name):
    kind = torch.from_numpy if name == "a.pt" else np.asarray
    for turn in range(20):
        saved = pq.Queue()
        saver = start(save_forever, tmp_path / name, saved, kind)
        saved.get()
        np.ones(turn * 100_000).sum()
        kill(saver)
        loaded = pq.load(tmp_path / name, tensors="numpy")
        assert loaded.shape == (MB,) and loaded.min() == loaded.max() > 0


def test_failures_name_the_file_and_leave_the_old_one(tmp_path):
    path = tmp_path / "a.pt"
    with pytest.raises(FileNotFoundError, match=r"a\.pt"):
        pq.load(path)
    pq.save(torch.ones(1000), path)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pq.save(lambda: 0, path)
    with pytest.raises(ValueError, match="level"):
        pq.save(1, path, compression="gzip", level=99)
    assert os.listdir(tmp_path) == ["a.pt"] and pq.load(path).sum() == 1000
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(pq.FileError, match=r"a\.pt: .*(cut short|damaged)"):
        pq.load(path)
    pq.save(np.zeros(MB), path := tmp_path / "a.gz")
    with pytest.raises(pq.FileError, match=r"a\.gz: .*max_size"):
        pq.load(path, max_size=MB)


def test_tensors_load_as_arrays_without_importing_torch(tmp_path):
    torch.save(torch.nn.Linear(2, 3).state_dict(), tmp_path / "a.pt")
    code = """
        import sys
        print(pq.load(sys.argv[1], tensors="numpy")["weight"].shape, "torch" in sys.modules)
    """
    assert run_script(tmp_path, code, tmp_path / "a.pt") == "(3, 2) False\n"


@pytest.mark.parametrize(
    "name", ["a.pt", *(f"a.joblib.{it}" for it in ("z", "gz", "bz2", "xz", "lz4"))]
)
def test_a_file_loads_though_its_array_changed_while_it_was_saved(tmp_path, name):
    array, done = np.zeros(5 * MB // 8, "i8"), threading.Event()

    def change():
        while not done.is_set():
            array.__iadd__(1)

    (thread := threading.Thread(target=change)).start()
    try:
        for _ in range(3):
            before = array[-1]
            pq.save(
                array if "joblib" in name else torch.from_numpy(array), tmp_path / name, level=1
            )
            assert pq.load(tmp_path / name).min() >= before
    finally:
        done.set()
        thread.join()


def test_a_save_goes_to_an_open_descriptors_file(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as unnamed, open(tmp_path / "named", "w+b") as named:
        for file in unnamed, named:
            os.pwrite(file.fileno(), bytes(100), 0)
            pq.save([1, 2], f"/dev/fd/{file.fileno()}", sync=True)
            assert pq.load(file) == [1, 2]
    assert os.listdir(tmp_path) == ["named"]


NOBODY, OTHER = 65534, 4242
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def save_as_nobody(folder):
    os.chdir(folder)
    os.setgroups([OTHER])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    pq.save("new", "file")


@as_root
def test_a_save_keeps_the_owner_the_group_and_the_attributes(tmp_path):
    pq.save(1, path := tmp_path / "file")
    os.chown(path, NOBODY, OTHER)
    os.setxattr(path, "user.tag", b"1")
    path.chmod(0o6750)
    pq.save(2, path)
    found = path.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o7777) == (NOBODY, OTHER, 0o6750)
    assert os.getxattr(path, "user.tag") == b"1" and pq.load(path) == 2


@as_root
@pytest.mark.parametrize(("mode", "owner"), [(0o777, NOBODY), (0o555, 0), (0o1777, 0)])
def test_another_users_file_is_saved_over_in_any_folder_and_loses_setuid(mode, owner):
    with tempfile.TemporaryDirectory() as folder:
        pq.save("a longer, older value", path := f"{folder}/file")
        os.chown(path, 0, OTHER)
        os.chmod(path, 0o4660)
        os.chmod(folder, mode)
        finish(start(save_as_nobody, folder))
        found = os.stat(path)
        assert (found.st_uid, found.st_gid, found.st_mode & 0o7777) == (owner, OTHER, 0o660)
        assert pq.load(path) == "new" and os.listdir(folder) == ["file"]


def test_a_save_goes_to_a_file_that_is_a_mount_point(tmp_path):
    apart = "unshare", "--map-root-user", "--mount"
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this process may not have mounts of its own")
    for name in "outside", "inside":
        pq.save("a longer, older value", tmp_path / name)
    save = f"{sys.executable} -c 'import pickling_queue as pq; pq.save(2, \"inside\")'"
    run(*apart, "sh", "-c", f"mount --bind outside inside && {save}", cwd=tmp_path)
    assert pq.load(tmp_path / "outside") == 2 and len(os.listdir(tmp_path)) == 2


SAVE_TOO_MUCH = """
import errno, sys, pytest, pickling_queue as pq
pq.save("old", sys.argv[1])
with pytest.raises(OSError) as caught:
    pq.save(bytes(1 << 20), sys.argv[1])
assert caught.value.errno == errno.ENOSPC and pq.load(sys.argv[1]) == "old"
"""


@pytest.mark.parametrize("how", ["a descriptor", "a mount"])
def test_a_save_in_place_that_has_no_room_keeps_the_old_file(tmp_path, how):
    apart = "unshare", "--map-root-user", "--mount"
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this process may not have mounts of its own")
    (tmp_path / "save.py").write_text(SAVE_TOO_MUCH)
    target = "/dev/fd/3 3<>small/a" if how == "a descriptor" else "a"
    steps = (
        "mkdir small && mount -t tmpfs -o size=256k none small && touch a small/a",
        f"mount --bind small/a a && {sys.executable} save.py {target}",
    )
    run(*apart, "sh", "-c", " && ".join(steps), cwd=tmp_path)
