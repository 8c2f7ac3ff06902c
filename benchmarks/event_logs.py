"""The default model against LightGBM on generated logs, whose signal sits in ids.

python -m benchmarks.event_logs [CASES] [--seeds 3]
"""

import argparse
import time

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import TargetEncoder

import imbtrain as it
from benchmarks.timing import print_header, print_row

IDS = ["campaign", "page"]
# The training rows, the campaigns, whether ids are integers, and whether their effects drift.
CASES = {
    "5,000 ids": (200_000, 5000, False, False),
    "5,000 integer codes": (200_000, 5000, True, False),
    "5,000 ids with drift": (200_000, 5000, False, True),
    "500,000 ids": (1_000_000, 500_000, False, False),
}


def log(rows, campaigns, as_integers, drifts, seed):
    """Training rows, then a quarter as many later ones, with each row's true probability."""
    rng, total = np.random.default_rng(seed), rows + rows // 4
    popularity = 1 / (np.arange(campaigns) + 50) ** 0.7
    campaign = rng.permutation(campaigns)[
        rng.choice(campaigns, total, p=popularity / popularity.sum())
    ]
    page, x, day = (
        rng.integers(300, size=total),
        rng.normal(size=(total, 4)),
        np.linspace(0, 100, total),
    )
    first, second = rng.normal(0, 1.5, (2, campaigns))[:, campaign]
    turn = drifts * day * np.pi / 150
    odds = np.cos(turn) * first + np.sin(turn) * second + rng.normal(0, 0.7, 300)[page]
    truth = expit(odds + 0.7 * x[:, 0] + 0.5 * x[:, 1] * x[:, 2] - 6)
    frame = pd.DataFrame(x).add_prefix("x").assign(campaign=campaign, page=page)
    if drifts:
        frame["day"] = day
    if not as_integers:
        frame[IDS] = "id" + frame[IDS].astype(str)
    y = rng.random(total) < truth
    return frame[:rows], y[:rows], frame[rows:], y[rows:], truth[rows:]


def ours(train, y, test, drifts, seed):
    data = {"time": "day"} if drifts else {}
    return it.ImbalancedClassifier(data=data, seed=seed).fit(train, y).predict_proba(test)[:, 1]


def own_categories(train, y, test, drifts, seed):
    kinds = dict.fromkeys(IDS, "category")
    model = LGBMClassifier(verbose=-1, random_state=seed).fit(train.astype(kinds), y)
    return model.predict_proba(test.astype(kinds))[:, 1]


def target_encoded(train, y, test, drifts, seed):
    encoder, train, test = TargetEncoder(), train.copy(), test.copy()
    np.random.seed(seed)  # noqa: NPY002 (it shuffles the encoder's folds)
    train[IDS], test[IDS] = encoder.fit_transform(train[IDS], y), encoder.transform(test[IDS])
    return LGBMClassifier(verbose=-1, random_state=seed).fit(train, y).predict_proba(test)[:, 1]


MODELS = {"imbtrain": ours, "LightGBM": own_categories, "LightGBM, target-encoded": target_encoded}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for model in MODELS.values():  # imports what is loaded late
        model(*log(5000, 100, False, False, 0)[:3], False, 0)
    print_header("AP (seconds)", *MODELS, "True probabilities")
    for name in args.cases:
        results, limits = [], []
        for seed in range(args.seeds):
            train, y, test, later, truth = log(*CASES[name], seed)
            limits.append(average_precision_score(later, truth))
            for model in MODELS.values():
                start = time.perf_counter()
                scores = model(train, y, test, CASES[name][-1], seed)
                results.append(
                    (average_precision_score(later, scores), time.perf_counter() - start)
                )
        means = np.reshape(results, (args.seeds, -1, 2)).mean(0)
        print_row(name, *(f"{ap:.3f} ({s:.1f})" for ap, s in means), f"{np.mean(limits):.3f}")


if __name__ == "__main__":
    main()
