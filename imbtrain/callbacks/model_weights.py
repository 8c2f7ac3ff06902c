"""Which weights a module holds, and which ones its checkpoints will."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn


def weights_checksum(module: nn.Module) -> int:
    """A sum over the weights' bits, which is the same on every device."""
    tensors = chain(module.parameters(), module.buffers())
    floats = (t.detach().flatten() for t in tensors if t.is_floating_point() and not t.is_sparse)
    return sum(int(values.view(torch.int16).sum()) for values in floats)


@contextmanager
def averaged_weights(trainer: Any, module: nn.Module) -> Iterator[None]:
    """Under Lightning's ``WeightAveraging``, swap in the weights that it validates and saves."""
    with ExitStack() as swaps:
        for callback in trainer.callbacks:
            # By name, since each of Lightning's two import paths has its own class.
            if "WeightAveraging" in {kind.__name__ for kind in type(callback).__mro__}:
                callback.on_validation_epoch_start(trainer, module)
                swaps.callback(callback.on_validation_epoch_end, trainer, module)
        yield
