"""Low-rank changes to a network's weights (LoRA), which train quickly and are small to keep.

Reference:
    Hu and others (2021), LoRA: Low-Rank Adaptation of Large Language Models.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

RANK = 16


class _Adapter(nn.Module):
    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape[:2]
        self.down: nn.Linear | nn.Conv2d
        self.up: nn.Linear | nn.Conv2d
        if isinstance(layer, nn.Linear):
            self.down, self.up = nn.Linear(inputs, RANK, False), nn.Linear(RANK, outputs, False)
        else:
            names = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
            self.down = nn.Conv2d(inputs, RANK, bias=False, **{n: getattr(layer, n) for n in names})
            self.up = nn.Conv2d(RANK, outputs, 1, bias=False)
        nn.init.zeros_(self.up.weight)
        layer.register_forward_hook(self._added)

    def _added(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.up(self.down(inputs[0]))


class Adapters(nn.Module):
    """Attaches one to each linear layer of ``network`` or, if it has none, to each convolution."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        used = {name: layer for name, layer in network.named_modules() if "pooler" not in name}
        layers: dict[str, Any] = {n: own for n, own in used.items() if type(own) is nn.Linear}
        layers = layers or {n: c for n, c in used.items() if type(c) is nn.Conv2d and c.groups == 1}
        if not layers:
            raise ValueError(
                f"finetune adapts linear layers and convolutions, and {type(network).__name__} has "
                "none. Name another encoder, or leave it out."
            )
        self.names, self.each = list(layers), nn.ModuleList(map(_Adapter, layers.values()))

    def factors(self) -> dict[str, Tensor]:
        """What :func:`merge` takes."""
        return {
            f"{name}.{side}": getattr(adapter, side).weight.detach().flatten(1).float().cpu()
            for name, adapter in zip(self.names, self.each, strict=True)
            for side in ("down", "up")
        }


@torch.no_grad()
def merge(network: nn.Module, factors: Mapping[str, Tensor]) -> None:
    """Add the changes to the weights themselves, so that they cost nothing to run."""
    for name in {key.rpartition(".")[0] for key in factors}:
        weight = network.get_parameter(f"{name}.weight")
        weight.add_((factors[f"{name}.up"] @ factors[f"{name}.down"]).view_as(weight))
