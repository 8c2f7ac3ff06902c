"""The ensembles of any network: how much packing saves, and how the methods score.

python -m benchmarks.ensembles speed
python -m benchmarks.ensembles scores
"""

import argparse
import logging
import warnings
from functools import partial

import lightning as L
import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch.utils.data import TensorDataset

import imbtrain as it
from benchmarks.datasets import load_splits
from benchmarks.timing import fastest_times, print_header, print_row
from imbtrain.ensembles import AdaOUBoost, Bagging, RUSBoost, Stacking
from imbtrain.models import MLP, Classifier

MEMBERS = 8
METHODS = {
    "Bagging": Bagging,
    "SMOTE bagging": partial(Bagging, resample="smote"),
    "RUSBoost": RUSBoost,
    "AdaOUBoost": AdaOUBoost,
    "Stacking": Stacking,
}


def one_after_another(network, x, y, steps):
    """Training alone, with imbtrain's fast loader and the same optimizer: no calibration."""
    dataset = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    for member in range(MEMBERS):
        sampler = it.UnderSampler(y, 0.25, seed=member)
        model = Classifier(network(), optimizer=partial(torch.optim.AdamW, lr=3e-3, fused=True))
        L.Trainer(max_steps=steps, barebones=True).fit(
            model, it.DataLoader(dataset, 128, sampler=sampler)
        )


def together(network, x, y, steps):
    Bagging(network, 2, members=MEMBERS, steps=steps).fit(x, y)


def speed(steps=400):
    print_header("set", "hidden layers", "one after another (s)", "Bagging.fit (s)", "speed-up")
    for name, hidden in [
        ("mammography", (64, 32)),
        ("credit_kaggle2011", (64, 32)),
        ("coil2000", (128, 128)),
    ]:
        (x, y), *_ = load_splits(name, 0)
        arguments = (partial(MLP, x.shape[1], 2, hidden), x, y, steps)
        calls = {way: partial(way, *arguments) for way in (one_after_another, together)}
        slow, fast = fastest_times(calls, budget=2, rounds=3).values()
        print_row(name, hidden, slow, fast, slow / fast)


def scores(splits=3):
    print_header("AP (expected / true positives)", *METHODS)
    for name in ("mammography", "ozone_8hr"):
        found = {method: [] for method in METHODS}
        for seed in range(splits):
            (x, y), _, (test, labels) = load_splits(name, seed)
            for method, kind in METHODS.items():
                model = kind(partial(MLP, x.shape[1], 2), 2, seed=seed).fit(x, y)
                probs = model.predict_proba(test)[:, 1].numpy()
                found[method].append(
                    (average_precision_score(labels, probs), probs.mean() / labels.mean())
                )
        print_row(name, *("{:.3f} ({:.2f})".format(*np.mean(v, 0)) for v in found.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "scores"])
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    {"speed": speed, "scores": scores}[parser.parse_args().part]()
