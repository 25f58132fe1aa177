"""torch's DataLoader, with our context as the only change."""

import collections
import multiprocessing
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from common import MB, descriptors, fork, in_use, ordered, run_script, through
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import collate_tensor_fn

import pickling_queue as pq

Pair = collections.namedtuple("Pair", "left right")


class Image(torch.Tensor):
    pass


def sample(index):
    image = torch.full((3, 20, 20), float(index))
    return {
        "image": image.permute(1, 2, 0) + torch.rand(()),
        "array": np.full(3000, index, "i2"),
        "nested": [Pair(index, torch.tensor(index % 2 == 0)), (0.5 * index, f"name {index}")],
        "subclass": image.as_subclass(Image),
        "mixed": image.double() if index % 2 else image.bfloat16(),
        "empty": torch.empty(0, 3),
    }


class Indexed(Dataset):
    def __init__(self, make=sample, length=22):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    def __iter__(self):
        # The workers run out at different times.
        return map(sample, range(5 + 6 * get_worker_info().id))


def with_views(samples):
    images = default_collate([one["image"] for one in samples])
    extra = torch.stack([one["subclass"] for one in samples])
    return images.permute(0, 3, 1, 2), images[:, 1:], images[0, 0], images.numpy(), extra


def plain(data):
    if isinstance(data, torch.Tensor | np.ndarray):
        return type(data), data.dtype, tuple(data.shape), data.tolist()
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    return (type(data), [*map(plain, data)]) if isinstance(data, list | tuple) else data


def loader(dataset, ctx=fork, batch_size=4, **options):
    return DataLoader(dataset, batch_size, num_workers=2, multiprocessing_context=ctx, **options)


def two_epochs(ctx, dataset, **options):
    torch.manual_seed(0)
    batches = loader(dataset, ctx, **options)
    return [[plain(batch) for batch in batches] for _ in range(2)]


CASES = {
    "shuffled": (Indexed(), {"shuffle": True}),
    "iterable": (Stream(), {}),
    "own collate_fn": (Indexed(), {"collate_fn": with_views}),
    "unbatched": (Indexed(), {"batch_size": None}),
}


@pytest.mark.parametrize("case", CASES)
def test_batches_equal_the_stock_loaders(case):
    dataset, options = CASES[case]
    assert two_epochs(fork, dataset, **options) == two_epochs("fork", dataset, **options)


@pytest.mark.parametrize("case", ["shuffled", "iterable"])
def test_persistent_workers_give_the_same_under_every_start_method(ctx, case):
    dataset, options = CASES[case]
    ours = two_epochs(ctx, dataset, persistent_workers=True, **options)
    assert ours == two_epochs("fork", dataset, persistent_workers=True, **options)


