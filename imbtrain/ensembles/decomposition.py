"""Split a method's squared error into bias, variance and noise."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_probabilities, check_count
from imbtrain.functional.tensors.weights import as_weights
from imbtrain.seeding import derive_seed, resolve_seed
from imbtrain.training.rows import Index, as_column
from imbtrain.training.splits import hold_out


class ErrorDecomposition(NamedTuple):
    """A Brier score and the parts that add up to it.

    Attributes:
        error: The Brier score.
        bias_squared: How far the mean prediction is from the truth.
        variance: How much predictions differ between training sets.
        noise: None if the true probabilities were not given; ``bias_squared`` then includes it.

    Example:
        >>> print(ErrorDecomposition(0.06, 0.01, 0.02, 0.03))
        squared error 0.06 = variance 0.02 + bias squared 0.01 + noise 0.03
    """

    error: float
    bias_squared: float
    variance: float
    noise: float | None

    def __str__(self) -> str:
        start = f"squared error {self.error:.3g} = variance {self.variance:.3g} + bias squared"
        if self.noise is None:
            return (
                f"{start} and noise {self.bias_squared:.3g} (these two cannot be told apart "
                "without the true probabilities)"
            )
        return f"{start} {self.bias_squared:.3g} + noise {self.noise:.3g}"


def decompose_error(
    train: Callable[[Index], TensorLike],
    labels: TensorLike,
    test_labels: TensorLike,
    *,
    true_probs: TensorLike | None = None,
    weights: TensorLike | None = None,
    groups: ArrayLike | None = None,
    rounds: int = 20,
    seed: int | None = None,
) -> ErrorDecomposition:
    """Retrain a method on random halves of the training rows, and decompose its test error.

    A smooth estimate varies between halves of one data set as much as it does between whole new
    data sets. Unlike a bootstrap, a half repeats no row, so none leaks across inner folds.

    Args:
        train: Trains on the given row numbers, and returns probabilities for the test rows.
        labels: The training rows' classes, ``(N,)``. Each half has half of each class.
        test_labels: The test rows' classes, ``(T,)``.
        true_probs: Their true probabilities ``(T, C)``, if known. The error is then the one
            expected over their labels, and the noise is reported apart from the bias.
        weights: How many real-life rows each test row stands for, ``(T,)``.
        groups: Training rows with the same value are drawn together, ``(N,)``.
        rounds: How many times to train.
        seed: Of the halves.

    Reference:
        Geman, Bienenstock and Doursat (1992), Neural Networks and the Bias/Variance Dilemma.

    Example:
        >>> decompose_error(lambda rows: [0.5, 0.5], [0, 1] * 4, [0, 1], rounds=2)
        ErrorDecomposition(error=0.25, bias_squared=0.25, variance=0.0, noise=None)
    """
    check_count(rounds, "rounds", 2)
    seed, classes = resolve_seed(seed), as_labels(labels).cpu()
    as_column(groups, "groups", len(classes))
    truth = as_labels(test_labels, "test_labels").cpu()
    shares = as_weights(weights, truth)
    if not shares.any():
        raise ValueError("There are no test rows with any weight. Pass at least one.")
    known = None if true_probs is None else _probabilities(true_probs, "true_probs", len(truth))

    mean = scatter = torch.zeros(())
    for done in range(rounds):
        half, _ = hold_out(classes, 0.5, groups=groups, seed=derive_seed(seed, done))
        probs = _probabilities(train(half), "train(rows)", len(truth))
        gap = probs - mean
        mean = mean + gap / (done + 1)
        scatter = scatter + gap * (probs - mean)

    count = mean.shape[1]
    if known is None:
        truth = as_labels(truth, "test_labels", num_classes=count)
        target = torch.nn.functional.one_hot(truth, count).double()
    elif known.shape[1] == count:
        target = known
    else:
        raise ValueError(
            f"true_probs has {known.shape[1]} classes and train(rows) gives {count}. "
            "Pass a column for each class."
        )

    def average(squares: Tensor) -> float:
        # The Brier score of two classes counts one of them.
        return float(squares.sum(1) @ shares / shares.sum()) / (2 if count == 2 else 1)

    reducible = average((mean - target).square() + scatter / rounds)
    # Dividing by one round fewer keeps the scatter of their mean out of the bias.
    variance = min(average(scatter / (rounds - 1)), reducible)
    noise = None if known is None else average(known * (1 - known))
    return ErrorDecomposition(reducible + (noise or 0), reducible - variance, variance, noise)


def _probabilities(values: TensorLike, name: str, rows: int) -> Tensor:
    probs = as_probabilities(values, name).detach().cpu().double()
    if len(probs) != rows:
        raise ValueError(f"{name} has {len(probs)} rows for {rows} test labels. Pass one for each.")
    return probs
