"""`pq.cached`: the same samples as without it, kept once, or else an error."""

import copy
import gc
import multiprocessing
import os
import pickle
import random
import signal
import uuid

import numpy as np
import pytest
import torch
from common import MB, descriptors, finish, in_use, run_script, start, through
from PIL import Image

import pickling_queue as pq


class Arrays(torch.utils.data.Dataset):
    classes = "cat", "dog"

    def __init__(self, count, size=10_000):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(self.size, range(self.count)[index], "f4"), index


def jitter(sample):
    image, label = sample
    image += torch.rand(1).item()
    return image, label


class Jittered(Arrays):
    def __getitem__(self, index):
        return jitter(super().__getitem__(index))


def epochs(kind, dataset, **options):
    torch.manual_seed(0)
    loader = kind(dataset, 4, shuffle=True, **options)
    return [[part.tolist() for part in batch] for _ in range(3) for batch in loader]


@pytest.mark.parametrize("kind", ["ours", "stock", "stock in our context"])
def test_a_loader_gives_the_batches_that_it_gives_with_no_cache(ctx, kind):
    loader = pq.DataLoader if kind == "ours" else torch.utils.data.DataLoader
    context = ctx.get_start_method() if kind == "stock" else ctx
    options = {"num_workers": 1, "persistent_workers": ctx.get_start_method() != "fork"}
    data = pq.cached(Arrays(16, 3000), transform=jitter)
    got = epochs(loader, data, multiprocessing_context=context, **options)
    assert got == epochs(loader, Jittered(16, 3000), multiprocessing_context="fork", **options)
    assert (data.stats().misses, data.stats().hits) == (16, 32)


def test_each_read_gives_a_copy_of_its_own_of_any_sample():
    photo = Image.effect_noise((200, 100), 50).convert("RGB")
    large, shared = torch.rand(100, 100), pq.share(np.ones(5000))
    source = [{"photo": photo, "row": large[3], "all": large.t(), "shared": shared, "tags": {"a"}}]
    data = pq.cached(source)
    for _ in range(3):
        got = data[0]
        assert got["photo"].tobytes() == photo.tobytes() and got["tags"] == {"a"}
        assert got["row"].equal(large[3]) and got["all"].equal(large.t()) and got["shared"].all()
        got["photo"].paste(0, (0, 0, 200, 100))
        got["all"].zero_(), got["shared"].fill(0), got["tags"].clear()
    assert shared.all() and large.any() and photo.getbbox()


