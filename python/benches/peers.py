"""The Python package against its peers, in one run. docs/benchmarks.md has the method.

    python python/benches/peers.py [--photos FOLDER] [WORD ...]

Words pick the rows whose titles contain them all. With the one word `chart`, it measures only the
rows of docs/python.svg, and draws that as target/python.svg.
"""

import argparse
import gc
import multiprocessing
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import broadcasts
import caches
import chart
import faster_fifo
import loaders
import messages
import own_loader
import pools
import queues
import scale
import services
import starting
import torch
import tuning

import pickling_queue as pq

#: A figure, and the CPU seconds for each unit of work if those were measured.
Case = Callable[[], float | tuple[float, float]]

#: The rounds for a row whose ratio swings by more than its distance from its target.
MANY = 51


@dataclass
class Row:
    title: str
    unit: str
    ours: Case
    peer: str
    theirs: Case
    at_least: float | None = None
    at_most: float | None = None
    rounds: int = 9
    #: Its median, once it has been measured.
    ratio: float | None = None

    def measure(self) -> str:
        # Or collections over all that has been imported by now would land in some rounds.
        gc.collect()
        gc.freeze()
        pairs = [(self.ours(), self.theirs()) for _ in range(self.rounds)]
        ratios = sorted(figure(ours) / figure(theirs) for ours, theirs in pairs)
        ratio, target, is_met = statistics.median(ratios), "", None
        self.ratio = ratio
        if self.at_least is not None:
            target, is_met = f"at least {self.at_least}x", ratio >= self.at_least
        if self.at_most is not None:
            target, is_met = f"under {self.at_most}x", ratio < self.at_most
        ours, theirs = (self.summary(results) for results in zip(*pairs, strict=True))
        spread = f"{ratio:.3g}x ({ratios[0]:.3g} to {ratios[-1]:.3g})"
        met = {None: "", True: "yes", False: "**no**"}[is_met]
        return f"| {self.title} | {ours} | {self.peer}: {theirs} | {spread} | {target} | {met} |"

    def summary(self, results: tuple[float | tuple[float, float], ...]) -> str:
        middle = statistics.median(map(figure, results))
        text = f"{middle:,.0f} {self.unit}" if middle >= 100 else f"{middle:.3g} {self.unit}"
        cpu = [result[1] for result in results if isinstance(result, tuple)]
        return f"{text}, {1000 * statistics.median(cpu):.3g} ms of CPU each" if cpu else text


def figure(result: float | tuple[float, float]) -> float:
    return result[0] if isinstance(result, tuple) else result


