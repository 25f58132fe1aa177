"""`device=` and `pin_memory`. What needs CUDA is in cuda/cases.py, which this file runs."""

import collections
import dataclasses
import multiprocessing
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from common import run, run_script
from test_data_loader import loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

HERE = Path(__file__).parent


def run_cases(**env):
    command = sys.executable, "-m", "pytest", HERE / "cuda/cases.py"
    return run(*command, env=os.environ | env).splitlines()[-1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_cuda_on_a_gpu():
    assert "passed" in run_cases()


def test_cuda_on_a_stand_in_for_its_runtime(tmp_path):
    if not (torch.version.cuda or "").startswith("13."):
        pytest.skip("the stand-in is for torch's build for CUDA 13")
    packages, built = Path(torch.__file__).parents[1], tmp_path / "libcuda.so.1"
    headers = "nvidia/cu13/include", "triton/backends/nvidia/include"
    flags = (
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{built.name}",
        *(f"-I{packages / it}" for it in headers),
    )
    run("cc", *flags, HERE / "cuda/stand_in.c", "-o", built)
    outcome = run_cases(LD_PRELOAD=str(built))
    assert "passed" in outcome and "skipped" not in outcome


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    tensor: torch.Tensor


class Graph:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Graph(self.tensor.to(device))


@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_are_found_in_whatever_holds_them(workers):
    def collate(_):
        one = torch.ones(3)
        packed = torch.nn.utils.rnn.pack_sequence([one])
        held = Pair([one], collections.OrderedDict(a=(one,))), Frozen(one), Graph(one)
        return *held, packed, "text", np.ones(2)

    (batch,) = loader(range(1), num_workers=workers, collate_fn=collate, device="meta")
    pair, frozen, graph, packed, text, array = batch
    tensors = pair.left[0], pair.right["a"][0], frozen.tensor, graph.tensor, packed.data
    assert all(it.is_meta for it in tensors) and packed.batch_sizes.is_cpu
    assert (text, array.tolist(), type(pair.right)) == ("text", [1, 1], collections.OrderedDict)


def test_a_copy_that_fails_raises_in_the_loop_and_its_batch_is_still_to_come():
    one = loader(range(8), collate_fn=lambda _: Graph(None), device="meta")
    with pytest.raises(AttributeError):
        list(one)
    assert (
        one.state_dict()["progress"]["pending"] == [0, 1] and not multiprocessing.active_children()
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_pin_memory_says_if_there_is_nothing_to_pin_for():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert len(list(loader(range(8), pin_memory=True))) == 2


class Probe:
    """Arrives as what it finds where it is moved."""

    def to(self, device):
        return threading.get_ident(), torch.get_num_threads(), device


def probed(device):
    (found,) = loader(range(1), num_workers=0, collate_fn=lambda _: [Probe()], device=device)
    return found[0]


def test_batches_go_to_the_device_that_is_current_for_the_loop(monkeypatch):
    (current := threading.local()).index = 3
    monkeypatch.setattr(torch.xpu, "current_device", lambda: vars(current).get("index", 0))
    assert probed("xpu")[2] == torch.device("xpu:3") and probed("xpu:1")[2].index == 1


def test_the_copying_thread_takes_one_core_and_outlasts_the_main_thread(tmp_path):
    code = """
        import threading, torch

        class Probe:
            def to(self, device):
                return torch.get_num_threads()

        def train(batches):
            threading.main_thread().join()
            print(list(batches))

        torch.set_num_threads(3)
        batches = iter(pq.DataLoader(range(3), collate_fn=lambda _: Probe(), device="cpu"))
        print(next(batches), torch.get_num_threads())
        threading.Thread(target=train, args=[batches]).start()
    """
    assert run_script(tmp_path, code) == "1 3\n[1, 1]\n"
