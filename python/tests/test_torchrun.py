"""Two ranks under real torchrun, with gloo."""

import os

from common import run_ranks, rust_example, script


def torchrun(directory, code, *args):
    output = run_ranks(script(directory, code), *args)
    return sorted(rank for rank in range(2) if f"[rank {rank} agrees]" in output)


RANKS = """
    import ranks, torch, torch.distributed.nn, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    def train(is_ours):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(64, 1000), torch.randn(64, 1))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1))
        optimiser, sampler = torch.optim.SGD(model.parameters(), 0.001), DistributedSampler(data)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            batches = iter(DataLoader(data, 8, sampler=sampler, num_workers=2))
            assert isinstance(batches._worker_result_queue, pq.Queue) == is_ours
            for x, y in batches:
                optimiser.zero_grad()
                (model(x) - y).square().mean().backward()
                optimiser.step()
        return model.module.weight

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        stock = train(False)
        pq.install()
        assert train(True).equal(stock)
        print(f"[rank {dist.get_rank()} agrees]")
        ranks.leave_group()
"""


def test_two_ranks_train_as_with_the_stock_loader(tmp_path):
    assert torchrun(tmp_path, RANKS) == [0, 1]


FED = """
    import ranks, os, subprocess, sys, torch, torch.distributed.nn, torch.distributed as dist

    def gather(value):
        values = [None, None]
        dist.all_gather_object(values, value)
        return values

    dist.init_process_group("gloo")
    batches = pq.Queue.create(f"batches-{os.getpid()}", 2, tensors="torch")
    feeder = subprocess.Popen([sys.argv[1], f"batches-{os.getpid()}"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 1))
    for is_evaluation in False, True, False, True:
        seen, steps = [], 0
        for indices, data in iter(lambda: batches.get(timeout=60), None):
            assert (data == indices[:, None]).all()
            seen, steps = seen + indices.tolist(), steps + 1
            if not is_evaluation:
                # A rank with a step too many would wait here for the other.
                model(data).sum().backward()
        seen = sorted(sum(gather(seen), []))
        if is_evaluation:
            assert seen == list(range(11))
        else:
            assert gather(steps) == [2, 2] and set(seen) == set(range(11))
    assert feeder.wait() == 0
    del model
    print(f"[rank {dist.get_rank()} agrees]")
    ranks.leave_group()
"""


def test_rust_loaders_feed_two_ranks_in_equal_steps(tmp_path):
    assert torchrun(tmp_path, FED, rust_example("feeder")) == [0, 1]


def test_ranks_share_one_cache_by_name(tmp_path):
    code = """
        import os, ranks, sys, torch, torch.distributed as dist
        from torch.utils.data import DistributedSampler

        class Images(torch.utils.data.Dataset):
            def __len__(self):
                return 64

            def __getitem__(self, index):
                return torch.full([10_000], index)

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            data = pq.cached(Images(), name=sys.argv[1])
            sampler = DistributedSampler(data)
            for epoch in range(2):
                sampler.set_epoch(epoch)
                got = torch.cat(list(pq.DataLoader(data, 8, sampler=sampler, num_workers=2)))
                assert got.equal(torch.tensor(list(sampler))[:, None].expand(-1, 10_000))
                dist.barrier()
            stats = data.stats()
            assert (stats.misses, stats.hits, stats.samples) == (64, 64, 64)
            assert stats.bytes < 1.01 * 64 * 80_000
            print(f"[rank {dist.get_rank()} agrees]")
            ranks.leave_group()
    """
    assert torchrun(tmp_path, code, f"images-{os.getpid()}") == [0, 1]
