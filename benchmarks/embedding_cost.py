"""What the embedding callbacks add to a step of a real Trainer.

python -m benchmarks.embedding_cost [mlp mlp_fast_loader cnn100 cnn1000 tokens]
"""

import argparse
import time

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import imbtrain as it
from benchmarks.embedding_models import Classifier, fit, mlp
from benchmarks.timing import print_header, print_row
from imbtrain.callbacks.embedding.oversampler import PERIOD

METHODS = {
    "none": lambda: [],
    "SMOTE": lambda: [it.EmbeddingSMOTE("head")],
    "Borderline": lambda: [it.EmbeddingBorderlineSMOTE("head")],
    "ADASYN": lambda: [it.EmbeddingADASYN("head")],
    "Mixup": lambda: [it.EmbeddingMixup("head")],
}


def cnn(classes):
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return Classifier(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), 128, classes)


class Tagger(Classifier):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())


def tagger(classes):
    return Tagger(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256)), 256, classes)


def data(rows, shape, classes):
    """Random rows, with class sizes that fall to a hundredth."""
    shares = 0.01 ** torch.linspace(0, 1, classes)
    y = torch.multinomial(shares, torch.Size(rows).numel(), replacement=True).view(rows)
    return TensorDataset(torch.randn(*rows, *shape), y)


# The network, its data, the batch size, the loader and the steps to time.
CASES = {
    "mlp": (lambda: mlp(32, 2), ((65536,), (32,), 2), 256, DataLoader, 10 * PERIOD),
    "mlp_fast_loader": (lambda: mlp(32, 2), ((65536,), (32,), 2), 256, it.DataLoader, 10 * PERIOD),
    "cnn100": (lambda: cnn(100), ((4352,), (3, 32, 32), 100), 128, DataLoader, PERIOD),
    "cnn1000": (lambda: cnn(1000), ((4352,), (3, 32, 32), 1000), 128, DataLoader, PERIOD),
    "tokens": (lambda: tagger(9), ((1024, 128), (64,), 9), 32, DataLoader, 2 * PERIOD),
}


class Clock(L.Callback):
    """Notes when each step starts, so a step's time includes loading its batch."""

    def __init__(self):
        self.ticks = []

    def on_train_batch_start(self, *_):
        self.ticks.append(time.perf_counter())


def step_seconds(case, dataset, method):
    """The time of each step in whole periods of the callbacks' work, after the first period."""
    build, _, batch_size, loader, steps = CASES[case]
    torch.manual_seed(0)
    clock = Clock()
    batches = loader(dataset, batch_size, shuffle=True)
    fit(build(), batches, PERIOD + steps + 1, [clock, *METHODS[method]()])
    return np.diff(clock.ticks[PERIOD:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--methods", nargs="+", default=list(METHODS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_header("Case", "Step without, ms", *args.methods)
    for case in args.cases:
        dataset, methods = data(*CASES[case][1]), ["none", *args.methods]
        rounds = [[step_seconds(case, dataset, m) for m in methods] for _ in range(args.rounds)]
        plain, *others = np.min(rounds, axis=0).mean(axis=1)  # each step at its best
        print_row(case, 1000 * plain, *(f"{seconds / plain:.2f}x" for seconds in others))


if __name__ == "__main__":
    main()
