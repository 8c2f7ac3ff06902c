"""Turn what users pass into tensors of a known shape, or say what is wrong with it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

TensorLike: TypeAlias = Tensor | ArrayLike

IGNORE_INDEX = -100
# Counting classes allocates a slot for each index, so an id mistaken for a label must not pass.
MAX_CLASSES = 1_000_000


def as_tensor(values: TensorLike, name: str) -> Tensor:
    """View ``values`` as a tensor, sharing memory where it can. Python floats become float64."""
    if isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
        if array.dtype == object:  # as from a DataFrame that mixes floats and booleans
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give every row the same length.") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} holds values of type {array.dtype}, such as {array.ravel()[:3].tolist()}. "
            "Convert them to numbers; for class names use np.unique(names, return_inverse=True)."
        )
    if array.dtype.kind == "u" and array.itemsize > 1:  # torch has few kernels for these
        array = array.astype(np.int64)
    odd_strides = any(step < 0 or step % array.itemsize for step in array.strides)
    if odd_strides or not array.flags.writeable or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def as_labels(
    labels: TensorLike,
    name: str = "labels",
    *,
    rows: int | None = None,
    num_classes: int | None = None,
    widen: bool = True,
) -> Tensor:
    """Class indices as an int64 ``(N,)`` tensor.

    Args:
        labels: Whole numbers from 0, or booleans, ``(N,)`` or ``(N, 1)``.
        name: The argument's name, for errors.
        rows: The length that ``labels`` must have.
        num_classes: The bound that they must stay under.
        widen: False keeps a narrower integer type, to save memory.
    """
    values = as_tensor(labels, name).detach()
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Pass one class index a row, shape (N,)."
        )
    if rows is not None and len(values) != rows:
        raise ValueError(f"{name} has {len(values)} entries for {rows} rows. Pass one a row.")
    if values.is_floating_point():
        fractional = values.frac() != 0  # true for NaN and infinity too
        if fractional.any():
            row = int(fractional.nonzero()[0])
            raise ValueError(
                f"{name}[{row}] is {values[row].item()}. Pass class indices: 0, 1, 2 and so on."
            )
        values = values.long()
    if values.dtype == torch.bool:
        values = values.to(torch.uint8)
    if len(values):
        low, high = (int(bound) for bound in values.aminmax())
        limit = num_classes or MAX_CLASSES
        if low < 0 or high >= limit:
            raise ValueError(
                f"{name} holds {low if low < 0 else high}, outside 0 to {limit - 1}. Number them "
                "from 0, for example with np.unique(values, return_inverse=True)."
            )
    return values.long() if widen else values


def as_logits(logits: TensorLike, name: str = "logits") -> Tensor:
    """Logits as ``(N, C)``. A single logit ``z``, ``(N,)`` or ``(N, 1)``, becomes ``[0, z]``."""
    values = _as_scores(logits, name)
    return torch.cat([torch.zeros_like(values), values], 1) if values.shape[1] == 1 else values


def as_probabilities(probs: TensorLike, name: str = "probs") -> Tensor:
    """Probabilities as ``(N, C)``; ``(N,)`` or ``(N, 1)`` is the positive class of two."""
    values = _as_scores(probs, name)
    if values.shape[1] == 1:
        values = torch.cat([1 - values, values], 1)
    slack = max(1e-3, 2 * torch.finfo(values.dtype).eps)
    if torch.compiler.is_compiling():  # an exported graph cannot branch on values
        return values
    valid = (values >= 0).all(1) & ((values.sum(1) - 1).abs() <= slack)
    if not valid.all():
        row = int((~valid).nonzero()[0])
        raise ValueError(
            f"{name}[{row}] gives the classes {values[row, :10].tolist()}, which are not "
            "probabilities: each must lie in [0, 1] and a row must sum to 1. If these are "
            "logits, pass them through a Calibrator first."
        )
    return values


def _as_scores(scores: TensorLike, name: str) -> Tensor:
    values = as_tensor(scores, name)
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Pass (N, C), or (N,) for two classes."
        )
    if not values.is_floating_point():
        values = values.float()
    return values[:, None] if values.ndim == 1 else values


def check_finite(values: Tensor, name: str) -> None:
    """Refuse NaN and infinity, naming the first row that holds one."""
    if not values.is_floating_point() or values.detach().sum().isfinite():
        return
    # The sum is a quick screen, but finite values can overflow it.
    bad = ~torch.atleast_1d(values).isfinite()
    if bad.any():
        raise ValueError(
            f"{name} has NaN or infinity in row {int(bad.nonzero()[0, 0])}. "
            "Fill in or drop such rows first."
        )


def check_class_order(values: object, name: str) -> None:
    """Refuse a Series by class in another order, as pandas' ``value_counts`` gives by size."""
    index = getattr(values, "index", None)
    if getattr(values, "ndim", 0) != 1 or not hasattr(index, "is_monotonic_increasing"):
        return
    # By value, since categories sort in the order in which they were declared.
    if not index.astype(object).is_monotonic_increasing:  # type: ignore[union-attr]
        raise ValueError(
            f"{name} lists the classes in the order {np.asarray(index)[:10].tolist()}, which need "
            f"not be that of their indices. Count the class indices, or pass {name}.sort_index() "
            "if np.unique numbered them."
        )


def refuse_probabilities(logits: Tensor, remedy: str, *, columns_apart: bool = False) -> None:
    """Refuse ``(N, C)`` logits that are plainly probabilities, a few stray rows aside.

    Args:
        logits: What should be logits.
        remedy: The end of the error.
        columns_apart: Whether each column scores a class or label of its own, with no softmax.
    """
    if len(logits) < 3:
        return
    values = logits.detach()[:: len(logits) // 1000 + 1].float()
    fits = ((values >= 0) & (values <= 1)).all(1)
    if not columns_apart:
        fits &= (values.sum(1) - 1).abs() < 0.01
    # A few logits may lie between 0 and 1 by chance.
    is_telling = len(values) >= 20 or not columns_apart
    if is_telling and fits.sum() >= 0.95 * len(fits) and (values != values[0]).any():
        found = "lie between 0 and 1" if columns_apart else "sum to 1 in each row"
        raise ValueError(f"The logits {found}, as probabilities do. {remedy}")


def check_choice(value: Any, name: str, choices: Sequence[Any]) -> None:
    """Refuse a value that is not one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Choose from {list(choices)}.")


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    """``value`` as an int, if it is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r} is not an integer. Pass {minimum} or more.")
    if value < minimum:
        raise ValueError(f"{name}={value!r} is too small. Pass {minimum} or more.")
    return int(value)
