"""BalancedSampler beside the balancing samplers of other packages.

python -m benchmarks.sampler_peers
"""

import sys
from functools import partial
from types import ModuleType

import numpy as np
import torch
from pytorch_metric_learning.samplers import MPerClassSampler

import imbtrain as it
from benchmarks.samplers import exhaust, rare_labels
from benchmarks.timing import fastest_times, print_header, print_row

# torchsampler imports torchvision only to read the labels of its datasets, and here gets them.
sys.modules.setdefault("torchvision", ModuleType("torchvision"))
from torchsampler import ImbalancedDatasetSampler  # noqa: E402

SAMPLERS = {
    "BalancedSampler": it.BalancedSampler,
    "torchsampler": lambda y: ImbalancedDatasetSampler(y, y),
    "MPerClassSampler": lambda y: MPerClassSampler(y, m=128, length_before_new_iter=len(y)),
}


def one_epoch(build, labels):
    exhaust(build(labels))


if __name__ == "__main__":
    shares = 1 / np.arange(1, 101)
    long_tail = np.random.default_rng(0).choice(100, 200_000, p=shares / shares.sum())
    print_header("Labels", *(f"{name}, s" for name in SAMPLERS), "Ratio to the faster")
    for case, labels in {
        "20,000 rows, 1:100": rare_labels(20_000, 0.01),
        "200,000 rows, 1:100": rare_labels(200_000, 0.01),
        "200,000 rows, 100 classes": torch.from_numpy(long_tail),
    }.items():
        calls = {
            name: partial(one_epoch, build, labels.numpy()) for name, build in SAMPLERS.items()
        }
        ours, *peers = fastest_times(calls, budget=0.5).values()
        print_row(case, ours, *peers, min(peers) / ours)
