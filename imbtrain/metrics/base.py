"""The base of every imbtrain metric."""

from typing import Any

import torch
import torch.distributed as dist
import torchmetrics
from torch import Tensor


class Metric(torchmetrics.Metric):
    """A metric whose states are lists of tensors, which keep their precision in a half model."""

    is_differentiable = False
    full_state_update = False

    def __init__(self, *states: str, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather} | kwargs)
        for name in states:
            self.add_state(name, [], dist_reduce_fx="cat")


def _gather(state: Tensor, group: Any = None) -> list[Tensor]:
    # torchmetrics' own gather needs one type and rank of tensor, which an idle process lacks.
    parts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, state.cpu(), group)
    return [torch.cat([part for part in parts if part.numel()] or parts).to(state.device)]
