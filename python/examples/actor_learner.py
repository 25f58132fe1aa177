"""Actors feed a learner, which publishes versioned weights that are never seen half-written.

    python python/examples/actor_learner.py

The learner never writes to weights that it has published. `pq.share` makes one copy of each
version, and every actor is sent a handle to it. The copy goes when its last reader moves on, so no
lock is needed, and killing an actor harms nobody. One is killed half-way to show that.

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


def act(seed: int, inbox: pq.Queue[Any], experience: pq.Queue[Any]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy = nn.Linear(ARMS, ARMS)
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


def publish(version: int, policy: nn.Module, inboxes: list[pq.Queue[Any]]) -> None:
    weights = pq.share(policy.state_dict())
    for inbox in inboxes:
        # An inbox holds the newest version only, so a slow or dead actor keeps just one alive.
        with contextlib.suppress(Empty):
            inbox.get_nowait()
        inbox.put((version, weights, checksum(weights)))


def main() -> None:
    torch.set_num_threads(1)
    ctx = pq.get_context()
    experience, inboxes = ctx.Queue(ACTORS), [ctx.Queue(1) for _ in range(ACTORS)]
    actors = [
        ctx.Process(target=act, args=(seed, inbox, experience), daemon=True)
        for seed, inbox in enumerate(inboxes)
    ]
    for actor in actors:
        actor.start()

    torch.manual_seed(0)
    policy = nn.Linear(ARMS, ARMS)
    optimiser = torch.optim.Adam(policy.parameters(), 0.05)
    used, torn, rewards = set(), 0, []
    for version in range(VERSIONS):
        publish(version, policy, inboxes)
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

    for queue in experience, *inboxes:
        queue.shutdown()
    for actor in actors:
        actor.join()
    print(f"the reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}")
    print(f"{len(used)} versions were acted on, and {torn} were seen half-written")


if __name__ == "__main__":
    main()
