"""A small network for tables."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from imbtrain.checks import check_count
from imbtrain.losses import CosineHead


class MLP(nn.Module):
    """A multilayer perceptron: an ``encoder`` of ``hidden`` widths, then a linear ``head``.

    Args:
        in_features: The width of a row.
        num_classes: The number of logits.
        hidden: Each hidden layer's width; none gives a linear model.
        dropout: The share of each hidden layer's outputs dropped in training.
        cosine: End in a :class:`CosineHead`, as :class:`LDAMLoss` wants.

    Example:
        >>> import torch
        >>> MLP(4, 2, hidden=[8])(torch.zeros(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: Sequence[int] = (64, 32),
        dropout: float = 0.0,
        cosine: bool = False,
    ) -> None:
        super().__init__()
        widths = [check_count(width, "a layer's width") for width in (in_features, *hidden)]
        self.encoder = nn.Sequential()
        for before, after in pairwise(widths):
            # A plain ReLU can learn to switch off for rare rows, whose scores then all tie.
            self.encoder.extend([nn.Linear(before, after), nn.LeakyReLU(0.1), nn.Dropout(dropout)])
        self.head = (CosineHead if cosine else nn.Linear)(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        """The logits, ``(N, C)``.

        Args:
            x: The rows, ``(N, ...)``.
        """
        return self.head(self.encoder(x))
