"""Reach into one training step: the head's input and output, and the loss that the step returns.

Methods are shadowed by instance attributes for one batch at a time. Between batches the module can
be copied, pickled and validated as if no callback were there. ``torch.compile`` notices a shadowed
``forward``, whereas it misses a hook added after compiling and recompiles for each new handle.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


class Shadow:
    """Route ``module.name(...)`` through ``around(original, ...)`` until :meth:`remove`."""

    def __init__(self, module: nn.Module, name: str, around: Callable[..., Any]) -> None:
        original = getattr(module, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.attributes, self.name = vars(module), name
        previous = self.attributes.get(name)
        # Shadows can stack and come off in any order, so each restores what lay under them all.
        self.underneath = getattr(previous, "underneath", previous)
        # Lightning reads the signature of training_step through one __wrapped__.
        vars(method).update(underneath=self.underneath, __wrapped__=inspect.unwrap(original))
        self.attributes[name] = method

    def remove(self) -> None:
        if self.underneath is None:
            self.attributes.pop(self.name, None)
        else:
            self.attributes[self.name] = self.underneath
