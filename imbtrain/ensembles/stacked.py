"""Networks of one shape, held as stacked tensors so that they run as batched products."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

Network: TypeAlias = Callable[[], nn.Module]


class StackedModules(nn.Module):
    """Runs member ``m`` on ``x[m]``: from ``(M, B, ...)`` to logits ``(M, B, C)``.

    The state has the network's own keys under ``stacked``, each with one more leading dimension.
    """

    def __init__(self, members: Sequence[nn.Module], num_classes: int) -> None:
        super().__init__()
        self.size, self.num_classes = len(members), num_classes
        self.stacked = members[0]
        self.batched = True
        tensors = [_tensors(member) for member in members]
        for name, first in tensors[0].items():
            first.data = torch.stack([own[name].data for own in tensors])

    def forward(self, x: Tensor) -> Tensor:
        logits = self._run(_tensors(self.stacked), x.to_dense())
        if self.num_classes == 2 and logits.shape[2:] in ((), (1,)):
            return nn.functional.pad(logits.reshape(*x.shape[:2], 1), (1, 0))
        if logits.shape[2:] != (self.num_classes,):
            raise ValueError(
                f"network gives logits of shape {tuple(logits.shape[1:])} for {x.shape[1]} rows, "
                f"but num_classes={self.num_classes}. Give it one output for each class."
            )
        return logits

    def _run(self, state: dict[str, Tensor], x: Tensor) -> Tensor:
        if self.batched:
            try:
                return vmap(self._member, randomness="different")(state, x)
            except RuntimeError as error:
                reason = str(error).splitlines()[0]
        # Recurrent layers and branches on values cannot be batched. A real fault is raised here.
        logits = [self._member({k: v[m] for k, v in state.items()}, x[m]) for m in range(self.size)]
        if self.batched:
            self.batched = False
            warnings.warn(f"The members run one by one, which is slower: {reason}", stacklevel=2)
        return torch.stack(logits)

    def _member(self, state: dict[str, Tensor], x: Tensor) -> Tensor:
        return functional_call(self.stacked, state, x)


def build_members(network: Network, size: int, num_classes: int, seed: int) -> StackedModules:
    """``size`` networks whose initial weights depend on ``seed`` alone."""
    if isinstance(network, nn.Module) or not callable(network):
        raise TypeError(
            f"network is a {type(network).__name__}. Pass a function that builds a new one at "
            "each call, such as lambda: MLP(10, 2)."
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        members = [network() for _ in range(size)]
    tensors = [tensor for member in members for tensor in _tensors(member).values()]
    if len(set(tensors)) < len(tensors):
        raise ValueError(
            "network returned members that share a layer. Build all of it anew at each call, or "
            "return copy.deepcopy(model)."
        )
    return StackedModules(members, num_classes)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
