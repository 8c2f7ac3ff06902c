"""Trains on two processes, then resumes halfway. Only rank 1 has rare rows."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from imbtrain.callbacks.embedding import EmbeddingADASYN
from tests.embedding.support import Module, loader, weights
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


if __name__ == "__main__":
    folder, callback = Path(sys.argv[1]), EmbeddingADASYN("head")
    unbroken = run([callback, ModelCheckpoint(folder, "{epoch}", save_top_k=-1)])
    resumed = run([EmbeddingADASYN("head")], ckpt_path=folder / "epoch=1.ckpt")
    result = {"weights": weights(unbroken), "resumed": weights(resumed), **callback.stats()}
    torch.save(result, folder / f"rank{unbroken.global_rank}.pt")
    torch.distributed.barrier()
