"""A module whose tensors get their shapes from the data."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


class Resizable(nn.Module):
    """Takes the shapes of a state that is loaded into it, so that a new instance can load a fit."""

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        for name, own in (
            *self.named_parameters(recurse=False),
            *self.named_buffers(recurse=False),
        ):
            if prefix + name in state and state[prefix + name].shape != own.shape:
                own.data = own.new_empty(state[prefix + name].shape)
        super()._load_from_state_dict(state, prefix, *args)