def big(index):
    return torch.full((MB // 4,), float(index))


def place_in_the_arena(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, offset = line.split()[:3]
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end and "pickling-queue (deleted)" in line:
            return int(offset, 16) + tensor.data_ptr() - start
    raise AssertionError("it is not in the arena")


@pytest.mark.parametrize("side", [2, 100])
def test_small_and_large_batches_have_the_stock_dtypes_and_strides(side):
    def make(index):
        clip = torch.full((3, 2, side, side), index)
        last = clip[:, 0, None].permute(1, 0, 2, 3).contiguous(memory_format=torch.channels_last)
        return clip.permute(3, 2, 1, 0), last, clip.double() if index % 2 else clip.float()

    def layouts(ctx):
        batches = loader(Indexed(make, 8), ctx)
        return [(it.dtype, it.stride(), it.sum().item()) for batch in batches for it in batch]

    assert layouts(fork) == layouts(multiprocessing.get_context("fork"))


def test_a_batch_is_stacked_in_the_arena_and_not_copied_again():
    def collate(samples):
        batch = default_collate(samples)
        return batch, place_in_the_arena(batch)

    batch, place = next(iter(loader(Indexed(big, 2), collate_fn=collate)))
    assert place_in_the_arena(batch) == place and not batch.is_shared()


def test_batches_are_the_loops_own_and_outlive_their_workers():
    before, kept = in_use(), []
    for _ in range(2):
        kept += [batch.mul_(2) for batch in loader(Indexed(big, 40))]
    through(kept[0]).zero_()
    assert torch.cat(kept)[:, -1].tolist() == [*range(0, 80, 2)] * 2
    kept.clear()
    assert in_use() == before


def test_epochs_leak_neither_descriptors_nor_memory():
    batches = loader(Indexed(big, 16))
    list(batches)
    before = in_use(), descriptors()
    for _ in range(10):
        assert len(list(batches)) == 4
    assert (in_use(), descriptors()) == before


def test_an_early_break_lets_the_workers_end_by_themselves(monkeypatch):
    # torch gives each five seconds, and then terminates it.
    before, terminated = in_use(), []
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", terminated.append)
    for _ in loader(Indexed(big, 1000), prefetch_factor=8):
        _ = None
        break
    assert not terminated and not multiprocessing.active_children() and in_use() == before


@pytest.mark.parametrize(
    ("fifth", "error", "words"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division by zero"),
        (threading.Lock, TypeError, r"as it sent a batch(.|\n)*_thread\.lock"),
    ],
)
def test_a_bad_fifth_sample_raises_in_the_loop_which_may_go_on(fifth, error, words):
    batches = iter(loader(Indexed(lambda n: fifth() if n == 4 else n, 7), batch_size=None))
    assert [next(batches) for _ in range(4)] == [0, 1, 2, 3]
    with pytest.raises(error, match=words):
        next(batches)
    assert list(batches) == [5, 6]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.zeros(3000 + n),
        lambda n: torch.zeros(3000, requires_grad=True),
        lambda n: torch.eye(3).to_sparse(),
    ],
)
def test_what_cannot_be_collated_gets_torchs_own_error(make):
    def last_line(ctx):
        batches = iter(loader(Indexed(make, 4), ctx))
        with pytest.raises(RuntimeError) as error:
            list(batches)
        # The error's traceback would leave that to the collector, and torch's queues would then
        # close their descriptors twice.
        batches._shutdown_workers()
        return str(error.value).splitlines()[-1]

    assert last_line(fork) == last_line("fork")


def test_a_workers_death_reaches_the_loop(tmp_path):
    code = """
        import os, signal, torch
        class Fatal(torch.utils.data.Dataset):
            def __getitem__(self, index):
                if index == 50:
                    os.kill(os.getpid(), signal.SIGKILL)
                return torch.zeros(1 << 16)
        options = dict(num_workers=2, multiprocessing_context=pq.get_context("fork"))
        try:
            for _ in torch.utils.data.DataLoader(Fatal(), sampler=range(99), **options):
                pass
        except RuntimeError as error:
            print(error)
    """
    assert "DataLoader worker (pid" in run_script(tmp_path, code)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="an older torch pins through torch.cuda")
def test_another_thread_may_read_and_free_the_batches(monkeypatch):
    # torch's real pin-memory thread, with a plain copy in place of a pinned one if need be.
    if not torch.accelerator.is_available():
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor.clone())
    before, batches = in_use(), iter(loader(Indexed(big, 1000), pin_memory=True))
    thread = batches._pin_memory_thread
    assert [next(batches)[0, 0].item() for _ in range(10)] == [*range(0, 40, 4)]
    del batches
    assert not thread.is_alive() and in_use() == before


class Holds(Dataset):
    def __init__(self):
        self.table, self.epoch = np.zeros(8 * MB, "f4"), pq.share(torch.zeros(()))
        self.paths, self.transform = pq.SharedList("ab"), lambda text: text.upper()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.table[0] += 1
        seen = self.table.sum().item(), self.epoch.item()
        return self.transform(self.paths[index]), *seen


def test_a_dataset_keeps_its_sharing_and_its_isolation_at_the_cost_of_one_copy(ctx):
    dataset = Holds()
    before, batches = in_use(), loader(dataset, ctx, None, persistent_workers=True)
    assert list(batches) == [["A", 1, 0], ["B", 1, 0]]
    dataset.epoch += 1
    assert list(batches) == [["A", 2, 1], ["B", 2, 1]] and not dataset.table.any()
    assert in_use() < before + 1.1 * dataset.table.nbytes


