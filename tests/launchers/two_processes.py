"""Train under each launcher, and save what this rank saw: torchrun ... two_processes FOLDER."""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils import data

import imbtrain as it
from tests.support import PlainModule, blobs, quiet_trainer

X, Y = blobs([4900, 100])
NUMBERED = data.TensorDataset(torch.arange(len(Y)), Y)
ITEMS = [(row, label) for row, label in enumerate(Y.tolist())]
BATCH = 25


def sampler():
    return it.UnderSampler(Y, 0.25)


def batches():
    return data.BatchSampler(sampler(), BATCH, False)


def stream():
    return it.BalancedStream(ITEMS, 0.25, buffer_size=1000)


class OwnSampler:
    def __init__(self):
        self.base = sampler()

    def __len__(self):
        return len(self.base)

    def __iter__(self):
        return iter(self.base)


LOADERS = {
    "within a user's sampler": lambda: data.DataLoader(NUMBERED, BATCH, sampler=OwnSampler()),
    "sampler": lambda: data.DataLoader(NUMBERED, BATCH, sampler=sampler()),
    "our loader": lambda: it.DataLoader(NUMBERED, BATCH, sampler=sampler()),
    "batch sampler": lambda: data.DataLoader(NUMBERED, batch_sampler=batches()),
    "batch sampler in our loader": lambda: it.DataLoader(NUMBERED, batch_sampler=batches()),
    "batch sampler as sampler": lambda: data.DataLoader(NUMBERED, None, sampler=batches()),
    "shuffle": lambda: it.DataLoader(NUMBERED, BATCH, shuffle=True),
    "stream": lambda: it.DataLoader(stream(), BATCH),
    "stream with a worker": lambda: it.DataLoader(stream(), BATCH, num_workers=1),
}


def two_epochs(loader):
    return [torch.cat([rows for rows, _ in loader]) for _ in range(2)]


def in_a_trainer(package, in_hook, build):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.epochs = nn.Parameter(torch.ones(())), [[], []]

        def train_dataloader(self):
            return build() if in_hook else built

        def training_step(self, batch):
            self.epochs[self.current_epoch].append(batch[0])
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    built, module = build(), Module()
    quiet_trainer(package.Trainer, strategy="ddp", devices=2, max_epochs=2).fit(module)
    return [torch.cat(epoch) for epoch in module.epochs]


def in_fabric(build):
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    return two_epochs(fabric.setup_dataloaders(build()))


def in_accelerate(build, prepare=True, **config):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    return two_epochs(accelerator.prepare(build()) if prepare else build())


def in_hugging_face(folder, streamed):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, rows, labels):
            seen.append(rows)
            return {"loss": self.weight.square().sum() + self.bias.sum()}

    class Sampled(Trainer):
        def _get_train_sampler(self, *_):
            return sampler()

    def collate(items):
        return dict(zip(("rows", "labels"), data.default_collate(items), strict=True))

    seen, length = [], {"max_steps": 20} if streamed else {"num_train_epochs": 2}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(folder, per_device_train_batch_size=BATCH, **length, **quiet)
    rows = stream() if streamed else NUMBERED
    Sampled(Model(1, 1), arguments, data_collator=collate, train_dataset=rows).train()
    return list(torch.cat(seen).chunk(2))


class FSDPOnCPU(FSDPStrategy):
    def _setup_model(self, model):
        on_cpu = partial(FullyShardedDataParallel.__init__, device_id=torch.device("cpu"))

        def build(self, *args, device_id, **kwargs):
            on_cpu(self, *args, **kwargs)

        with patch.object(FullyShardedDataParallel, "__init__", build):
            return super()._setup_model(model)

    # Lightning would offload the weights to the CPU, which frees them if they are there already.
    def lightning_module_state_dict(self):
        return self.model.state_dict()

    def optimizer_state(self, optimizer):
        return {}


def sharded(folder, strategy, head):
    """What Calibrate and RefreshSampler learnt, with extra passes at checkpoints and the end."""
    torch.manual_seed(0)
    x, y, module = X[:801], Y[:801], PlainModule()
    hard = it.HardNegativeSampler(y, 0.25, seed=0)
    mixed, rows = it.SMOTESampler(x, y, undersampler=hard, seed=0), data.TensorDataset(x, y)
    calibrate, saver = it.Calibrate(head), ModelCheckpoint(folder, "run", every_n_train_steps=7)
    callbacks = [calibrate, it.RefreshSampler(1, head, batch_size=195), saver]
    connector = "lightning.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector"
    with patch(f"{connector}._check_strategy_and_fallback"):  # it allows FSDP only on CUDA
        trainer = quiet_trainer(
            strategy=strategy,
            devices=2,
            max_steps=9,
            callbacks=callbacks,
            enable_checkpointing=True,
        )
    trainer.fit(
        module,
        it.DataLoader(hard.wrap(it.Interpolated(rows)), 16, sampler=mixed),
        data.DataLoader(rows, 128),
    )
    return {
        "calibrator": calibrate.calibrator.state_dict(),
        "saved": it.Calibrate.from_checkpoint(saver.best_model_path).calibrator.state_dict(),
        "learnt": mixed.state_dict()["learnt"],
    }


def main(folder):
    launchers = {
        "Lightning": partial(in_a_trainer, L, True),
        "pytorch_lightning, built beforehand": partial(in_a_trainer, pytorch_lightning, False),
        "Fabric": in_fabric,
    }
    accelerated = {
        "Accelerate": in_accelerate,
        "Accelerate, dispatched": partial(in_accelerate, dispatch_batches=True),
        "Accelerate, not dispatched": partial(in_accelerate, dispatch_batches=False),
        "Accelerate, not prepared": partial(in_accelerate, prepare=False),
    }
    draws = {}

    def draw(launchers):
        for launcher, run in launchers.items():
            for name, build in LOADERS.items():
                torch.seed()  # the ranks must agree on a seed by themselves
                # Accelerate cannot dispatch that form, whichever the sampler.
                if (launcher, name) != ("Accelerate, dispatched", "batch sampler as sampler"):
                    draws[launcher, name] = run(build)

    draw(launchers)
    sharding = {
        "ddp": sharded(folder / "ddp", DDPStrategy(), None),
        "whole": sharded(folder / "whole", FSDPOnCPU(), None),
        "by layer": sharded(folder / "layers", FSDPOnCPU(auto_wrap_policy={nn.Linear}), "head"),
    }
    draw(accelerated)
    for name in ("sampler", "stream"):
        draws["Hugging Face", name] = in_hugging_face(folder, streamed=name == "stream")
    torch.save({"draws": draws, "sharding": sharding}, folder / f"rank{dist.get_rank()}.pt")
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
