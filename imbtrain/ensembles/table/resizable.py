"""A module whose tensors get their shapes from the data."""

from typing import Any

import torch
from torch import nn

from imbtrain.devices import moved_like


class Resizable(nn.Module):
    """Takes the shapes of a state that is loaded into it, so that a new instance can load a fit."""

    def assign(self, **values: Any) -> None:
        """Replace parameters and buffers by name. Each keeps its type and device."""
        for name, value in values.items():
            own = getattr(self, name)
            new = moved_like(torch.as_tensor(value), own).clone(
                memory_format=torch.contiguous_format
            )
            setattr(self, name, nn.Parameter(new) if isinstance(own, nn.Parameter) else new)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        for name, own in (self._parameters | self._buffers).items():
            if own is not None and state.get(prefix + name, own).shape != own.shape:
                own.data = own.new_empty(state[prefix + name].shape)
        super()._load_from_state_dict(state, prefix, *args)
