"""Find the submodule that turns a model's embeddings into its logits."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from imbtrain.patching import MethodPatch

logger = logging.getLogger("imbtrain")


def named_head(model: nn.Module, name: str) -> nn.Module:
    """The submodule called ``name``."""
    if not isinstance(name, str):
        raise TypeError(
            f"head is a {type(name).__name__}. Pass the submodule's name, as named_modules() "
            "gives it."
        )
    try:
        return model.get_submodule(name)
    except AttributeError:
        known = dict.fromkeys([*list(linear_layers(model))[-3:], *dict(model.named_children())])
        raise ValueError(
            f"head={name!r} is not a submodule of {type(model).__name__}. "
            f"Name the one that gives the logits, such as one of {list(known)}."
        ) from None


def check_gives_logits(name: str, head: nn.Module) -> None:
    """Refuse a head whose last layer makes probabilities."""
    while isinstance(head, nn.Sequential) and len(head):
        head = head[-1]
    if isinstance(head, nn.Softmax | nn.Sigmoid | nn.LogSigmoid):
        raise ValueError(
            f"The head {name!r} ends in {type(head).__name__}, so it gives no logits. "
            "Pass head= with the layer before that."
        )


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in any nest of lists, tuples, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return [value]
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        value = vars(value)
    items = value.values() if isinstance(value, Mapping) else value
    is_nest = isinstance(value, Mapping | list | tuple)
    return [tensor for item in items for tensor in tensors_in(item)] if is_nest else []


class HeadSearch(TorchFunctionMode):
    """Follows one forward pass to see which ``nn.Linear`` layers feed no other.

    Neither the order in which layers were defined nor their widths can tell that.

    Attributes:
        last_layers: Those layers by name, each with a copy of what its calls returned.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.layers = model, linear_layers(model)
        self.last_layers: dict[str, list[Tensor]] = {}
        # For each tensor, the latest layers that it stems from.
        self._sources = WeakIdKeyDictionary()
        self._outputs_sources: frozenset[str] = frozenset()

    def run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call ``step``, which runs the model, and return its result."""
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, layer in self.layers.items():
                stack.enter_context(MethodPatch(layer, "forward", partial(self._note, name)))
            with self:
                output = step(*args, **kwargs)
        self._outputs_sources = self.sources(*tensors_in(output))
        return output

    def sources(self, *tensors: Tensor) -> frozenset[str]:
        """The layers that these tensors stem from, with no other layer in between."""
        return frozenset().union(*(self._sources.get(tensor, ()) for tensor in tensors))

    def head(self) -> str:
        """The name of the one layer that can be the head."""
        for names in self._ever_fewer_candidates():
            if len(names) == 1:
                logger.info("Using %r as the head of %s.", names[0], type(self.model).__name__)
                return names[0]
        found = f"The candidates are {list(self.last_layers)}" if self.last_layers else None
        raise ValueError(
            f"Cannot tell which layer of {type(self.model).__name__} gives the logits. "
            f"{found or 'No nn.Linear ran'}. Pass head= with that submodule's name."
        )

    def _ever_fewer_candidates(self) -> Iterator[list[str]]:
        names = [name for name in self.last_layers if name in self._outputs_sources]
        yield (names := names or list(self.last_layers))
        # A projection for a second loss is as wide as the layers before it, or wider.
        widths = {layer.in_features for layer in self.layers.values()}
        shapes = {
            name: (self.layers[name].in_features, self.layers[name].out_features) for name in names
        }
        yield [name for name, (into, out) in shapes.items() if out < into and out not in widths]

    def _note(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for source in self.sources(*tensors_in((args, kwargs))):
            self.last_layers.pop(source, None)
        output = forward(*args, **kwargs)
        if isinstance(output, Tensor):
            self._sources[output] = {name}
            self.last_layers.setdefault(name, []).append(output.detach().clone())
        return output

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if sources := self.sources(*tensors_in((args, kwargs))):
            for tensor in tensors_in(args[0] if function is Tensor.__setitem__ else result):
                self._sources[tensor] = sources
        return result
