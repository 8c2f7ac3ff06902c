"""What each stored file was made from. Only names that the manual shows are used here."""

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import imbtrain as it

_ROWS = "--data.path train.csv --data.target label --trainer.max_steps 60"
_ACTIONS = "{approve: {fine: 0, fraud: amount}, review: {fine: 3, fraud: 3}}"
RUNS = {
    "table": f"{_ROWS} --ensemble TableModel --ensemble.folds 2 --costs.fp 10 --costs.fn amount",
    "network": f"{_ROWS} --network '{{use: MLP, hidden: [8]}}' --sampler UnderSampler "
    "--callbacks EmbeddingSMOTE --decision '{use: RecallFloor, recall: 0.6, confidence: 0.7}'",
    "ensemble": f"{_ROWS} --ensemble Bagging --ensemble.members 2 "
    f"--network '{{use: MLP, hidden: [8]}}' --costs.actions '{_ACTIONS}' "
    "--decision '{use: Budget, action: review, limit: 3, per: shop}'",
    "classes": "--data.path train.csv --data.target shop --trainer.max_steps 60 "
    "--network '{use: MLP, hidden: [8]}' --loss ExpectedCostLoss",
}


def network():
    return it.MLP(4, 2, hidden=[4])


ENSEMBLES = {
    "Bagging": lambda: it.Bagging(network, 2, members=2, steps=40, seed=0),
    "Stacking": lambda: it.Stacking(network, 2, folds=2, steps=40, seed=0),
    "RUSBoost": lambda: it.RUSBoost(network, 2, rounds=2, folds=2, steps=40, seed=0),
    "AdaOUBoost": lambda: it.AdaOUBoost(network, 2, subsets=2, folds=2, steps=40, seed=0),
    "TableModel": lambda: it.TableModel(4, 2, folds=2, steps=40, seed=0),
}

# Whole-number arithmetic, so that no release of a random generator can change the rows.
Y = (torch.arange(240) % 8 == 3).long()
X = torch.tensor(np.arange(1, 961) ** 2 * 7919 % 1009 / 300 - 1.7).float().view(-1, 4)
X += 1.5 * Y[:, None]
STEPS, SAVED_AT = 30, 20


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), nn.Linear(8, 2)
        self.batches = []

    def forward(self, x):
        return self.head(self.encoder(x))

    def training_step(self, batch, batch_idx):
        self.batches.append(batch[0])
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def oversampled():
    costs = it.CostMatrix.binary(fp=1, fn=20)
    callbacks = [it.EmbeddingSMOTE("head", seed=0), it.Calibrate("head", costs)]
    sampler = it.UnderSampler(Y, 0.25, seed=0)
    return callbacks, it.DataLoader(TensorDataset(X, Y), 25, sampler=sampler)


def refreshed():
    sampler = it.HardNegativeSampler(Y, 0.25, seed=0)
    loader = it.DataLoader(sampler.wrap(TensorDataset(X, Y)), 25, sampler=sampler)
    return [it.RefreshSampler(1)], loader


def streamed():
    stream = it.BalancedStream(list(TensorDataset(X, Y)), 0.25, seed=0)
    return [], it.DataLoader(stream, 25)


FITS = {"oversampled": oversampled, "refreshed": refreshed, "streamed": streamed}


def fit(callbacks, loader, resume=None):
    """The module after ``STEPS`` steps. Checkpoints come only from a callback that is given."""
    torch.manual_seed(0)
    module = Module()
    L.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=resume is None,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, loader, it.DataLoader(TensorDataset(X, Y), 240), ckpt_path=resume)
    return module
