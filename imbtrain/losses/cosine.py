"""The head that LDAM is meant for."""

from torch import Tensor, nn
from torch.nn import functional as F

from imbtrain.functional.tensors.weights import check_range, widened


class CosineHead(nn.Linear):
    """Logits that are ``scale`` times the cosine between an embedding and each class's vector.

    A common class cannot win by growing a longer vector, and a margin cannot be met by growing
    the embeddings.

    Args:
        in_features: The width of an embedding.
        out_features: The number of classes.
        scale: The largest size that a logit can have.

    Example:
        >>> import torch
        >>> bool(CosineHead(8, 3)(1e6 * torch.ones(4, 8)).abs().max() <= 30)
        True
    """

    def __init__(self, in_features: int, out_features: int, scale: float = 30.0) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.scale = check_range(scale, "scale")

    def forward(self, input: Tensor) -> Tensor:
        """The logits, ``(..., out_features)``.

        Args:
            input: Embeddings, ``(..., in_features)``.
        """
        return F.linear(_unit(input), self.scale * _unit(self.weight))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, scale={self.scale}"


def _unit(vectors: Tensor) -> Tensor:
    # In half precision the default floor on the length is 0, and a ReLU can give a zero vector.
    return F.normalize(widened(vectors), dim=-1, eps=1e-3).to(vectors.dtype)
