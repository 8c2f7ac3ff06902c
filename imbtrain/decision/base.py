"""The base of the calibrator and the decision rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from imbtrain.devices import converted


class FullPrecision(nn.Module):
    """A module whose buffers follow a model to its device, but not into half precision.

    There a cost above 65,504 is infinite, and a rounded threshold flags other rows. On a device
    without float64, buffers of that type stay on the CPU.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(partial(converted, convert=fn), recurse)
