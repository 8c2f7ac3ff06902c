"""Oversamples on two processes under each launcher. Only rank 1 has rare rows."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.parallel import DistributedDataParallel

import imbtrain as it
from imbtrain.callbacks.embedding import EmbeddingADASYN
from imbtrain.integrations.huggingface import Trainer
from tests.embedding.support import Module, loader, recalls, weights
from tests.integrations import support
from tests.support import quiet_trainer


class OwnShard(Module):
    def train_dataloader(self):
        return loader([(640, 0), (576, 64)][self.global_rank])


def run(callbacks, **options):
    module = OwnShard()
    quiet_trainer(
        callbacks=callbacks,
        max_epochs=4,
        devices=2,
        strategy="ddp",
        use_distributed_sampler=False,
        enable_checkpointing=len(callbacks) > 1,
    ).fit(module, **options)
    return module


class WithLoss(Module):
    def __init__(self):
        super().__init__()
        self.criterion = it.EmbeddingLoss(self.head)

    def forward(self, x, y=None):
        rows = self.encoder(x).relu()
        return self.head(rows) if y is None else self.criterion(rows, y)


def own_loop(module, loss_of, criterion, backward=torch.Tensor.backward):
    optimizer = module.configure_optimizers()
    for x, y in list(loader([(640, 0), (576, 64)][dist.get_rank()])) * 4:
        optimizer.zero_grad()
        backward(loss_of(x, y))
        optimizer.step()
    criterion.finish()
    return {"weights": weights(module), "recalls": recalls(module)}


def in_fabric():
    fabric, module = L.Fabric(accelerator="cpu", strategy="ddp", devices=2), WithLoss()
    fabric.launch()
    return own_loop(module, fabric.setup(module), module.criterion, fabric.backward)


def in_accelerate():
    accelerator, module = Accelerator(cpu=True), Module()
    encoder, head = accelerator.prepare(module.encoder, module.head)
    criterion = it.EmbeddingLoss(head)
    return own_loop(
        module, lambda x, y: criterion(encoder(x).relu(), y), criterion, accelerator.backward
    )


def around_ddp():
    module = WithLoss()
    wrapped = DistributedDataParallel(module)
    try:
        own_loop(module, wrapped.module, module.criterion)
    except RuntimeError as error:
        return str(error)


def in_hugging_face(folder):
    smote, calibrate, model = it.EmbeddingSMOTE(), it.Calibrate(), support.gpt2()
    options = {"label_smoothing_factor": 0.1, "save_strategy": "steps", "save_steps": 20}
    arguments = support.arguments(folder, max_steps=24, **options)
    data = {"train_dataset": support.texts(), "eval_dataset": support.texts((90, 30, 11))}
    Trainer(model, arguments, oversampling=smote, calibrate=calibrate, **data).train()
    assert len(calibrate.held_out.labels) == 131
    return {"weights": weights(model), "recalls": torch.tensor(support.balanced_accuracy(model))}


if __name__ == "__main__":
    folder, callback = Path(sys.argv[1]), EmbeddingADASYN("head")
    unbroken = run([callback, ModelCheckpoint(folder, "{epoch}", save_top_k=-1)])
    resumed = run([EmbeddingADASYN("head")], ckpt_path=folder / "epoch=1.ckpt")
    result = {"weights": weights(unbroken), "resumed": weights(resumed), **callback.stats()}
    result["loops"] = [in_fabric(), in_accelerate(), in_hugging_face(folder)]
    result["around DDP"] = around_ddp()
    torch.save(result, folder / f"rank{unbroken.global_rank}.pt")
    dist.barrier()
