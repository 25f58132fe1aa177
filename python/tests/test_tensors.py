"""torch tensors arrive as a plain pickle would give them, on both sides of the size threshold."""

import pickle

import numpy as np
import pytest
import torch
from common import MB, PATIENCE, finish, in_use, run_script, start, through

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Image(torch.Tensor):
    pass


def labelled(tensor):
    tensor.label = "cat"
    return tensor


FORMS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.permute(2, 0, 1),
    "channels last": lambda t: t[None].contiguous(memory_format=torch.channels_last),
    "offset": lambda t: t[1:],
    "expanded": lambda t: t[0].expand(5, -1, -1),
    "overlapping": lambda t: t.flatten().unfold(0, 4, 2),
    "0-d": lambda t: t[1, 1, 1],
    "empty": lambda t: t[:, :0],
    "conjugated": lambda t: torch.complex(t, t + 1).conj(),
    "needs gradients": lambda t: t.requires_grad_(),
    "not a leaf": lambda t: t.requires_grad_() * 2,
    "parameter": torch.nn.Parameter,
    "frozen parameter": lambda t: labelled(torch.nn.Parameter(t, requires_grad=False)),
    "attribute": labelled,
    "subclass": lambda t: labelled(t[1:].as_subclass(Image)),
    "quantized": lambda t: torch.quantize_per_tensor(t, 0.5, 3, torch.qint8),
    "quantized by channel": lambda t: torch.quantize_per_channel(
        t, torch.ones(len(t)), torch.zeros(len(t)).long(), 0, torch.quint8
    ),
    "sparse": lambda t: t.to_sparse(),
    "compressed": lambda t: t[1].to_sparse_csr(),
    "nested": lambda t: torch.nested.nested_tensor([t[0], t[1, :1]]),
    "meta": lambda t: t.to("meta"),
}
# A plain pickle sends the gaps as well, so these keep their values and not their strides.
WITH_GAPS = {
    "stepped": lambda t: t[::2, :, ::3],
    "stepped and transposed": lambda t: t.double()[:, 1:].permute(2, 1, 0),
    "negated": lambda t: torch.complex(t, t + 1).conj().imag,
    "stepped complex": lambda t: t.to(torch.complex128)[:, ::2].conj(),
}
DTYPES = ["bool", "uint8", "uint16", "int64", "float16", "bfloat16", "float8_e4m3fn", "complex64"]


def values(tensor):
    if tensor.is_meta:
        return tensor.shape
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    if tensor.is_quantized:
        return tensor.int_repr().tolist(), tensor.dequantize().tolist()
    return tensor.shape, tensor.detach().to_dense().resolve_conj().resolve_neg().tolist()


def describe(tensor):
    kind = type(tensor), tensor.dtype, tensor.layout, tensor.device, vars(tensor)
    bits = tensor.requires_grad, tensor.is_leaf, tensor.is_conj(), tensor.is_neg()
    return kind, bits, tensor._is_view(), values(tensor)


def cube(side):
    return (torch.arange(side**3) % 50).float().reshape(side, side, side).clone()


@pytest.mark.parametrize("side", [3, 40])
@pytest.mark.parametrize("form", FORMS | WITH_GAPS)
def test_a_tensor_equals_its_plain_pickle(form, side):
    tensor = (FORMS | WITH_GAPS)[form](cube(side))
    got, expected = through({"deep": [tensor]})["deep"][0], pickle.loads(pickle.dumps(tensor))
    assert describe(got) == describe(expected)
    if form in FORMS and got.layout is torch.strided and not got.is_nested:
        assert got.stride() == expected.stride()


@pytest.mark.parametrize("side", [3, 40])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kind_of_element_arrives(dtype, side):
    tensor = cube(side).to(getattr(torch, dtype))
    for sent in tensor, tensor[:, ::2]:
        got = through(sent)
        assert got.dtype == sent.dtype and got.tolist() == sent.tolist()


@pytest.mark.parametrize("size", [0, 10, MB])
def test_a_bare_storage_arrives_as_a_copy(size):
    storage = torch.ones(size, dtype=torch.uint8).untyped_storage()
    got = through(storage)
    assert torch.tensor([], dtype=torch.uint8).set_(got).sum() == size == len(got)
    assert not storage.is_shared()


@pytest.mark.parametrize("size", [8191, 8192])
def test_the_threshold_changes_neither_writability_nor_isolation(size):
    sent = torch.ones(size, dtype=torch.uint8)
    got = through(sent).add_(1)
    forwarded = through(got).add_(1)
    assert [t.unique().tolist() for t in (sent, got, forwarded)] == [[1], [2], [3]]
    assert not sent.is_shared()


