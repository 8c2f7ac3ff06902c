"""Read scores and labels as the binary problems that curves and thresholds work on."""

from collections.abc import Iterator

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_probabilities, as_tensor, check_finite
from imbtrain.devices import moved
from imbtrain.functional.tensors.weights import as_weights, widened


def as_scores(probs: TensorLike, independent: bool = False) -> Tensor:
    """Scores as ``(N, K)``. Several columns must be probabilities, unless ``independent``."""
    scores = as_tensor(probs, "probs").detach()
    if scores.ndim not in (1, 2):
        raise ValueError(
            f"probs has shape {tuple(scores.shape)}. Pass (N, C), or (N,) for two classes."
        )
    scores = scores[:, None] if scores.ndim == 1 else scores
    if not torch.compiler.is_compiling():
        check_finite(scores, "probs")
        if scores.shape[1] > 1 and not independent:
            as_probabilities(scores)
    return scores


def positive_scores(probs: TensorLike) -> Tensor:
    """The score of class 1 of two, ``(N,)``."""
    scores = as_scores(probs)
    if scores.shape[1] > 2:
        raise ValueError(
            f"probs has {scores.shape[1]} classes, but a threshold parts two. For one class "
            "against the rest, pass probs[:, c] and labels == c."
        )
    return widened(scores[:, -1])


def read_scored_rows(probs: TensorLike, labels: TensorLike) -> tuple[Tensor, Tensor]:
    """Scores ``(N, K)``, with class indices ``(N,)`` or with multilabel targets ``(N, K)``."""
    target = as_tensor(labels, "labels")
    multilabel = target.ndim == 2 and target.shape[1] > 1
    scores = as_scores(probs, multilabel)
    target = moved(target, scores.device)
    if not multilabel:
        return scores, as_labels(target, rows=len(scores), num_classes=max(scores.shape[1], 2))
    if target.shape != scores.shape:
        raise ValueError(
            f"labels has shape {tuple(target.shape)} and probs {tuple(scores.shape)}. "
            "Pass a class index for each row, or 0 or 1 for each probability."
        )
    return scores, as_labels(target.flatten(), num_classes=2).view_as(scores).bool()


def one_against_rest(
    probs: TensorLike, labels: TensorLike, weights: TensorLike | None
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Binary problems as (class, scores, which rows are positive, weights).

    There is one for class 1 of two, else one for each class or label.
    """
    scores, target = read_scored_rows(probs, labels)
    scores, row_weights = widened(scores), as_weights(weights, scores)
    if target.ndim == 1 and scores.shape[1] <= 2:
        yield 1, scores[:, -1], target == 1, row_weights
        return
    for i, column in enumerate(scores.T):
        yield i, column, target == i if target.ndim == 1 else target[:, i], row_weights