INSTALLED = """
    import multiprocessing, torch
    from torch.utils.data import DataLoader

    class Own(multiprocessing.context.ForkContext):
        pass

    def describe(loader):
        batches = iter(loader)
        queue = getattr(batches, "_worker_result_queue", None)
        method = batches._workers[0]._start_method if queue else None
        print(isinstance(queue, pq.Queue), method, [int(batch) for batch in batches])

    if __name__ == "__main__":
        multiprocessing.set_start_method("fork")
        early = DataLoader(range(2), num_workers=1)
        describe(early)
        pq.install()
        pq.install()
        describe(early)
        assert early.multiprocessing_context is None
        for ctx in "spawn", torch.multiprocessing.get_context(), Own():
            describe(DataLoader(range(2), num_workers=1, multiprocessing_context=ctx))
        describe(DataLoader(range(2)))
"""


def test_install_takes_over_default_and_named_start_methods_only(tmp_path):
    expected = ["False None", "True fork", "True spawn", "True fork", "False fork", "False None"]
    assert run_script(tmp_path, INSTALLED).splitlines() == [f"{line} [0, 1]" for line in expected]


def test_a_collate_function_that_asks_torch_for_shared_storage_gets_zeros_in_the_arena():
    def pad(samples):
        storage = samples[0]._typed_storage()._new_shared(len(samples) * 5000)
        batch = samples[0].new(storage).resize_(len(samples), 5000)
        batch[:, :4000] = torch.stack(samples)
        return batch, place_in_the_arena(batch), collate_tensor_fn([torch.ones(2)] * 2)

    in_use()  # It makes the arena, which has a descriptor.
    before, kept = descriptors(), []
    for batch, place, small in loader(
        Indexed(lambda n: torch.full([4000], n + 1), 200), collate_fn=pad
    ):
        assert place_in_the_arena(batch) == place and not batch[:, 4000:].any() and small.all()
        kept += [batch, small] if len(kept) < 40 else []
        batch.fill_(-1)
    assert descriptors() == before


class Windows(Dataset):
    def __init__(self):
        series, self.visits, self.epoch = torch.arange(float(MB)), torch.zeros(2), torch.zeros(())
        self.windows = [series[start : start + 16_000] for start in range(1, MB - 16_000, 1000)]
        self.others = series.view(torch.int16)[3::7], series.view(-1, 4).T, series.numpy()[:9]
        self.labels = [torch.tensor(n) for n in range(3000)]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.visits[index] += 1
        firsts = [window[0].item() for window in self.windows]
        others = [other.flatten()[:3].tolist() for other in self.others]
        return firsts, others, int(sum(self.labels) + self.epoch)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_datasets_tensors_are_shared_with_the_workers_as_in_the_stock_context(method):
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this torch can share a storage only through a descriptor of its own")
    dataset, before = Windows(), in_use()
    batches = loader(dataset, pq.get_context(method), None, persistent_workers=True)
    list(batches)
    dataset.epoch += 1
    dataset.windows[0][1000] = -1
    got = list(batches)
    assert in_use() - before < 5 * MB and dataset.visits.tolist() == [2, 2] and got[0][0][1] == -1
    assert got == [list(dataset[index]) for index in range(2)]


@pytest.fixture
def room_for():
    limit = pq.Queue().stats().bytes_limit
    yield lambda megabytes: pq.set_memory_limit(in_use() + int(megabytes * MB))
    pq.set_memory_limit(limit)


