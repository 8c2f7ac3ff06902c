"""Time to a given average precision: training on all rows against undersampling.

python -m benchmarks.rare_events run [--fraud creditcard.csv] [--seeds 1 2 3]
python -m benchmarks.rare_events tune [--fraud creditcard.csv] --method all

A run is one Trainer.fit with a fixed number of steps and one calibrating validation at its end.
Tuning scores seed 0's validation rows; the timed runs use other seeds and their test rows.
"""

import argparse
import itertools
import logging
import time
import warnings
from typing import NamedTuple

import lightning as L
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import imbtrain as it
from benchmarks.timing import print_header, print_row

SCORING_BATCH = 8192


class Setting(NamedTuple):
    method: str  # "all", "under" or "hard"
    batch_size: int
    lr: float
    steps: int
    ratio: float | None = None
    weight_decay: float = 0.0
    refreshes: int = 0


# From tuning: the best setting on all rows first, then the best of each other kind for its time.
CHOSEN = {
    "generated": [
        Setting("all", 4096, 0.01, 1000, None, 0.6),
        Setting("all", 4096, 0.01, 500, None, 0.6),
        Setting("under", 1024, 0.03, 150, 0.02, 2.0),
        Setting("under", 1024, 0.03, 300, 0.02, 1.0),
        Setting("hard", 1024, 0.03, 200, 0.02, 1.0, 1),
    ],
    "fraud": [
        Setting("all", 4096, 0.01, 500, None, 0.3),
        Setting("all", 4096, 0.03, 150, None, 0.3),
        Setting("under", 512, 0.01, 50, 0.1, 1.0),
        Setting("under", 1024, 0.03, 500, 0.02, 0.1),
        Setting("hard", 512, 0.03, 400, 0.1, 0.1, 4),
    ],
}


def generated(rows, seed):
    """One positive in 10,000, from three overlapping clusters around Gaussian negatives."""
    centres = 5.5 * F.normalize(torch.randn(3, 20, generator=torch.Generator().manual_seed(0)))
    rng = np.random.default_rng(seed)
    x = torch.from_numpy(rng.standard_normal((rows, 20), np.float32))
    y = torch.zeros(rows, dtype=torch.int64)
    rare = rng.choice(rows, rows // 10_000, replace=False)
    x[rare], y[rare] = 0.8 * x[rare] + centres[rng.integers(3, size=len(rare))], 1
    return x, y


def splits(fraud, seed):
    """Training, validation and test rows."""
    if not fraud:
        sizes = (2_000_000, 500_000, 4_000_000)
        return [generated(rows, (seed, part)) for part, rows in enumerate(sizes)]
    table = pd.read_csv(fraud, engine="pyarrow").drop(columns="Time")
    table["Amount"] = np.log1p(table["Amount"])
    y = torch.tensor(table.pop("Class").to_numpy())
    x = torch.tensor(table.to_numpy(np.float32))
    rest, test = train_test_split(np.arange(len(y)), test_size=0.2, stratify=y, random_state=0)
    train, val = train_test_split(rest, test_size=0.25, stratify=y[rest], random_state=seed)
    x = (x - x[train].mean(0)) / x[train].std(0)
    return [(x[part], y[part]) for part in (train, val, test)]


class Model(L.LightningModule):
    """A 64-64 MLP whose output starts at the log odds of the batches that it will see."""

    def __init__(self, features, counts, setting):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(features, 64), nn.ReLU(True), nn.Linear(64, 64), nn.ReLU(True)
        )
        self.head = nn.Linear(64, 1)
        nn.init.constant_(self.head.bias, float((counts[1] / counts[0]).log()))
        self.setting = setting

    def forward(self, x):
        return self.head(self.body(x))[:, 0]

    def training_step(self, batch, batch_idx):
        x, y, *weight = batch
        return F.binary_cross_entropy_with_logits(self(x), y.float(), *weight)

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        setting = self.setting
        optimizer = torch.optim.AdamW(
            self.parameters(), setting.lr, weight_decay=setting.weight_decay, fused=True
        )
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / setting.steps)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def fit(setting, train, val, seed, thin=1):
    """A function from features to the calibrated probability of the rare class."""
    torch.manual_seed(seed)
    (x, y), prior = train, None
    if thin > 1:
        prior = (val[1].bincount() / len(val[1])).tolist()
        kept = torch.cat([val[1].nonzero(), (val[1] == 0).nonzero()[::thin]])[:, 0]
        val = [part[kept] for part in val]
    calibrate = it.Calibrate("head", prior=prior)
    dataset, sampler, callbacks = TensorDataset(x, y), None, [calibrate]
    if setting.method == "under":
        sampler = it.UnderSampler(y, setting.ratio)
    elif setting.method == "hard":
        sampler = it.HardNegativeSampler(y, setting.ratio)
        dataset = sampler.wrap(dataset)
    loader = it.DataLoader(dataset, setting.batch_size, sampler is None, sampler)
    if setting.refreshes:
        period = setting.steps // len(loader) // (setting.refreshes + 1) + 1
        callbacks.append(it.RefreshSampler(period, batch_size=SCORING_BATCH))
    model = Model(x.shape[1], sampler.class_counts if sampler else y.bincount(), setting)
    L.Trainer(
        accelerator="cpu",
        max_steps=setting.steps,
        val_check_interval=setting.steps,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, loader, it.DataLoader(TensorDataset(*val), SCORING_BATCH))

    @torch.no_grad()
    def probabilities(features):
        logits = torch.cat([model(part) for part in features.split(SCORING_BATCH)])
        return calibrate.probabilities(logits.double())[:, 1]

    return probabilities


