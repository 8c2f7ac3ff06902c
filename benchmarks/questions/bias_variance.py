"""What undersampling, oversampling and bagging do to the bias and variance of probabilities."""

from functools import cache

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.utils.data import TensorDataset

import imbtrain as it
from benchmarks.embedding_models import fit, mlp
from benchmarks.questions import IMAGES
from benchmarks.timing import print_header, print_row
from imbtrain.functional import random_oversample, random_undersample, smote

ROWS, FEATURES, STEPS, ROUNDS = 10_000, 10, 600, 10


def generated(rows, generator):
    """Rows, labels and true probabilities. Four of the features matter."""
    x = torch.randn(rows, FEATURES, generator=generator)
    probs = (1.5 * x[:, 0] + x[:, 1] * x[:, 2] + 1.5 * x[:, 3].abs() - 7).sigmoid()
    return x, probs.bernoulli(generator=generator).long(), probs


def unchanged(x, y, generator):
    return x, y


def bootstrap(x, y, generator):
    rows = torch.randint(len(y), y.shape, generator=generator)
    return x[rows], y[rows]


# Each is what a network's rows go through, and how many networks are averaged.
METHODS = {
    "all rows": (unchanged, 1),
    "undersampled": (random_undersample, 1),
    "oversampled": (random_oversample, 1),
    "SMOTE": (smote, 1),
    "bag of 5 bootstraps": (bootstrap, 5),
    "bag of 5 undersamples": (random_undersample, 5),
}


def train(x, y, generator):
    seed = int(torch.randint(2**31, (), generator=generator))
    torch.manual_seed(seed)
    # One long epoch, so that a small undersample does not pay for hundreds of short ones.
    sampler = it.WeightedSampler(torch.ones(len(y)), STEPS * 256, seed=seed)
    loader = it.DataLoader(TensorDataset(x, y), batch_size=256, sampler=sampler)
    model = mlp(FEATURES, 2)
    # Without this start, training on all rows spends its steps on finding the base rate.
    model.head.bias.data = y.bincount().log().log_softmax(0)
    return fit(model, loader, STEPS, [])


def decompose(resample, members):
    """The error's parts as trained, and after calibration on new validation rows."""
    generator = torch.Generator().manual_seed(0)
    x, y, _ = generated(2 * ROWS, generator)  # each round trains on half
    test, test_labels, true_probs = generated(50_000, generator)

    @cache
    def predict(rows):
        half = x[list(rows)], y[list(rows)]
        bag = [train(*resample(*half, generator=generator)[:2], generator) for _ in range(members)]
        val, val_labels, _ = generated(ROWS // 2, generator)
        with torch.no_grad():
            logits, val_logits = (sum(net(part) for net in bag) / members for part in (test, val))
        return logits.softmax(1), it.Calibrator(2).fit(val_logits, val_labels)(logits)

    return [
        it.decompose_error(
            lambda rows, stage=stage: predict(tuple(rows.tolist()))[stage],
            y,
            test_labels,
            true_probs=true_probs,
            rounds=ROUNDS,
            seed=0,
        )
        for stage in range(2)
    ]


def measure():
    return {name: decompose(*method) for name, method in METHODS.items()}


def report(results):
    parts = 1000 * np.array(
        [[(error.bias_squared, error.variance) for error in pair] for pair in results.values()]
    )
    print(f"All times 1,000. The noise is {1000 * results['all rows'][0].noise:.1f}.")
    print_header("Training", "Bias²", "Variance", "Bias², calibrated", "Variance, calibrated")
    for name, figures in zip(results, parts, strict=True):
        print_row(name, *(f"{figure:.2f}" for figure in figures.flat))

    figure = Figure(figsize=(10, 3), layout="constrained")
    row = figure.subplots(1, 2, sharey=True)
    for stage, (axes, title) in enumerate(zip(row, ["As trained", "Calibrated"], strict=True)):
        bias, variance = parts[:, stage].T
        axes.barh(list(results), bias, label="bias squared")
        axes.barh(list(results), variance, left=bias, label="variance")
        axes.set(title=title, xlabel="Brier score above the noise, times 1,000")
    axes.invert_yaxis()
    row[0].legend()
    figure.savefig(IMAGES / "bias_variance.png", dpi=80)


if __name__ == "__main__":
    report(measure())
