"""Actors feed a learner, which publishes versioned weights that are never seen half-written.

    python python/examples/actor_learner.py

The weights go on a broadcast that keeps only the newest version. Each version is copied once,
however many actors read it, and a slow actor skips some. No lock is needed, and killing an actor
harms nobody. One is killed half-way to show that.

The task is a bandit: see a vector, and pick the index of its largest element.
"""

import contextlib
import itertools
from queue import Empty
from typing import Any

import torch
from torch import nn

import pickling_queue as pq

ARMS, ACTORS, VERSIONS = 4, 3, 300


def checksum(weights: dict[str, torch.Tensor]) -> float:
    return sum(tensor.double().sum().item() for tensor in weights.values())


def act(seed: int, versions: pq.Broadcast[Any], experience: pq.Queue[Any]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy, inbox = nn.Linear(ARMS, ARMS), versions.subscribe()
    with contextlib.suppress(pq.ShutDown), torch.no_grad():
        for turn in itertools.count():
            with contextlib.suppress(Empty):
                version, weights, expected = inbox.get(block=turn == 0)
                policy.load_state_dict(weights, assign=True)  # Reads them where they lie.
            seen = torch.randn(256, ARMS)
            chosen = torch.distributions.Categorical(logits=policy(seen)).sample()
            reward = (chosen == seen.argmax(1)).float()
            is_whole = checksum(policy.state_dict()) == expected
            experience.put((version, is_whole, seen, chosen, reward))


def main() -> None:
    torch.set_num_threads(1)
    ctx = pq.get_context()
    experience, versions = ctx.Queue(ACTORS), pq.Broadcast(1, overwrite=True)
    actors = [
        ctx.Process(target=act, args=(seed, versions, experience), daemon=True)
        for seed in range(ACTORS)
    ]
    for actor in actors:
        actor.start()

    torch.manual_seed(0)
    policy = nn.Linear(ARMS, ARMS)
    optimiser = torch.optim.Adam(policy.parameters(), 0.05)
    used, torn, rewards = set(), 0, []
    for version in range(VERSIONS):
        versions.put((version, policy.state_dict(), checksum(policy.state_dict())))
        if version == VERSIONS // 2:
            actors[0].kill()
        acted_with, is_whole, seen, chosen, reward = experience.get(timeout=60)
        likelihood = torch.distributions.Categorical(logits=policy(seen)).log_prob(chosen)
        optimiser.zero_grad()
        (likelihood * (reward.mean() - reward)).mean().backward()
        optimiser.step()
        used.add(acted_with)
        torn += not is_whole
        rewards.append(reward.mean().item())

    experience.shutdown()
    for actor in actors:
        actor.join()
    print(f"the reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}")
    print(f"{len(used)} versions were acted on, and {torn} were seen half-written")


if __name__ == "__main__":
    main()
