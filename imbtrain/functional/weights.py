"""Check the row weights and class shares that losses, calibration and metrics take."""

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_tensor
from imbtrain.costs import widest_float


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
    return values.flatten().to(rows.device, dtype)


def as_shares(shares: TensorLike, name: str, num_classes: int | None = None) -> Tensor:
    """Class shares that sum to 1, from shares, counts, or the positive rate of two classes."""
    values = as_amounts(shares, name)
    if values.ndim == 0 and 0 < values < 1:
        values = torch.stack([1 - values, values])
    if values.ndim != 1 or len(values) != (num_classes or max(len(values), 2)) or not values.any():
        raise ValueError(
            f"{name}={values.tolist()} does not fit {num_classes or 'the'} classes. Pass a share "
            "or count for each class or, for two classes, the positive rate."
        )
    return values / values.sum()
