"""The embedding callbacks against plain training, a sampler, and SMOTE on the inputs.

Each run appends a line to --results, and runs that are already there are not repeated:

    python -m benchmarks.embedding_quality --fashion FOLDER_WITH_THE_IDX_FILES
"""

import argparse
import gzip
import itertools
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from imblearn.over_sampling import SMOTE
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils.data import TensorDataset, WeightedRandomSampler

import imbtrain as it
from benchmarks.datasets import BINARY, MULTICLASS, load_splits
from benchmarks.embedding_models import Classifier, fit, mlp
from benchmarks.results import Results, print_comparison
from imbtrain.functional.metrics import average_precision

CALLBACKS = {
    "offset alone": partial(it.EmbeddingSMOTE, weight=0),
    "refit alone": partial(it.EmbeddingSMOTE, rows=0),
    "EmbeddingSMOTE": it.EmbeddingSMOTE,
    "EmbeddingBorderlineSMOTE": it.EmbeddingBorderlineSMOTE,
    "EmbeddingADASYN": it.EmbeddingADASYN,
    "EmbeddingMixup": it.EmbeddingMixup,
    "EmbeddingSpread": it.EmbeddingSpread,
    "EmbeddingSMOTE on BalancedSampler": it.EmbeddingSMOTE,
}
METHODS = ["plain", "WeightedRandomSampler", "input SMOTE", *CALLBACKS]
GROUPS = {
    "All tables": BINARY + MULTICLASS,
    "Other tables": [name for name in BINARY[1::2] + MULTICLASS[1::2] if name != "shuttle_multi"],
    "shuttle_multi": ["shuttle_multi"],
    "Long tail": ["long_tail"],
    "1:10,000": ["one_in_10000"],
}


def cnn():
    layers = [nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU()]
    return Classifier(nn.Sequential(*layers), 64, 10).to(memory_format=torch.channels_last)


def long_tail(folder, seed):
    """Fashion-MNIST with 3,000 down to 30 training images a class, and its whole test set."""

    def read(part):
        images, labels = (
            np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
            for name, header in [
                (f"{part}-images-idx3-ubyte.gz", 16),
                (f"{part}-labels-idx1-ubyte.gz", 8),
            ]
        )
        return (images.reshape(-1, 1, 28, 28) / np.float32(255) - 0.29) / 0.35, labels.astype(int)

    x, y = read("train")
    rng, sizes = np.random.default_rng(seed), np.geomspace(3000, 30, 10).round().astype(int)
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(y == c))[:n] for c, n in enumerate(sizes)]
    )
    return (x[rows], y[rows]), read("t10k")


def one_in_10000(seed):
    """Gaussian noise in 20 features, and rare rows in four clusters 4.5 from its centre."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(4, 20))
    centres *= 4.5 / np.linalg.norm(centres, axis=1, keepdims=True)

    def draw(rows=500_000, rare=50):
        x = rng.standard_normal((rows, 20), np.float32)
        x[:rare] += centres[rng.integers(4, size=rare)]
        return x, (np.arange(rows) < rare).astype(int)

    return draw(), draw(1_000_000, 100)


def load(name, seed, fashion):
    """Training and test data, a maker of networks, the batch size and the steps."""
    if name == "long_tail":
        return *long_tail(fashion, seed), cnn, 128, 700
    if name == "one_in_10000":
        return *one_in_10000(seed), partial(mlp, 20, 2), 256, 4000
    train, _, test = load_splits(name, seed)
    return train, test, partial(mlp, train[0].shape[1], int(train[1].max()) + 1), 128, 600


def run(method, seed, problem):
    train, test, build, batch_size, steps = problem()
    (x, y), sampler = train, None
    if method == "input SMOTE":
        smote = SMOTE(k_neighbors=min(5, np.bincount(y).min() - 1), random_state=seed)
        flat, y = smote.fit_resample(x.reshape(len(x), -1), y)
        x = flat.reshape(-1, *x.shape[1:])
    if method == "WeightedRandomSampler":
        sampler = WeightedRandomSampler(1 / np.bincount(y)[y], len(y))
    if method == "EmbeddingSMOTE on BalancedSampler":
        sampler = it.BalancedSampler(y, power=0.5, seed=seed)
    torch.manual_seed(seed)
    model, dataset = build(), TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    loader = it.DataLoader(dataset, batch_size, sampler is None, sampler, drop_last=True)
    fit(model, loader, steps, [CALLBACKS[method]("head")] if method in CALLBACKS else [])
    with torch.no_grad():
        logits = torch.cat([model(rows) for rows in torch.from_numpy(test[0]).split(500)])
    return {
        "AP": float(average_precision(logits.double().softmax(1), test[1])),
        "BA": balanced_accuracy_score(test[1], logits.argmax(1)),
    }


def report(table):
    for metric in ("BA", "AP"):
        scores = table.pivot(index=["set", "seed"], columns="method", values=metric)
        print_comparison(metric, scores, GROUPS, METHODS, "EmbeddingSMOTE")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", nargs="*", default=[*BINARY, *MULTICLASS, "long_tail", "one_in_10000"]
    )
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--results", type=Path, default="embedding_quality.jsonl")
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # values near zero are slow on a CPU
    results, rows = Results(args.results), []
    for name, seed in itertools.product(args.sets, range(args.seeds)):
        problem = cache(partial(load, name, seed, args.fashion))
        for method in args.methods:
            job = partial(run, method, seed, problem)
            rows.append(results.scores(job, set=name, seed=seed, method=method))
    report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