def slow_at_times(index):
    time.sleep(0.1 if index % 40 == 0 else 0)
    return big(index), np.full(MB // 4, index, "f4")


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("collate_fn", [default_collate, list])
def test_at_the_limit_workers_wait_and_later_batches_cannot_shut_out_the_next(
    room_for, collate_fn, in_order
):
    room_for(2.6 * 8)
    options = {"collate_fn": collate_fn, "persistent_workers": True, **ordered(in_order)}
    batches = DataLoader(
        Indexed(slow_at_times, 100), 4, num_workers=4, multiprocessing_context=fork, **options
    )
    for _ in range(2):
        seen = []
        for batch in batches:
            time.sleep(0.005)
            tensors, arrays = zip(*batch, strict=True) if collate_fn is list else batch
            assert [one[0] for one in tensors] == [one[-1] for one in arrays]
            seen += [int(one[0]) for one in tensors]
        assert (seen if in_order else sorted(seen)) == list(range(100))


@pytest.mark.parametrize("megabytes", [3, 20])
def test_at_the_limit_the_epoch_fails_if_no_wait_could_help(room_for, megabytes):
    room_for(megabytes)
    with pytest.raises(pq.SharedMemoryError, match=r"cannot allocate 4\.0 MiB"):
        list(loader(Indexed(big, 100)))


def test_workers_that_wait_for_room_end_with_their_loader(room_for, monkeypatch):
    terminated = []
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", terminated.append)
    room_for(10)
    batches = iter(loader(Indexed(big, 100)))
    next(batches)
    time.sleep(0.2)
    del batches
    assert not terminated and not multiprocessing.active_children()


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_install_reaches_torchdata_whose_errors_come_through_whole(tmp_path, is_imported_first):
    code = f"""
        import threading
        {"import torchdata.stateful_dataloader" if is_imported_first else ""}
        pq.install()
        from torchdata.stateful_dataloader import StatefulDataLoader

        class Numbers:
            def __len__(self):
                return 6
            def __getitem__(self, index):
                return threading.Lock() if index == 4 else index

        class Unsaved(Numbers):
            def state_dict(self):
                return {{"numbers": (number for number in range(3))}}
            def load_state_dict(self, state):
                pass

        def make(kind):
            return StatefulDataLoader(kind(), None, num_workers=2, multiprocessing_context="fork")

        first, second = make(Numbers), make(Numbers)
        batches = iter(first)
        print(type(batches._worker_result_queue) is pq.Queue, next(batches), next(batches))
        second.load_state_dict(first.state_dict())
        for loader in second, make(Unsaved):
            try:
                for number in loader:
                    print(number)
            except TypeError as error:
                # From Python 3.14, pickle's notes follow the message.
                print([it for it in str(error).splitlines() if it.startswith("TypeError")][-1])
    """
    assert run_script(tmp_path, code).splitlines() == [
        *["True 0 1", "2", "3"],
        *(f"TypeError: cannot pickle '{it}' object" for it in ("_thread.lock", "generator")),
    ]


def test_it_works_in_a_worker_of_joblibs(tmp_path):
    code = """
        from joblib import Parallel, delayed

        def trial(installs):
            from torch.utils.data import DataLoader
            ctx = pq.install() if installs else pq.get_context()
            batches = iter(DataLoader([7], num_workers=1, multiprocessing_context=ctx))
            return type(batches._worker_result_queue) is pq.Queue, int(next(batches))

        print(Parallel(2)(delayed(trial)(installs) for installs in (False, True)))
    """
    assert run_script(tmp_path, code) == "[(True, 7), (True, 7)]\n"


def test_the_log_says_that_the_context_took_effect(caplog):
    with caplog.at_level("INFO", "pickling_queue"):
        for ctx in fork, "fork":
            list(loader(range(2), ctx))
    assert ["starts 2 workers" in message for message in caplog.messages] == [True]


def test_a_torch_whose_workers_have_changed_gets_one_warning_and_still_works(tmp_path):
    code = """
        import functools, warnings
        from torch.utils.data import DataLoader, _utils

        known = _utils.worker._worker_loop
        _utils.worker._worker_loop = functools.wraps(known)(lambda *args: known(*args))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ctx = pq.get_context("fork")
            loader = DataLoader(range(2), num_workers=2, multiprocessing_context=ctx)
            print([int(batch) for _ in range(2) for batch in loader])
        print(sum("does not know this release" in str(it.message) for it in caught))
    """
    assert run_script(tmp_path, code) == "[0, 1, 0, 1]\n1\n"
