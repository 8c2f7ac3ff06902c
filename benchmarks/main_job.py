"""Does rebalancing, calibrating and deciding by cost beat plain training?

python -m benchmarks.main_job [--steps 500] [--splits 5] [SET ...]
"""

import argparse
import logging
import warnings

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import imbtrain as it
from benchmarks.datasets import load_splits
from benchmarks.timing import print_header, print_row

COSTS = it.CostMatrix.binary(fp=1, fn=20)


class Model(L.LightningModule):
    """A module that knows nothing of imbtrain."""

    def __init__(self, features):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def trained(train, val, seed, steps, rebalance):
    L.seed_everything(seed, verbose=False)
    model, calibrate = Model(train[0].shape[1]), it.Calibrate("head", costs=COSTS)
    sampler = it.UnderSampler(train[1], ratio=0.1) if rebalance else None
    trainer = L.Trainer(
        callbacks=[it.EmbeddingSMOTE("head"), calibrate] if rebalance else [calibrate],
        max_steps=steps,
        val_check_interval=steps,
        check_val_every_n_epoch=None,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = it.DataLoader(TensorDataset(*train), 256, not rebalance, sampler)
    trainer.fit(model, loader, it.DataLoader(TensorDataset(*val), 4096))
    return model.eval(), calibrate


def measure(name, seed, steps):
    train, val, (x, y) = ([*map(torch.tensor, part)] for part in load_splits(name, seed))
    plain, plain_calibrate = trained(train, val, seed, steps, rebalance=False)
    model, calibrate = trained(train, val, seed, steps, rebalance=True)
    with torch.no_grad():
        decided = [plain(x).argmax(1), plain_calibrate.decide(plain(x)), calibrate.decide(model(x))]
        probs, acted = calibrate.probabilities(model(x))[:, 1], decided[2] == 1
    costs = [COSTS.incurred(actions, y).mean() for actions in decided]
    return [*costs, probs.mean(), y.float().mean(), probs[acted].mean(), y[acted].float().mean()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["mammography", "ozone_8hr", "nass_crash"])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--splits", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print_header(
        "Set", "Plain, argmax", "Plain, `Calibrate`", "All three steps", "Over argmax",
        "Minus `Calibrate` alone", "Predicted / true rate", "Among rows acted on",
    )  # fmt: skip
    for name in options.sets:
        runs = np.array([measure(name, seed, options.steps) for seed in range(options.splits)])
        mean, gap = runs.mean(0), runs[:, 2] - runs[:, 1]
        print_row(
            name,
            *(f"{cost:.3f}" for cost in mean[:3]),
            f"{mean[2] / mean[0]:.2f}",
            f"{gap.mean():+.3f} ± {gap.std(ddof=1) / len(gap) ** 0.5:.3f}",
            "{:.4f} / {:.4f}".format(*mean[3:5]),
            "{:.3f} / {:.3f}".format(*mean[5:]),
        )
