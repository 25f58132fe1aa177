"""The examples, run as a user runs them."""

import re
import subprocess
import sys

import numpy as np
from common import ROOT, run, rust_example
from PIL import Image

EXAMPLES = ROOT / "python" / "examples"


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.?\d*", text)]


def test_digits_reach_the_same_loss():
    stock, _, ours, _ = numbers(run(sys.executable, EXAMPLES / "digits.py"))
    assert stock == ours < 0.2


def test_fine_tuning_reaches_the_same_loss_with_the_cache_and_without(tmp_path):
    from sklearn.datasets import load_sample_images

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


def test_the_server_answers_every_request_and_with_the_newest_weights():
    assert numbers(run(sys.executable, EXAMPLES / "inference_server.py")) == [200] * 4 + [2]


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
