"""Rust workers decode images for a torch loop, through queues that both find by name.

    python python/examples/rust_decoders.py FOLDER

The workers are `examples/image_decoder.rs`. The loop trains a small network to denoise the images.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from queue import Empty
from typing import Any

import torch

import pickling_queue as pq

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
BUILD = ["cargo", "run", "--quiet", "--release", "--example", "image_decoder", "--"]


def decoded(paths: list[Path], command: list[str]) -> Iterator[torch.Tensor]:
    name = f"decoders-{os.getpid()}"
    jobs: pq.Queue[Any] = pq.Queue.create(f"{name}-jobs")
    images: pq.Queue[Any] = pq.Queue.create(f"{name}-images", maxsize=8, tensors="torch")
    jobs.put_many({"path": str(path.absolute()), "side": 64} for path in paths)
    jobs.shutdown()  # The workers end once they have taken them all.

    root = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, name], cwd=root) for _ in range(2)]
    while any(worker.poll() is None for worker in workers) or not images.empty():
        try:
            result = images.get(timeout=0.1)
        except Empty:
            continue
        if "Ok" in result["image"]:
            yield result["image"]["Ok"]
        else:
            print(f"skipping {result['path']}: {result['image']['Err']}", file=sys.stderr)
    if any(worker.returncode for worker in workers):
        sys.exit("a decoder failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--decoder", type=Path, help="a built image_decoder, to use without cargo")
    options = parser.parse_args()
    paths = sorted(p for p in options.folder.rglob("*") if p.suffix.lower() in SUFFIXES)
    command = [str(options.decoder.absolute())] if options.decoder else BUILD

    torch.manual_seed(0)
    network = torch.nn.Conv2d(3, 3, 5, padding="same")
    optimiser, losses = torch.optim.Adam(network.parameters(), 0.01), []
    for image in decoded(paths * options.epochs, command) if paths else ():
        loss = (network(image + 0.1 * torch.randn_like(image)) - image).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    if not losses:
        sys.exit(f"no readable images in {options.folder}")
    print(f"{len(losses)} images; the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
