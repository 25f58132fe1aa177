"""Trains under a framework, and prints what went wrong. test_frameworks.py runs it on each rank.

Each kind of data is trained on for three epochs, in which a worker is killed, with checkpoints at
steps and at each epoch's end. Then it is resumed from some of those.
"""

import logging
import os
import random
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # See ranks.py.
from ranks import leave_group
from torch.utils import data

import pickling_queue as pq

FRAMEWORK, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SAMPLES, BATCH, EPOCHS = 32, 4, 3
STEPS = SAMPLES // BATCH // RANKS


def sample(index):
    if index == 13 and data.get_worker_info() and not (mark := FOLDER / "died").exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    return {"index": index}


class Indexed(data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return sample(index)


class Stream(data.IterableDataset):
    """Only Lightning leaves it to the stream to split itself between the ranks."""

    def order(self):
        return range(SAMPLES)

    def __iter__(self):
        info, own = data.get_worker_info(), self.order()
        own = own[RANK::RANKS] if FRAMEWORK == "lightning" else own
        return map(sample, own[info.id :: info.num_workers] if info else own)


class Counting(Stream):
    epoch = 0

    def __len__(self):
        return SAMPLES // RANKS if FRAMEWORK == "lightning" else SAMPLES

    def order(self):
        self.epoch += 1
        return random.Random(self.epoch).sample(range(SAMPLES), SAMPLES)


def loader_of(kind, make=pq.DataLoader):
    options = {"num_workers": 2 if kind == "stream" else 1, "multiprocessing_context": "fork"}
    if kind == "shuffled":
        return make(Indexed(), BATCH, shuffle=True, **options)
    if kind == "sampled":
        return make(Indexed(), BATCH, sampler=data.SubsetRandomSampler(range(SAMPLES)), **options)
    if kind == "stream":
        return make(Stream(), BATCH, **options)
    if kind == "stream with no workers":
        return make(Stream(), BATCH)
    return make(Counting(), BATCH, persistent_workers=True, **options)


def with_lightning(kind, folder, checkpoint):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def train_dataloader(self):
            return loader_of(kind, data.DataLoader if kind == "shuffled" else pq.DataLoader)

        def val_dataloader(self):
            return data.DataLoader(range(2))

        def training_step(self, batch):
            self.seen.append((self.current_epoch, batch["index"].tolist()))
            return self.weight * torch.rand(())

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    keep = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    saves = [
        ModelCheckpoint(filename="step {step}", every_n_train_steps=STEPS, **keep),
        ModelCheckpoint(filename="step {step}", every_n_train_steps=STEPS + 1, **keep),
        ModelCheckpoint(filename="epoch {step}", save_on_train_epoch_end=True, **keep),
        ModelCheckpoint(filename="validation {step}", save_on_train_epoch_end=False, **keep),
    ]
    for name, one in enumerate(saves):
        one.__class__ = type(f"Saver{name}", (ModelCheckpoint,), {})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=EPOCHS,
        callbacks=[] if checkpoint else saves,
        enable_checkpointing=not checkpoint,
        **quiet,
    )
    lightning.seed_everything(0, workers=True)
    trainer.fit(model := Model(), ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt")
    return model.seen


def with_accelerate(kind, folder, checkpoint):
    import accelerate

    accelerator, seen, first = accelerate.Accelerator(cpu=True), [], 0
    torch.manual_seed(RANK)
    loader = accelerator.prepare(loader_of(kind))
    if checkpoint:
        loader.load_state_dict(torch.load(folder / checkpoint))
        first = int(checkpoint.split()[1]) // STEPS

    def save(name):
        if not (checkpoint or RANK):
            torch.save(loader.state_dict(), folder / f"{name} {len(seen)}")

    for epoch in range(first, EPOCHS):
        for batch in loader:
            seen.append((epoch, batch["index"].tolist()))
            save("step")
        save("epoch")
    accelerator.wait_for_everyone()
    return seen


def with_trainer(kind, folder, checkpoint):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def forward(self, index):
            self.seen.append(index.tolist())
            return {"loss": self.weight * torch.rand(())}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader_of("shuffled") if kind == "ours" else super().get_train_dataloader()

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        max_steps=STEPS * EPOCHS,
        save_strategy="no" if checkpoint else "steps",
        save_steps=1,
        dataloader_num_workers=1,
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    dataset, done = (
        Stream() if kind == "stream" else Indexed(),
        int((checkpoint or " 0").split()[-1]),
    )
    trainer = Trainer(model=(model := Model()), args=arguments, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=checkpoint and str(folder / f"checkpoint-{done}"))
    return [(step // STEPS, batch) for step, batch in enumerate(model.seen, done)]


def of_all_ranks(own):
    if RANKS > 1:
        dist.all_gather_object(everyones := [None] * RANKS, own)
    return [step for steps in (everyones if RANKS > 1 else [own]) for step in steps]


def has_each_sample_once(steps):
    steps = of_all_ranks(steps)
    epochs = [sorted(n for at, batch in steps if at == it for n in batch) for it in range(EPOCHS)]
    return epochs == [list(range(SAMPLES))] * EPOCHS


def orders(steps):
    return {tuple(n for at, batch in steps if at == it for n in batch) for it in range(EPOCHS)}


def main():
    train = globals()[f"with_{FRAMEWORK}"]
    kinds = ["shuffled", "sampled", "stream", "stream with no workers", "counting"]
    checkpoints = [f"step {STEPS + 1}", f"step {2 * STEPS}", f"epoch {STEPS}"]
    if FRAMEWORK == "trainer":
        kinds, checkpoints = ["shuffled", "stream", *["ours"] * (RANKS == 1)], checkpoints[:2]
    checkpoints += [f"validation {STEPS}"] * (FRAMEWORK == "lightning")
    if FRAMEWORK != "accelerate":
        pq.install(loader=True)
    for kind in kinds:
        (folder := FOLDER / kind).mkdir(exist_ok=True)
        whole, faults = train(kind, folder, None), []
        if not has_each_sample_once(whole):
            faults.append("the first run")
        if "no workers" not in kind and not (FOLDER / "died").exists():
            faults.append("no worker died")
        for checkpoint in checkpoints:
            steps = whole[: int(checkpoint.split()[1])] + train(kind, folder, checkpoint)
            # The later epochs must not be earlier ones again, and for a stream must be the same.
            is_alike = (
                steps == whole if kind == "counting" else len(orders(steps)) == len(orders(whole))
            )
            if not (has_each_sample_once(steps) and is_alike):
                faults.append(checkpoint)
        os.write(1, f"\n[rank {RANK}, {kind}: {faults or 'right'}]\n".encode())
        of_all_ranks([])
        (FOLDER / "died").unlink(missing_ok=True)
        of_all_ranks([])
    if RANKS > 1:
        leave_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
