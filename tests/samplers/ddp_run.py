"""Train on two ranks, and save what each saw: ddp_run FOLDER DEVICES NODES."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import imbtrain as it
from tests.samplers.cases import BUILDERS, ROWS, Recorder, RowByRow, Y, dataset_for
from tests.support import quiet_trainer


def main(folder, devices, nodes):
    def fit(loader, *callbacks, resume=None, epochs=3):
        model = Recorder()
        trainer = quiet_trainer(
            strategy="ddp",
            devices=devices,
            num_nodes=nodes,
            max_epochs=epochs,
            callbacks=list(callbacks),
            enable_checkpointing=any(isinstance(c, ModelCheckpoint) for c in callbacks),
        )
        trainer.fit(model, loader, it.DataLoader(ROWS, 200), ckpt_path=resume)
        return model

    def refreshed(*callbacks, resume=None):
        sampler = BUILDERS["hard+smote"](seed=0)
        rows = dataset_for(sampler, RowByRow())
        loader = it.DataLoader(rows, 24, sampler=sampler, num_workers=1)
        model = fit(loader, it.RefreshSampler(1), *callbacks, resume=resume)
        return {"weights": model.weights(), "learnt": sampler.state_dict()["learnt"]}

    # Built before the process group exists, and with another seed in each process.
    torch.seed()
    sampler = it.UnderSampler(Y, 0.5)
    stream = it.BalancedStream(list(ROWS), 0.5, buffer_size=64)
    seen = {
        "sampler": fit(torch.utils.data.DataLoader(ROWS, 16, sampler=sampler), epochs=1).batches,
        "seed": sampler.seed,
        "stream": fit(it.DataLoader(stream, 8, num_workers=2), epochs=1).batches,
        "unbroken": refreshed(
            ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
        ),
        "resumed": refreshed(resume=folder / "step=4.ckpt"),
    }
    torch.save(seen, folder / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
