"""Fine-tunes a small pretrained model on a folder of images, with no cache and then with one.

    python python/examples/fine_tune.py FOLDER

The folder has a folder for each class. The first run downloads the model, which has 88 MB.
Decoding is cached and the random steps are not, so both runs see the same batches.
"""

import argparse
import functools
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset

import pickling_queue as pq

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Folder(Dataset[tuple[Image.Image, int]]):
    """All that gives the same result each time: decoding and scaling."""

    def __init__(self, folder: Path, size: int) -> None:
        suffixes, self.size = Image.registered_extensions(), size
        self.paths = sorted(it for it in folder.glob("*/*") if it.suffix.lower() in suffixes)
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        with Image.open(path := self.paths[index]) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        return ImageOps.fit(upright, (self.size, self.size)), self.classes.index(path.parent.name)


def augment(size: int, sample: tuple[Image.Image, int]) -> tuple[torch.Tensor, int]:
    """All that is random: a crop and a flip."""
    image, label = sample
    x, y = random.choices(range(image.width - size + 1), k=2)
    image = image.crop((x, y, x + size, y + size))
    pixels = torch.from_numpy(np.array(ImageOps.mirror(image) if random.getrandbits(1) else image))
    return ((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1), label


class Uncached(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, images: Folder, transform: Callable[..., tuple[torch.Tensor, int]]) -> None:
        self.images, self.transform, self.classes = images, transform, images.classes

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.images[index])


def train(title: str, data: Uncached, options: argparse.Namespace) -> tuple[float, pq.LoaderReport]:
    # Only the loop needs this slow import. Under spawn and forkserver, workers run the top level.
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForImageClassification.from_pretrained(
        options.model, num_labels=len(data.classes), ignore_mismatched_sizes=True
    ).to(device)
    head, body = model.classifier.parameters(), model.base_model.parameters()
    optimiser = torch.optim.AdamW([{"params": head, "lr": 1e-3}, {"params": body, "lr": 1e-6}])

    loader = pq.DataLoader(data, 8, shuffle=True, num_workers="auto", device=device)
    losses, began = [], time.perf_counter()
    for _ in range(options.epochs):
        total = 0.0
        for images, labels in loader:
            optimiser.zero_grad()
            (loss := model.train()(images, labels=labels).loss).backward()
            optimiser.step()
            total += loss.item() * len(labels)
        losses.append(total / len(data))
    seconds = time.perf_counter() - began
    print(f"{title}: loss from {losses[0]:.6f} to {losses[-1]:.6f} in {seconds:.1f} s")
    return losses[-1], loader.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small", help="its name, or its folder")
    parser.add_argument("--size", type=int, default=224, help="of the crops, in pixels")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    images = Folder(options.folder, options.size * 8 // 7)
    if len(images.classes) < 2:
        sys.exit(f"{options.folder} must have a folder of images for each of two or more classes")

    transform = functools.partial(augment, options.size)
    plain, _ = train("no cache", Uncached(images, transform), options)
    cached, report = train("cached", pq.cached(images, transform=transform), options)
    print(report)
    # A GPU's sums vary from run to run.
    if plain != cached and not torch.cuda.is_available():
        sys.exit("the losses differ")


if __name__ == "__main__":
    main()
