"""How much each oversampler amplifies mislabelled rows, with and without the outlier guard.

Common training rows are relabelled as rare until they make up a given share of the rare class.
Amplification is their share of the new rows' ancestry, over their share of the rare class.
"""

import argparse
import itertools
import warnings

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import nn

from benchmarks.datasets import load_splits
from benchmarks.timing import print_header, print_row
from imbtrain.functional import adasyn, borderline_smote, smote

SETS = [
    "abalone_19", "coil2000", "hypothyroid", "mammography", "nass_crash", "oil_spill", "ozone_8hr",
    "pc1", "satimage", "yeast_me2",
]  # fmt: skip


def mislabel(y, share, seed):
    """Labels in which ``share`` of the rare rows are really common, and a mask of those rows."""
    count = round(y.sum() * share / (1 - share))
    flipped = np.zeros(len(y), bool)
    flipped[np.random.default_rng(seed).choice(np.flatnonzero(y == 0), count, False)] = True
    return y | flipped, torch.from_numpy(flipped)


def average_precision(x, y, held_out, seed):
    """Train a small network on ``x`` and ``y``, and score it on clean held-out rows."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
    optimiser = torch.optim.Adam(net.parameters(), 1e-2, fused=True)
    for batch in torch.randint(len(y), (300, 256)):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(x[batch]), y[batch].float()).backward()
        optimiser.step()
    return average_precision_score(held_out[1], net(torch.from_numpy(held_out[0])).detach())


def trial(method, guard, share, train, held_out, seed):
    y, flipped = mislabel(train[1], share, seed)
    result = method(train[0], y, guard=guard, generator=torch.Generator().manual_seed(seed))
    new = result.partner >= 0
    source, partner = (flipped[parent[new]].float() for parent in (result.source, result.partner))
    amplification = source.lerp(partner, result.gap[new]).mean() / (flipped.sum() / y.sum())
    return float(amplification), average_precision(result.x, result.y, held_out, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.1, 0.3])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "No row of classes")

    runs = []
    for name, seed in itertools.product(SETS, range(args.seeds)):
        train, validation, test = load_splits(name, seed)
        runs.append((train, test if args.split == "test" else validation, seed))
    print_header("Mislabelled", "Method", "Amplification", "guarded", "AP", "guarded", "Change")
    for share, method in itertools.product(args.shares, [smote, borderline_smote, adasyn]):
        off, on = (
            np.array([trial(method, guard, share, *run) for run in runs]) for guard in (False, True)
        )
        change = on[:, 1] - off[:, 1]
        print_row(
            f"{share:.0%}",
            method.__name__,
            *(part[:, 0].mean() if share else "" for part in (off, on)),
            off[:, 1].mean(),
            on[:, 1].mean(),
            f"{change.mean():+.3f} ± {change.std(ddof=1) / len(change) ** 0.5:.3f}",
        )


if __name__ == "__main__":
    main()
