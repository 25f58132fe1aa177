"""The examples, run as a user runs them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from common import PATIENCE, ROOT, need_torch_for_transformers, run, rust_example
from PIL import Image

EXAMPLES = ROOT / "python" / "examples"


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.?\d*", text)]


def test_digits_reach_the_same_loss():
    stock, _, ours, _ = numbers(run(sys.executable, EXAMPLES / "digits.py"))
    assert stock == ours < 0.2


def test_fine_tuning_reaches_the_same_loss_with_the_cache_and_without(tmp_path):
    from sklearn.datasets import load_sample_images

    need_torch_for_transformers()
    for label, photo in enumerate(load_sample_images().images):
        (folder := tmp_path / f"class {label}").mkdir()
        for at in range(8):
            Image.fromarray(photo[20 * at :, 40 * at :]).save(folder / f"{at}.jpg")
    (folder / "notes.txt").write_text("no image")
    printed = run(sys.executable, EXAMPLES / "fine_tune.py", "--size=56", tmp_path)
    plain, cached = (numbers(line) for line in printed.splitlines()[:2])
    assert plain[:2] == cached[:2] and plain[1] < plain[0] / 4
    assert "0 misses, with 16 samples" in printed


def test_actors_learn_from_weights_that_are_never_half_written():
    first, last, versions, torn = numbers(run(sys.executable, EXAMPLES / "actor_learner.py"))
    assert first < 0.5 < 0.8 < last and versions > 10 and torn == 0


@contextlib.contextmanager
def server():
    """The example's process, and a client for it."""
    need_torch_for_transformers()
    command = sys.executable, EXAMPLES / "inference_server.py", "--port=0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as program:
        try:
            (port,) = numbers(program.stdout.readline())
            address = f"http://127.0.0.1:{port:.0f}"
            with httpx.Client(base_url=address, timeout=2 * PATIENCE, trust_env=False) as client:
                yield program, client
        finally:
            program.kill()


def test_the_server_batches_streams_and_outlives_a_killed_worker_and_a_sigterm():
    def score(text):
        return client.post("/score", content=text).json()

    def generate(count, after_first):
        with client.stream("POST", f"/generate/{count}", content="Once upon a time") as response:
            lines = map(json.loads, response.iter_lines())
            after_first(first := next(lines))
            return [first, *lines]

    texts = ["The cat sat on the mat.", "Mat the on sat cat The.", "Hello"] * 8
    with server() as (program, client), ThreadPoolExecutor(len(texts)) as threads:
        alone = [score(text)["score"] for text in texts[:3]]
        together = list(threads.map(score, texts))
        assert alone[0] > alone[1] and max(it["batch"] for it in together) > 1
        assert [it["score"] for it in together] == pytest.approx(alone * 8, abs=0.01)

        *cut, error = generate(256, lambda it: os.kill(it["worker"], signal.SIGKILL))
        assert "SIGKILL" in error["error"] and score("Hello")["worker"] != cut[0]["worker"]

        whole = generate(40, lambda _: os.killpg(program.pid, signal.SIGTERM))
        assert len([it["token"] for it in whole]) == 40 and whole[0]["token"] == cut[0]["token"]
        assert program.wait(PATIENCE) == -signal.SIGTERM


def test_rust_decodes_images_for_torch_and_names_what_it_cannot(tmp_path):
    for number, suffix in enumerate(["png", "JPG", "webp"]):
        pixels = np.linspace(0, 255, 90 * 70 * 3).reshape(90, 70, 3) / (number + 1)
        Image.fromarray(pixels.astype("u1")).save(tmp_path / f"{number}.{suffix}")
    (tmp_path / "broken.png").write_bytes(b"\x89PNG\r\n")
    decoder = rust_example("image_decoder")
    command = sys.executable, EXAMPLES / "rust_decoders.py", "--decoder", decoder, "--epochs=20"

    done = subprocess.run([*command, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    count, first, last = numbers(done.stdout)
    assert count == 60 and last < first / 2 and "broken.png" in done.stderr

    done = subprocess.run([*command, tmp_path / "nowhere"], capture_output=True, text=True)
    assert done.returncode == 1 and "no readable images" in done.stderr
