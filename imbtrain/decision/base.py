"""The base of the calibrator and the decision rules."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class FullPrecision(nn.Module):
    """A module whose buffers follow a model to its device, but not into half precision.

    There a cost above 65,504 is infinite, and a rounded threshold flags other rows.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(values: Tensor) -> Tensor:
            converted = fn(values)
            return values.to(converted.device) if converted.itemsize < 4 else converted

        return super()._apply(convert, recurse)
