"""What every resampler returns."""

from typing import NamedTuple

from torch import Tensor


class Resampled(NamedTuple):
    """Resampled rows and where each came from. Real rows come first, in input order."""

    x: Tensor
    y: Tensor
    source: Tensor
    partner: Tensor
    gap: Tensor
