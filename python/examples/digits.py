"""Trains a small network on scikit-learn's digits, with the stock workers and then with ours.

    python python/examples/digits.py

The context is the only difference, so the batches are the same, and so is the loss.
"""

import sys
import time
from multiprocessing.context import BaseContext

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pickling_queue as pq


def train(digits: TensorDataset, context: BaseContext | None) -> float:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    loader = DataLoader(digits, 32, shuffle=True, num_workers=2, multiprocessing_context=context)
    began = time.perf_counter()
    for _ in range(5):
        for images, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimiser.step()
    seconds = time.perf_counter() - began

    images, labels = digits.tensors
    loss = nn.functional.cross_entropy(network(images), labels).item()
    print(f"{'ours' if context else 'stock'}: loss {loss:.6f} after {seconds:.2f} s")
    return loss


def main() -> None:
    torch.set_num_threads(1)  # The network is tiny, and the workers can use the other cores.
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    if train(digits, None) != train(digits, pq.get_context()):
        sys.exit("the losses differ")


if __name__ == "__main__":
    main()