@pytest.mark.parametrize("kind", [torch.Tensor, Image])
def test_only_the_view_is_copied_and_it_lies_in_the_arena(kind):
    before = in_use()
    got = through(torch.zeros(1000, 10_000).as_subclass(kind)[:, ::100])
    assert got.nbytes <= in_use() - before < got.nbytes + 1000


def test_a_forked_child_sends_without_torchs_thread_pool():
    queue, big = pq.Queue(), torch.rand(2000, 2000)
    big.exp().sum()  # The pool now has threads, which a forked child waits for in vain.
    finish(start(queue.put, [big, big[:, ::2]]))
    assert queue.get()[1].equal(big[:, ::2])


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_torchs_own_sharing_is_kept(strategy):
    there, back = pq.Queue(), pq.Queue()

    def share_and_check():
        torch.multiprocessing.set_sharing_strategy(strategy)
        tensor = torch.zeros(4, dtype=torch.complex64).share_memory_()
        there.put(tensor[1:].conj())
        back.get()
        assert tensor.tolist() == [0, -1j, -1j, -1j]

    child = start(share_and_check)
    there.get(timeout=PATIENCE).fill_(1j)
    back.put(None)
    finish(child)


def test_a_tensor_that_torch_shares_outlives_its_sender():
    queue = pq.Queue()
    finish(start(lambda: queue.put(torch.arange(3).share_memory_())))
    got = queue.get()
    assert got.is_shared() and got.tolist() == [0, 1, 2]


@pytest.mark.parametrize("shared", [False, True])
def test_a_tensor_on_a_mapped_file_is_copied(tmp_path, shared):
    (tmp_path / "data").write_bytes(bytes(range(9)))
    tensor = torch.from_file(str(tmp_path / "data"), shared, 9, dtype=torch.uint8)
    assert through(tensor).add_(1).tolist() == list(range(1, 10)) and tensor[0] == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_cuda_tensor_is_left_to_torchs_reducer():
    tensor, ctx = torch.zeros(3, device="cuda"), pq.get_context("spawn")
    finish(start(fill_on_gpu, tensor, ctx=ctx))
    assert tensor.tolist() == [1, 1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_cuda_tensor_in_a_job_or_a_result_is_a_copy():
    tensor = torch.zeros(3, device="cuda")
    with pq.Executor(1, pq.get_context("spawn")) as pool:
        results = list(pool.map(torch.Tensor.add_, [tensor] * 3, [1, 2, 3]))
    assert [it.tolist() for it in (tensor, *results)] == [[n] * 3 for n in range(4)]
    assert all(it.is_cuda for it in results)


def fill_on_gpu(tensor):
    tensor.fill_(1)
    torch.cuda.synchronize()


@pytest.mark.parametrize("kind", [torch.Tensor, np.ndarray])
def test_a_message_that_is_one_small_tensor_is_like_any_other(kind):
    queue, whole = pq.Queue(), torch.arange(150.0)
    views = (
        whole,
        whole[3:9],
        whole.view(10, 15),
        whole.view(10, 15).T,
        whole[:1],
        whole[0],
        whole > 4,
    )
    for view in views if kind is torch.Tensor else (it.numpy() for it in views):
        alone, (inside,) = through(view, queue), through([view], queue)
        assert (
            (alone.dtype, alone.shape) == (inside.dtype, inside.shape) == (view.dtype, view.shape)
        )
        assert alone.tolist() == inside.tolist() == view.tolist()
        alone[...] = 0
    assert whole.tolist() == list(range(150))
    queue.register(kind, lambda _: (str, ("reduced",)))
    assert through(view[:9] if kind is torch.Tensor else whole.numpy(), queue) == "reduced"


def test_another_thread_may_give_a_tensor_other_memory_while_it_is_read(tmp_path):
    code = """
        import itertools, threading, torch
        torch.set_num_threads(1)
        # From 32 MiB, memory that is freed is always unmapped.
        tensor, stop = torch.zeros(9 << 20), threading.Event()

        def replace():
            global number
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                tensor.data = torch.full(tensor.shape, float(number))

        def is_whole(it):
            return bool(it.min() == it.max())

        class Repeating(torch.utils.data.IterableDataset):
            def __iter__(self):
                last = number + 20
                while number < last:
                    yield tensor

        queue = pq.Queue()
        with pq.Executor(1, pq.get_context("fork")) as pool:
            assert pool.submit(is_whole, torch.ones(1)).result()
            (thread := threading.Thread(target=replace)).start()
            for message in [[tensor], [tensor, 1j]] * 4:
                queue.put(message)
                assert is_whole(queue.get()[0]) and pool.submit(is_whole, tensor).result()
            print({len(it) for it in pq.DataLoader(Repeating(), None)})
            stop.set()
    """
    assert run_script(tmp_path, code) == f"{{{9 << 20}}}\n"
