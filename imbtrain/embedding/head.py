"""Run a user's head on rows of our own, and find the layer of it that can be refitted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imbtrain.heads import HeadSearch
from imbtrain.patching import MethodPatch


class Head:
    """A head, whose input for one row has ``row_shape``."""

    def __init__(self, module: nn.Module, row_shape: tuple[int, ...]) -> None:
        # DDP and Fabric wrap it, and would count a pass of ours as one of the model's.
        while isinstance(inner := getattr(module, "module", None), nn.Module):
            module = inner
        self.module, self.row_shape = module, row_shape

    def logits(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """For flat ``rows``, in evaluation mode, so that running statistics stay real."""
        training = [layer for layer in self.module.modules() if layer.training]
        try:
            for layer in training:
                vars(layer)["training"] = False
            # Calling forward keeps the rows from hooks, which expect the batch's own.
            logits = self.module.forward(rows.to(dtype).reshape(len(rows), *self.row_shape))
        finally:
            for layer in training:
                vars(layer)["training"] = True
        return logits.reshape(len(rows), -1).float()

    @torch.no_grad()
    def last_layer(self, rows: Tensor) -> nn.Linear | None:
        """The layer whose weights and bias alone give the logits of ``rows``, if there is one."""
        search, dtype = HeadSearch(self.module), self.dtype
        logits = search.run(self.logits, rows, dtype)
        if len(search.last_layers) != 1:
            return None
        layer = search.layers[next(iter(search.last_layers))]
        parameters = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        # A quantised, sharded or parametrised layer holds its weights in another form.
        if any(type(part) is not nn.Parameter for part in parameters) or layer.weight.ndim != 2:
            return None
        features = self.features(layer, rows)
        if (
            features.shape != (len(rows), layer.in_features)
            or logits.shape[1] != layer.out_features
        ):
            return None
        plain = F.linear(features, *(part.float() for part in parameters))
        return layer if (plain - logits).norm() <= 0.02 * logits.norm() else None

    @torch.no_grad()
    def features(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        """What ``layer`` gets for ``rows``."""
        if layer is self.module:
            return rows
        heard = []

        def listen(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            heard.append((*args, *kwargs.values())[0].float())
            return forward(*args, **kwargs)

        with MethodPatch(layer, "forward", listen):
            self.logits(rows, self.dtype)
        return heard[-1].reshape(len(rows), -1)

    @property
    def dtype(self) -> torch.dtype:
        floats = (part.dtype for part in self.module.parameters() if part.is_floating_point())
        return next(floats, torch.float32)


def leaves_behind(values: Tensor) -> set[int]:
    """The ids of the parameters that ``values`` were computed from."""
    seen, waiting = set(), [values.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
