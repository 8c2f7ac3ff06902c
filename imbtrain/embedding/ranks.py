"""What the processes of a data-parallel run share. With one process, each is a no-op."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from imbtrain.samplers.replicas import in_process_group


def rank() -> int:
    return dist.get_rank() if in_process_group() else 0


def summed(values: Tensor) -> Tensor:
    total = values.clone()
    if in_process_group():
        dist.all_reduce(total)
    return total


def of_first_rank(values: Tensor) -> Tensor:
    if in_process_group():
        dist.broadcast(values := values.contiguous(), src=0)
    return values


def gathered(value: Any) -> list[Any]:
    """Every rank's ``value``, which must hold no tensor on a GPU."""
    if not in_process_group():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def joined(*parts: Tensor) -> tuple[Tensor, ...]:
    """Each of ``parts``, concatenated over the ranks."""
    if not in_process_group():
        return parts
    by_part = zip(*gathered([part.cpu() for part in parts]), strict=True)
    return tuple(torch.cat(shares).to(parts[0].device) for shares in by_part)