def test_it_fills_up_to_its_budget_and_evicts_nothing():
    data = pq.cached(Arrays(100, MB // 4), max_bytes=10.5 * MB)
    loader = pq.DataLoader(data, 5, shuffle=True, num_workers=2)
    for hits in 0, 10, 10:
        assert all(images[:, ::999].eq(labels[:, None]).all() for images, labels in loader)
        (stats,) = loader.report().caches
        assert (stats.hits, stats.misses, stats.samples) == (hits, 100 - hits, 10)
    assert "10 hits and 90 misses" in str(loader.report()) and stats.bytes <= stats.max_bytes


def test_caches_leave_a_quarter_of_the_arena_to_the_batches(tmp_path):
    code = """
        import numpy as np
        pq.set_memory_limit(64 << 20)
        caches = [pq.cached([np.full(1 << 20, n, "u1") for n in range(60)]) for _ in range(3)]
        for data in caches * 2:
            # Under any other method, the list itself would pass through this small arena.
            loader = pq.DataLoader(data, 2, num_workers=2, multiprocessing_context="fork")
            assert [it.max() for it in loader] == [*range(1, 60, 2)]
        sizes = [it.stats().bytes >> 20 for it in caches]
        print(sizes[0], sum(sizes) <= 48, len(pq.empty(12 << 20, "u1")) >> 20)
    """
    assert run_script(tmp_path, code) == "31 True 12\n"


def test_its_memory_goes_with_its_last_holder_through_kills():
    gc.collect()
    pq.Queue().close()
    before, data = (in_use(), descriptors()), pq.cached(Arrays(3000))
    for delay in random.Random(0).choices([0.001, 0.002, 0.004, 0.008], k=20):

        def fill(data=data, delay=delay):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, delay)
            for index in range(data.stats().misses, 10**9):
                data[index % 3000]

        (victim := start(fill)).join()
        assert victim.exitcode == -signal.SIGALRM
    assert all((data[index][0] == index).all() for index in range(3000))
    assert data.stats().samples >= 3000 - 20 and in_use() - before[0] > 110_000_000
    del data, fill, victim
    gc.collect()
    assert (in_use(), descriptors()) == before


class Noisy(Arrays):
    def __init__(self, way):
        super().__init__(4)
        self.way, self.own, self.late = way, random.Random(0), None

    def __getitem__(self, index):
        self.late = self.late or np.random.default_rng(0)
        draws = {"torch": lambda: torch.rand(1), "numpy": np.random.rand, "random": random.random}
        draws |= {"dataset.own": self.own.random, "dataset.late": self.late.random}
        draws["of numpy"] = lambda: np.random.seed(index)
        return draws.get(self.way, lambda: os.urandom(8))() if index == 2 else index


@pytest.mark.parametrize(
    "way", ["torch", "numpy", "of numpy", "random", "dataset.own", "dataset.late"]
)
def test_a_dataset_that_draws_random_numbers_is_an_error(way):
    data = pq.cached(Noisy(way))
    with pytest.raises(RuntimeError, match=f"uses .*{way} as it loads sample 2.*`transform`"):
        list(pq.DataLoader(data, None, sampler=range(3), num_workers=1))
    assert data.stats().samples == 2


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_draw_is_an_error_however_late_it_comes(draw):
    class Late(list):
        def __getitem__(self, index):
            return draw() if index == 21 else index

    with pytest.raises(RuntimeError, match="as it loads sample 21"):
        list(map(pq.cached(Late(range(30))).__getitem__, range(30)))


def test_among_threads_only_the_datasets_own_draws_are_an_error(tmp_path):
    code = """
        import time, torch
        from concurrent.futures import ThreadPoolExecutor

        class Slow(list):
            def __getitem__(self, index):
                time.sleep(0.002)
                return torch.rand(1) if index == 99 else index

        data = pq.cached(Slow(range(100)), transform=lambda it: (it, torch.rand(1))[0])
        with ThreadPoolExecutor(4) as threads:
            print(list(threads.map(data.__getitem__, range(99))) == list(range(99)))
            print("generator of torch" in str(threads.submit(data.__getitem__, 99).exception()))
    """
    assert run_script(tmp_path, code) == "True\nTrue\n"


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
@pytest.mark.parametrize("size", [(0, 0), (3, 2), (301, 199)])
def test_an_image_of_any_mode_comes_back_equal(mode, size):
    image = Image.frombytes(mode, size, random.Random(0).randbytes(4 * size[0] * size[1]))
    image.info["dpi"] = 72, 72
    data = pq.cached([image])
    assert data[0] == data[0] == image and data.stats().hits == 1


def test_an_image_is_kept_whole_or_refused(tmp_path):
    faint = Image.new("RGBA", (4, 4), (200, 10, 10, 50)).quantize(8)
    data = pq.cached([faint], transform=lambda it: it.convert("RGBA").getpixel((0, 0)))
    assert data[0] == data[0] == (200, 10, 10, 50)
    frames = [Image.new("L", (4, 4), shade) for shade in (0, 99)]
    frames[0].save(tmp_path / "two.tiff", save_all=True, append_images=frames[1:])
    frames[1].save(tmp_path / "one.png")
    with Image.open(tmp_path / "two.tiff") as two, Image.open(tmp_path / "one.png") as one:
        two.load()
        for image in two, one:
            with pytest.raises(TypeError, match="have the dataset decode it"):
                pq.cached([image])[0]
        one.load()
        assert pq.cached([one])[0].getpixel((0, 0)) == 99


def test_a_dataset_that_changes_in_any_other_way_is_noticed_by_the_next_workers():
    for data in pq.cached(Arrays(4)), pq.cached(Noisy("the system's")):
        data[2]
        data.dataset.size = 5
        with pytest.raises(RuntimeError, match="sample 2 now differs"):
            list(pq.DataLoader(data, None, sampler=[2], num_workers=1))


def test_a_sample_that_pickles_differently_in_each_process_is_no_change():
    data = pq.cached([set("abcdefghijklmnop")])
    with pq.Executor(1, multiprocessing.get_context("spawn")) as pool:
        assert data[0] == pool.submit(data.__getitem__, 0).result() and data.stats().hits == 1


def test_other_keys_and_attributes_are_the_datasets():
    data = pq.cached(Arrays(4))
    assert data[-1][0][0] == data[np.int64(3)][0][0] == data[torch.tensor(3)][0][0] == 3
    assert data.classes == ("cat", "dog") and [label for _, label in data] == [0, 1, 2, 3]
    with pytest.raises(AttributeError, match="make a new cache"):
        data.size = 5
    assert pq.cached({"a": 1})["a"] == 1 and pq.cached([1, 2, 3])[1:] == [2, 3]
    assert pq.cached(torch.arange(4))[torch.tensor([2])].tolist() == [2]


def test_a_copy_has_an_empty_cache_and_a_message_shares_it():
    data = pq.cached(Arrays(4), max_bytes=MB)
    data[0]
    for other in copy.deepcopy(data), pickle.loads(pickle.dumps(data)):
        assert (other.stats().samples, other.stats().max_bytes, other[1][1]) == (0, MB, 1)
    through(data)[1]
    assert data.stats().samples == 2


def test_a_name_is_shared_only_by_equal_datasets(tmp_path, monkeypatch):
    first = pq.cached(Arrays(4), name=(name := uuid.uuid4().hex))
    finish(start(lambda: pq.cached(Arrays(4), transform=len, name=name)[1]))
    assert first.stats().samples == 1
    for other in Arrays(4, size=5), Jittered(4):
        with pytest.raises(ValueError, match="belongs to a dataset that differs"):
            pq.cached(other, name=name)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="working directory"):
        pq.cached(Arrays(4), name=name)
    del first
    assert pq.cached(Arrays(5), name=name).stats().samples == 0


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1


class ByEpoch(Arrays):
    def set_epoch(self, epoch):
        self.size = epoch


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ([Stream()], TypeError, "only an indexed dataset"),
        ([ByEpoch(1)], TypeError, "has set_epoch"),
        ([[1], -1], ValueError, "max_bytes must be at least 0"),
        ([[1], None, "flip"], TypeError, "transform must be callable"),
        ([[1], None, None, "x" * 75], ValueError, "use 1 to 74 bytes"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        pq.cached(*arguments)