def average_precision(probs, y):
    # Rows below every positive do not change it, and sorting millions of them is slow.
    counted = probs >= probs[y == 1].min()
    return float(average_precision_score(y[counted], probs[counted]))


def tune(args):
    train, val, _ = splits(args.fraud, 0)
    judge = val if args.fraud else generated(2_000_000, (0, 3))
    print_header(*Setting._fields, "s", "validation AP")
    grid = (args.batch_size, args.lr, args.steps, args.ratio, args.weight_decay, args.refreshes)
    for values in itertools.product(*grid):
        setting, start = Setting(args.method, *values), time.perf_counter()
        probabilities = fit(setting, train, val, 0)
        seconds = time.perf_counter() - start
        print_row(*setting, seconds, average_precision(probabilities(judge[0]), judge[1]))


def run(args):
    settings = CHOSEN["fraud" if args.fraud else "generated"]
    results = {case: [] for case in itertools.product(args.thin, settings)}
    for seed in args.seeds:
        train, val, (x, y) = splits(args.fraud, seed)
        fit(settings[-1]._replace(steps=20), train, val, seed)  # pays for lazy imports
        for (thin, setting), rows in results.items():
            start = time.perf_counter()
            probabilities = fit(setting, train, val, seed, thin)
            seconds = time.perf_counter() - start
            probs = probabilities(x)
            top = probs.topk(int(y.sum())).indices
            mean_ratio = probs.sum() / y.sum()
            top_rates = probs[top].mean(), y[top].double().mean()
            rows.append([seconds, average_precision(probs, y), mean_ratio, *top_rates])
    figures = ("s", "Test AP", "Mean p / rate", "Top rows: mean p", "rate", "AP by seed")
    print_header("thin", *Setting._fields, *figures)
    for (thin, setting), rows in results.items():
        by_seed = " ".join(f"{row[1]:.3f}" for row in rows)
        print_row(thin, *setting, *np.mean(rows, 0).tolist(), by_seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["run", "tune"])
    parser.add_argument("--fraud", help="the path of creditcard.csv; generated rows if left out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--thin", type=int, nargs="+", default=[1], help="validate on one negative in this many"
    )
    parser.add_argument("--method", choices=["all", "under", "hard"], default="under")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[512])
    parser.add_argument("--lr", type=float, nargs="+", default=[0.003, 0.01, 0.03])
    parser.add_argument("--steps", type=int, nargs="+", default=[100])
    parser.add_argument("--ratio", type=float, nargs="+", default=[None])
    parser.add_argument("--weight-decay", type=float, nargs="+", default=[0.0])
    parser.add_argument("--refreshes", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    {"run": run, "tune": tune}[arguments.command](arguments)