def rows(photos: Path) -> list[Row]:
    ours, stock = pq.get_context("fork"), multiprocessing.get_context("fork")

    def loader(title: str, dataset: Callable[[], loaders.Samples], target: float) -> Row:
        rate = partial(loaders.batches_a_second, dataset)
        cases = partial(rate, ours), "stock", partial(rate, stock)
        return Row(f"DataLoader, {title}", "batches/s", *cases, target)

    def jobs(
        title: str,
        peer: str,
        make: Callable[[], object],
        many: bool,
        target: int | None,
        rounds: int = 9,
    ) -> Row:
        rate = partial(queues.jobs_a_second, many=many)
        cases = partial(rate, partial(pq.Queue, 1024)), peer, partial(rate, make)
        return Row(title, "k/s", *cases, target, rounds=rounds)

    def buffers(title: str, kind: str, size: int, waiting: int, peer: str, target: int) -> Row:
        rate = partial(queues.buffers_a_second, kind, size)
        # torch's queue is the standard one, with the reducers that importing torch registers.
        make = torch.multiprocessing.Queue if kind == "torch" else stock.Queue
        cases = (
            partial(rate, partial(pq.Queue, waiting)),
            peer,
            partial(rate, partial(make, waiting)),
        )
        return Row(title, "a second", *cases, target)

    def pool(title: str, unit: str, rate: Callable[[str], float], peer: str, target: float) -> Row:
        ours = "pickling_queue" if title.startswith("joblib") else "ours"
        return Row(f"Pools: {title}", unit, partial(rate, ours), peer, partial(rate, peer), target)

    def floor(title: str, rate: Callable[[str], float], one_at_a_time: bool) -> Row:
        bare = partial(pools.on_bare_queues, one_at_a_time)
        return Row(f"Pools: {title}", "k/s", partial(rate, "ours"), "bare queues", bare)

    def own(
        title: str,
        dataset: Callable[[], loaders.Samples],
        peer: str,
        target: float | None,
        rounds: int = 5,
    ) -> Row:
        rate = partial(own_loader.batches_a_second, dataset)
        cases = partial(rate, "ours"), peer, partial(rate, peer)
        return Row(f"`pq.DataLoader`, {title}", "batches/s", *cases, target, rounds=rounds)

    def stream(
        title: str, dataset: Callable[[], loaders.Samples], peer: str, target: float | None
    ) -> Row:
        rate = partial(own_loader.of_a_stream, dataset)
        cases = partial(rate, "ours"), peer, partial(rate, peer)
        return Row(f"`pq.DataLoader`, a stream of {title}", "batches/s", *cases, target, rounds=9)

    def gpu(title: str, measure: Callable[..., float], peer: str, target: float) -> list[Row]:
        rate = partial(measure, images)
        return [
            Row(
                f"GPU: {title}, {path}",
                "batches/s",
                partial(rate, path),
                peer,
                partial(rate, peer),
                target,
                rounds=3,
            )
            for path in ("through pinned memory", "direct")
        ]

    def small(kind: str, peer: str, target: float | None = None, given: str = "") -> Row:
        time = messages.microseconds
        cases = partial(time, kind, "ours"), peer, partial(time, given or kind, peer)
        title = f"`put` and `get` of {kind}" + (f", against {given}" if given else "")
        return Row(title, "µs", *cases, at_most=target)

    def counted(kind: str) -> Row:
        ours, theirs = (partial(messages.instructions, kind, way) for way in ("ours", "pickle"))
        return Row(f"Instructions for {kind}", "", ours, "pickle", theirs, rounds=1)

    def large(kind: str) -> Row:
        cases = partial(messages.milliseconds, kind), "the floor", partial(messages.floor, kind)
        return Row(f"`put` and `get` of 50 MB as {kind}", "ms", *cases, at_most=1.5, rounds=5)

    plain = "the job as a dict", "100 rows", "a dataclass"
    images, floats = partial(loaders.Ready, (3, 224, 224)), partial(loaders.Ready, (512,))
    epoch = partial(caches.images_a_second, photos)
    executor, others = "ProcessPoolExecutor", ("loky", "pebble", "mpire")
    standard, by_torch = "multiprocessing.Queue", "torch.multiprocessing.Queue"
    fifo, batch = partial(faster_fifo.Queue, max_size_bytes=1 << 20), 32 * 3 * 224 * 224 * 4
    memory, alone = loaders.memory_of_four_readers, partial(partial, scale.in_a_new_program)
    weights, steps = (
        partial(partial, it) for it in (broadcasts.weights, broadcasts.small_messages)
    )
    return [
        loader("32x3x224x224 floats", partial(loaders.Ready, (3, 224, 224)), 5),
        loader("32x512 floats", partial(loaders.Ready, (512,)), 8),
        loader("decoding JPEGs", partial(loaders.Photos, photos), 1),
        own("32x512 floats", floats, "no workers", 0.8, MANY),
        *(Row(f"`pq.DataLoader`, a floor of that, {title}", "batches/s",
            partial(own_loader.on_bare_queues, floats, reuses), "no workers",
            partial(own_loader.batches_a_second, floats, "no workers"),
            rounds=9 if reuses else MANY)
            for title, reuses in (("on bare queues", False), ("overwriting its batches", True))),
        *(own("32x512 floats", floats, peer, None, 9) for peer in ("stock", "our context")),
        own("100 small tensors", own_loader.ManyTensors, "stock", 10),
        own("tokenized text with padding", own_loader.Tokens, "stock", 3),
        *(own("32x3x224x224 floats", images, peer, 1) for peer in ("our context", "SPDL's arena")),
        own("decoding JPEGs", partial(loaders.Photos, photos), "stock", 1),
        *(Row("`pq.cached`, a later epoch of JPEGs", "images/s", partial(epoch, "cached"),
            peer, partial(epoch, peer), target, rounds=5)
            for peer, target in (("stock", 4), ("a decoded list", 0.85))),
        Row("`pq.cached`, the first epoch", "images/s", partial(epoch, "cached", True),
            "no cache", partial(epoch, "no cache"), 0.9),
        Row("`pq.cached`, the floor of that", "images/s", partial(epoch, "the floor"),
            "no cache", partial(epoch, "no cache")),
        Row("`pq.cached`, two ranks of four workers", "MB",
            partial(caches.memory_of_two_ranks, photos), "one copy", caches.one_copy,
            at_most=1.1, rounds=1),
        *(Row(f"Starting: {title}, under forkserver", unit, partial(measure, kind, photos), "stock",
            partial(measure, "stock", photos), at_most=target, rounds=3)
            for kind in ("our context", "pq.DataLoader")
            for title, unit, measure, target in (
                (f"a later epoch's first batch with {kind}", "ms", starting.first_batch, 1 / 20),
                (f"the memory of four workers with {kind}", "MiB", starting.memory, 0.4))),
        *(Row(f'`num_workers="auto"`, {work}', "batches/s", partial(tuning.auto, work, photos),
            "the best fixed setting", partial(tuning.best_fixed, work, photos), 0.9, rounds=3)
            for work in tuning.WORK),
        stream("32x512 floats", floats, "stock", None),
        stream("32x512 floats", floats, "unchecked", 0.95),
        stream("tokenized text", own_loader.Tokens, "unchecked", 0.95),
        stream("32x3x224x224 floats", images, "unchecked", 0.95),
        Row("`pq.DataLoader`, a stream of those, at the floor of reading each byte", "batches/s",
            partial(own_loader.of_a_stream, images, "one read"), "unchecked",
            partial(own_loader.of_a_stream, images, "unchecked"), rounds=9),
        stream("JPEGs", partial(loaders.Photos, photos), "unchecked", 0.95),
        *gpu("38 MB batches", own_loader.to_the_gpu, "a bare pinned copy", 0.8),
        *gpu("38 MB batches", own_loader.to_the_gpu, "stock with pin_memory", 3),
        *gpu("ResNet-18 in bf16", own_loader.resnet_steps, "no loader", 0.95),
        small("the job as a dict", "pickle", 0.7),
        small("100 rows", "pickle", 0.8),
        small("a dataclass", "pickle", 0.5),
        small("a named tuple with a small array", "pickle", 0.3),
        small("a dict of four small arrays", "pickle", 0.3),
        small("an array of 64 KiB", "pickle", 0.4),
        small("a dict of four small tensors", "pickle", 0.6, "a dict of four small arrays"),
        small("a message that the codec declines", "pickle"),
        *(small(kind, "msgspec") for kind in plain),
        *(Row(f"`put` and `get` of `None`, with msgspec's work on {kind}", "µs",
            partial(messages.microseconds, kind, "the floor"), "pickle",
            partial(messages.microseconds, kind, "pickle")) for kind in plain[::2]),
        *map(counted, (*plain, "a dict of four small arrays")),
        *map(large, messages.LARGE),
        Row("A 50 MB array every four seconds", "ms", partial(messages.every_four_seconds, True),
            "one `memcpy`", partial(messages.every_four_seconds, False), at_most=1.5, rounds=3),
        jobs("Small jobs", standard, partial(stock.Queue, 1024), False, 15, MANY),
        Row("Small jobs", "k/s", partial(queues.jobs_a_second, partial(pq.Queue, 1024), False),
            "the floor: `None`, with msgspec's work", queues.jobs_at_the_floor, rounds=MANY),
        jobs("Small jobs", "faster-fifo", fifo, False, 4),
        jobs("Small jobs, 100 at a time", "faster-fifo", fifo, True, None),
        buffers("19 MB NumPy arrays", "numpy", batch, 2, standard, 15),
        Row("16 MB NumPy arrays", "a second",
            partial(queues.buffers_a_second, "numpy", 16_000_000, partial(pq.Queue, 2)),
            "py-sharedmemory",
            partial(queues.buffers_a_second, "numpy", 16_000_000, queues.SharedMemoryPair), 1),
        buffers("19 MB torch tensors", "torch", batch, 2, by_torch, 5),
        buffers("1 KiB torch tensors", "torch", 1024, 64, by_torch, 30),
        *(Row(f"`Pipe`, {title}", "a second", partial(queues.through_a_pipe, ours, size),
            "multiprocessing.Pipe", partial(queues.through_a_pipe, stock, size), rounds=5)
            for title, size in (("1 KiB arrays", 1024), ("256 KiB arrays", 256 << 10),
                                ("19 MB arrays", batch))),
        Row("Memory of 4 workers reading a SharedList", "MB", partial(memory, pq.SharedList),
            "one copy", loaders.size_of_one_copy, at_most=1.2, rounds=3),
        Row("Memory of 4 workers, against a list", "MB", partial(memory, pq.SharedList),
            "list", partial(memory, list), rounds=3),
        pool("tiny jobs through `submit`", "k/s", pools.submitted, executor, 15),
        *(pool("tiny jobs through `submit`", "k/s", pools.submitted, it, 1) for it in others),
        floor("tiny jobs through `submit`, against the floor", pools.submitted, False),
        pool("tiny jobs through `map`", "k/s", pools.mapped, executor, 30),
        *(pool("tiny jobs through `map`", "k/s", pools.mapped, it, 1) for it in others),
        pool("round trips", "k/s", pools.round_trips, executor, 3),
        floor("round trips, against the floor", pools.round_trips, True),
        *(Row(f"Pools: replacing a dead worker under {method}, with torch loaded", "ms",
            partial(pools.replacement_time, method), "a bare fork",
            partial(pools.replacement_time, "floor"), rounds=5)
            for method in ("fork", "forkserver")),
        pool("10,000 small arrays there and back", "a second", pools.small_arrays, executor, 3),
        pool("19 MB there and back", "a second", pools.arrays_there_and_back, "loky", 5),
        pool("joblib, 19 MB there and back", "a second", pools.arrays_through_joblib, "loky", 4),
        Row("Pools: joblib, the floor of that, making the results", "a second",
            pools.arrays_in_one_process, "loky", partial(pools.arrays_through_joblib, "loky")),
        pool("joblib, tasks on one 64 MB array", "a second", pools.tasks_on_one_array, "loky", 1),
        pool("joblib, a grid search", "fits a second", pools.grid_search, "loky", 1),
        Row("Pools: joblib, the floor of that, the fits alone", "fits a second",
            partial(pools.grid_search, "loky", True), "loky", partial(pools.grid_search, "loky")),
        Row("Pools: messages through `get_async`", "k/s", partial(pools.messages, True),
            "`get`", partial(pools.messages, False), 0.5, rounds=5),
        *(Row("Service: one call's round trip", "µs", partial(services.round_trip, "ours"), peer,
            partial(services.round_trip, peer), at_most=target, rounds=rounds)
            for peer, target, rounds in (("our executor", 1.2, MANY), ("a Dask actor", 1 / 5, 3))),
        Row("Service: a 1080p frame in and a number out", "ms of CPU", services.a_frame,
            "one `memcpy`", services.one_copy, at_most=2, rounds=MANY),
        Row("Service: 256 tasks on a small model", "k/s", partial(services.predictions, True),
            "full batches in one process", partial(services.predictions, False), 0.8, rounds=5),
        Row("Broadcast: 45 MB to four subscribers", "ms", weights(broadcasts.Ours, False),
            "one `memcpy`", broadcasts.one_copy, at_most=2),
        Row("Broadcast: 45 MB to four subscribers", "ms", weights(broadcasts.Ours, False),
            "pyzmq", weights(broadcasts.Zmq, False), rounds=5),
        Row("Broadcast: the same, and each reads all of it", "ms", weights(broadcasts.Ours, True),
            "pyzmq", weights(broadcasts.Zmq, True), rounds=5),
        Row("Broadcast: small messages to four subscribers", "k/s", steps(broadcasts.Ours),
            "pyzmq", steps(broadcasts.Zmq), 3, rounds=MANY),
        Row("Broadcast: the floor of those, msgspec alone", "k/s", steps(broadcasts.NoChannel),
            "pyzmq", steps(broadcasts.Zmq)),
        Row("Scale: small messages, with 200,000 arrays held and 64 idle forks", "k/s",
            alone("small_messages", 200_000, 64), "nothing held", alone("small_messages", 0, 0),
            at_least=0.9, rounds=5),
        Row("Scale: the longest put meanwhile, and as they go", "ms of CPU",
            alone("longest_put", 200_000, 64), "the target", lambda: 2, at_most=1, rounds=3),
        Row("Scale: the longest put with nothing held", "ms of CPU",
            alone("longest_put", 0, 0), "the target", lambda: 2, rounds=3),
        Row("Scale: 64 idle readers' CPU for a message", "µs",
            alone("readers_cpu", "ours"), standard, alone("readers_cpu", "stock"), at_most=1,
            rounds=5),
        *(Row(f"Scale: holding, forking over and dropping 1,000,000 {kind} arrays", "s",
            alone("hold_fork_and_drop", 1_000_000, kind),
            "100,000", alone("hold_fork_and_drop", 100_000, kind), at_most=12, rounds=3)
            for kind in ("shared", "received")),
        Row("Scale: the floor, touching the pages of 1,000,000 received arrays", "s",
            alone("touch_pages", 1_000_000), "100,000", alone("touch_pages", 100_000), rounds=3),
    ]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; by default, scikit-learn's")
    options = parser.parse_args()
    torch.set_num_threads(1)  # The other core is for the other processes.
    print("| Work | Ours | Compared with | Ratio (range) | Target | Met |")
    print("| --- | --- | --- | --- | --- | --- |")
    is_chart, bars = options.words == ["chart"], {}
    for row in rows(options.photos or loaders.sample_photos()):
        label = chart.LABELS.get((row.title, row.peer))
        if label if is_chart else all(it.lower() in row.title.lower() for it in options.words):
            is_skipped = row.title.startswith("GPU") and not torch.cuda.is_available()
            line = f"| {row.title} | skipped: there is no GPU |" if is_skipped else row.measure()
            print(line, flush=True)
            if label and row.ratio:
                bars[label] = row.ratio, row.peer
    if is_chart:
        (Path(__file__).parents[2] / "target" / "python.svg").write_text(chart.draw(bars))


if __name__ == "__main__":
    main()
