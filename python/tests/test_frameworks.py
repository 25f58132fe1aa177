"""`pq.DataLoader` under Lightning, accelerate and the Hugging Face Trainer, and `install`."""

import re

import pytest
from common import ROOT, need_torch_for_transformers, run_ranks, run_script


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", ["lightning", "accelerate", "trainer"])
def test_each_sample_comes_once_in_every_epoch_after_a_kill_or_a_resume(tmp_path, framework, ranks):
    if framework == "trainer":
        need_torch_for_transformers()
    __import__("transformers" if framework == "trainer" else framework)
    output = run_ranks(ROOT / "python/tests/trainings.py", framework, tmp_path, ranks=ranks)
    verdicts = re.findall(r"^\[rank \d, (.*): (.*)\]$", output, re.MULTILINE)
    assert len(verdicts) == ranks * (5 if framework != "trainer" else 4 - ranks)
    assert [it for it in verdicts if it[1] != "right"] == []


def test_what_accelerate_prepares_keeps_the_options_and_the_state(tmp_path):
    code = """
        import accelerate, pytest, torch
        from torch.utils.data import DataLoader

        def make():
            return pq.DataLoader({0: 0, 1: 1, 3: 3}, sampler=range(4), skip_bad_samples=True)

        prepare, ours = accelerate.Accelerator(cpu=True).prepare, make()
        assert not hasattr(prepare(DataLoader(range(4))).base_dataloader, "report")
        next(iter(ours))
        (later := make()).load_state_dict(ours.state_dict())
        print(torch.cat(list(prepare(later))).tolist(), len(later.report().skipped))
        with pytest.raises(RuntimeError, match="a framework runs a copy of it"):
            later.state_dict()
        list(DataLoader(range(2), timeout=ours.timeout))
        assert ours.state_dict()["progress"]

        def seedable():
            shuffled = pq.DataLoader(range(9), shuffle=True)
            return accelerate.data_loader.prepare_data_loader(shuffled, use_seedable_sampler=True)

        list(first := seedable())
        (second := seedable()).load_state_dict(first.state_dict())
        assert list(first) == list(second)
    """
    assert run_script(tmp_path, code) == "[1, 3] 1\n"


def test_install_adopts_the_loaders_that_are_made_afterwards_and_their_subclasses(tmp_path):
    code = """
        import copy, os, pickle, sys
        from torch.utils.data import DataLoader
        from torchdata.stateful_dataloader import StatefulDataLoader

        class Numbers:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                if index == 2 and not os.path.exists(mark := f"{sys.argv[1]}/died"):
                    open(mark, "w").close(), os.kill(os.getpid(), 9)
                return index

        class Graphs(DataLoader):
            def __init__(self, dataset, **options):
                self.device = "none of ours"
                DataLoader.__init__(self, dataset, **options)

        class ReadsAhead(DataLoader):
            def __iter__(self):
                return iter(list(super().__iter__()))

        early = DataLoader(range(4))
        pq.install(loader=True)
        pq.install()
        assert type(early) is DataLoader and not hasattr(early, "state_dict")
        assert type(StatefulDataLoader(range(4))) is StatefulDataLoader
        for kind in DataLoader, Graphs, ReadsAhead:
            made = kind(Numbers(), num_workers=1, multiprocessing_context="fork")
            for one in made, copy.copy(made), pickle.loads(pickle.dumps(made)):
                assert [*map(int, one)] == [0, 1, 2, 3] and one.report().replaced == 1
                os.remove(f"{sys.argv[1]}/died")
            print(isinstance(one, kind), hasattr(one, "state_dict"))
    """
    assert run_script(tmp_path, code, tmp_path) == "True True\nTrue True\nTrue False\n"


AFTER_FIT = """
    import logging, sys, warnings, lightning, torch
    warnings.simplefilter("ignore"), logging.disable(logging.WARNING)

    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(12))

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            print(int(batch), end=" ")

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(()))], 0.1)

    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    for steps, checkpoint in (4, None), (8, sys.argv[1]):
        trainer = lightning.Trainer(max_steps=steps, enable_checkpointing=False, **quiet)
        trainer.fit(Model(), pq.DataLoader(Numbers()), ckpt_path=checkpoint)
        trainer.save_checkpoint(sys.argv[1])
"""


def test_a_checkpoint_from_after_fit_keeps_the_batch_that_lightning_had_read_ahead(tmp_path):
    assert run_script(tmp_path, AFTER_FIT, tmp_path / "a.ckpt").split() == list("01234567")
