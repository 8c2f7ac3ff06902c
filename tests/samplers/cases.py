"""Every sampler, built on the same rows, and a module that records what it is fed."""

import torch
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

import imbtrain as it
from imbtrain.samplers import BorderlineSMOTESampler
from tests.support import PlainModule, blobs

X, Y = blobs([300, 23, 60])
ROWS = TensorDataset(X, Y)


def scored(**options):
    sampler = it.HardNegativeSampler(Y, 0.5, **options)
    sampler.update(X[:, 0].sigmoid())
    return sampler


BUILDERS = {
    "under": lambda **o: it.UnderSampler(Y, 0.5, **o),
    "over": lambda **o: it.OverSampler(Y, 0.5, **o),
    "balanced": lambda **o: it.BalancedSampler(Y, 0.5, **o),
    "replacement": lambda **o: it.BalancedSampler(Y, replacement=True, **o),
    "weighted": lambda **o: it.WeightedSampler(X[:, 0].abs() + Y, 101, labels=Y, **o),
    "cluster": lambda **o: it.ClusterSampler(X, Y, 0.5, **o),
    "hard": scored,
    "smote": lambda **o: it.SMOTESampler(X, Y, 0.5, **o),
    "adasyn": lambda **o: it.ADASYNSampler(X, Y, 0.5, **o),
    "borderline": lambda **o: BorderlineSMOTESampler(X, Y, 0.5, **o),
    "cluster+smote": lambda **o: it.SMOTESampler(
        X, Y, undersampler=BUILDERS["cluster"](seed=0), **o
    ),
    "hard+smote": lambda **o: it.SMOTESampler(X, Y, undersampler=scored(seed=0), **o),
}


def dataset_for(sampler, rows=ROWS):
    if isinstance(sampler, it.SMOTESampler):
        rows, sampler = it.Interpolated(rows), sampler.undersampler
    return sampler.wrap(rows) if isinstance(sampler, it.HardNegativeSampler) else rows


def sources(indices):
    return torch.tensor([getattr(index, "source", index) for index in indices])


class RowByRow(Dataset):
    """The same rows with no batched fetching, so that workers really start."""

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return ROWS[row]


class Recorder(PlainModule):
    def __init__(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            super().__init__(outputs=3)
        self.batches = []

    def training_step(self, batch, batch_idx):
        x, y, *weight = batch
        self.batches.append(x)
        losses = F.cross_entropy(self(x), y, reduction="none")
        return (losses * weight[0] if weight else losses).mean()

    def weights(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters()])
