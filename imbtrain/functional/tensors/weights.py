"""Check the row weights, groups, class shares and settings of losses, decisions and metrics."""

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_tensor, check_class_order
from imbtrain.devices import moved, widest_float


def widened(values: Tensor) -> Tensor:
    """``values`` in float32, or float64 if they are already."""
    return values if values.dtype == torch.float64 else values.float()


def as_amounts(values: TensorLike, name: str) -> Tensor:
    """Finite values of 0 or more, in the widest float type."""
    amounts = as_tensor(values, name).detach()
    amounts = amounts.to(widest_float(amounts.device))
    bad = ~((amounts >= 0) & (amounts < torch.inf))
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(
            f"{name}{where or ''} is {amounts[tuple(where)].item()}. "
            "Pass finite values of 0 or more."
        )
    return amounts


def as_class_amounts(values: TensorLike, name: str) -> Tensor:
    """:func:`as_amounts`, one for each class in index order."""
    check_class_order(values, name)
    return as_amounts(values, name)


def as_weights(weights: TensorLike | None, rows: Tensor) -> Tensor:
    """One weight for each of ``rows``, on their device. None weighs each row 1."""
    dtype = widest_float(rows.device)
    if weights is None:
        return torch.ones(len(rows), dtype=dtype, device=rows.device)
    values = as_amounts(weights, "weights")
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise ValueError(
            f"weights has shape {tuple(values.shape)} for {len(rows)} rows. Pass one a row."
        )
    return moved(values.flatten(), rows.device, dtype)


def as_groups(groups: TensorLike, rows: int) -> Tensor:
    """An index from 0 for each row's group, from numbers, names or dates."""
    values = groups.detach().cpu().numpy() if isinstance(groups, Tensor) else np.asarray(groups)
    if values.shape != (rows,):
        raise ValueError(f"groups has shape {values.shape} for {rows} rows. Pass one a row.")
    if (values != values).any():
        raise ValueError(f"groups[{(values != values).argmax()}] is missing. Give each row one.")
    return torch.from_numpy(np.unique(values).searchsorted(values))


def as_shares(shares: TensorLike, name: str, num_classes: int | None = None) -> Tensor:
    """Class shares that sum to 1, from shares, counts, or the positive rate of two classes."""
    values = as_class_amounts(shares, name)
    if values.ndim == 0 and 0 < values < 1:
        values = torch.stack([1 - values, values])
    if values.ndim != 1 or len(values) != (num_classes or max(len(values), 2)) or not values.any():
        raise ValueError(
            f"{name}={values.tolist()} does not fit {num_classes or 'the'} classes. Pass a share "
            "or count for each class or, for two classes, the positive rate."
        )
    return values / values.sum()


def check_range(value: float, name: str, top: float = torch.inf) -> float:
    """``value``, if it is a finite number from 0 to ``top``."""
    if not (0 <= value <= top and value < torch.inf):
        wanted = "0 or more" if top == torch.inf else f"a number from 0 to {top}"
        raise ValueError(f"{name}={value!r} is out of range. Pass {wanted}.")
    return float(value)


def check_open_unit(value: float, name: str) -> float:
    """``value``, if it lies strictly between 0 and 1."""
    if not 0 < value < 1:
        raise ValueError(f"{name}={value!r} is out of range. Pass a share above 0 and under 1.")
    return float(value)
