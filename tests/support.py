"""Data, a module and a Trainer that many tests share."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

ROOT = Path(__file__).parents[1]


def shared_file(name):
    """A file of the real data sets, which are kept beside the repository."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path


def torchrun(module, *arguments):
    """Run ``module`` as two processes that meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    command = [*launcher, "-m", module, *map(str, arguments)]
    subprocess.run(
        command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=400
    )


def blobs(sizes, features=6, spread=1.0, seed=0):
    """Shuffled Gaussian classes. Their centres do not depend on the seed."""
    centres = torch.randn(len(sizes), features, generator=torch.Generator().manual_seed(1234))
    generator = torch.Generator().manual_seed(seed)
    y = torch.repeat_interleave(torch.tensor(sizes))
    y = y[torch.randperm(len(y), generator=generator)]
    return centres[y] * spread + torch.randn(len(y), features, generator=generator), y


class PlainModule(L.LightningModule):
    """A classifier that knows nothing of imbtrain. One output means a single logit."""

    def __init__(self, features=6, outputs=2, lr=1e-2):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 16))
        self.head = nn.Linear(16, outputs)
        self.lr = lr

    def forward(self, x):
        return self.head(self.encoder(x).relu())

    def loss(self, logits, y):
        if logits.shape[-1] == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], y.float())
        return F.cross_entropy(logits, y)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def quiet_trainer(trainer_class=L.Trainer, **options):
    """A CPU Trainer that prints and writes nothing unless asked to."""
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return trainer_class(**defaults | options)


def payments(rows, seed=0):
    """A table with an id, a date, a category, gaps and a rare label that depends on them."""
    rng = np.random.default_rng(seed)
    fraud = np.arange(rows) % 8 == 3
    days = np.datetime64("2024-01-01") + rng.integers(300, size=rows)
    return pd.DataFrame(
        {
            "ref": [f"P{100_000 + i}" for i in range(rows)],
            "day": days.astype(str),
            "shop": np.where(
                fraud & (rng.random(rows) < 0.5), "web", rng.choice(["web", "café", "fuel"], rows)
            ),
            "amount": rng.lognormal(5, 1.5, rows).round(2),
            "risk": np.where(
                rng.random(rows) < 0.1, np.nan, (rng.normal(size=rows) + 2 * fraud).round(4)
            ),
            "label": np.where(fraud, "fraud", "fine"),
        }
    )
