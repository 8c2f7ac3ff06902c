"""Whether the outlier guard or ENN keeps SMOTE and ADASYN from multiplying mislabelled rows.

benchmarks.outliers defines amplification, and measures the guard on the real sets.
"""

import itertools
import warnings
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.datasets import load_splits
from benchmarks.outliers import SETS, mislabel, trial
from benchmarks.questions import IMAGES
from benchmarks.timing import print_header, print_row
from imbtrain.functional import adasyn, enn, smote

METHODS = {"SMOTE": smote, "ADASYN": adasyn}
SHARE = 0.1
SEEDS = 3


def alone(method, x, y, **options):
    return method(x, y, **options)


def enn_after(method, x, y, **options):
    return method(x, y, **options).then(enn, classes="all")


def enn_before(method, x, y, **options):
    return enn(x, y, classes=[1]).then(method, **options)


# Each is a pipeline, and whether the guard is on.
REMEDIES = {
    "alone": (alone, False),
    "guard": (alone, True),
    "ENN after": (enn_after, False),
    "ENN before": (enn_before, False),
}


def generated(seed, scale=1):
    """Two Gaussian classes in the plane at 1:22, which overlap a little."""
    y = (np.arange(1045 * scale) >= 1000 * scale).astype(int)
    x = np.random.default_rng(seed).standard_normal((len(y), 2), np.float32)
    x[y == 1] = 0.6 * x[y == 1] + [2.6, 1.8]
    return x, y


def trials(remedies, runs):
    """For each method and remedy, every run's amplification and average precision."""
    results = {}
    for (name, method), remedy in itertools.product(METHODS.items(), remedies):
        pipeline, guard = REMEDIES[remedy]
        results[name, remedy] = np.array(
            [trial(partial(pipeline, method), guard, SHARE, *run) for run in runs]
        )
    return results


def measure():
    warnings.filterwarnings("ignore", "No row of classes")
    test = generated(100, scale=20)
    plane = [(generated(seed), test, seed) for seed in range(10)]
    real = [
        (*load_splits(name, seed)[::2], seed)
        for name, seed in itertools.product(SETS, range(SEEDS))
    ]
    return trials(REMEDIES, plane), trials(["alone", "ENN after", "ENN before"], real)


def report(plane, real):
    print_header("Data", "Method", "Remedy", "Amplification", "Change in AP")
    for data, results in {"plane": plane, "real": real}.items():
        for (name, remedy), runs in results.items():
            change = runs[:, 1] - results[name, "alone"][:, 1]
            error = change.std(ddof=1) / len(change) ** 0.5
            amplification = f"{runs[:, 0].mean():.2f}"
            print_row(data, name, remedy, amplification, f"{change.mean():+.3f} ± {error:.3f}")

    x, y = generated(0)
    y, flipped = mislabel(y, SHARE, 0)
    figure = Figure(figsize=(11, 5), layout="constrained")
    grid = figure.subplots(len(METHODS), len(REMEDIES), sharex=True, sharey=True)
    for axes, (name, remedy) in zip(grid.flat, plane, strict=True):
        pipeline, guard = REMEDIES[remedy]
        generator = torch.Generator().manual_seed(0)
        result = pipeline(METHODS[name], x, y, guard=guard, generator=generator)
        new = result.partner >= 0
        tainted = new & (flipped[result.source] | flipped[result.partner])
        axes.scatter(*result.x[result.y == 0].T, s=4, color="silver", label="common")
        axes.scatter(*result.x[new & ~tainted].T, s=4, color="tab:blue", label="new")
        axes.scatter(*result.x[tainted].T, s=4, color="red", label="new, with a mislabelled parent")
        axes.scatter(*x[flipped].T, s=40, color="black", marker="x", label="mislabelled")
        axes.set(title=f"{name}, {remedy}", xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(IMAGES / "outliers.png", dpi=80)


if __name__ == "__main__":
    report(*measure())
