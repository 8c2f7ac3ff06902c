"""Record how a step turns logits into its loss, so that other logits can be tried on it.

That shows each row's target and weight, and where the loss is at rest, whatever its formula.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from imbtrain.checks import IGNORE_INDEX
from imbtrain.heads import tensors_in
from imbtrain.seeding import forked_generators

_CERTAIN = 15.0  # a logit this far from 0 leaves nothing of the push, under any usual offset
_KEEP_ROWS = {"view", "reshape", "flatten", "contiguous", "clone", "float", "to"}
_SCALE = {"mul", "mul_", "div", "div_", "__rmul__"}
_SQUASH = {"softmax", "log_softmax", "logsumexp", "exp", "sigmoid", "log_sigmoid", "softplus"}
_SQUASH |= {"cross_entropy", "binary_cross_entropy_with_logits"}
_PLAIN = {"reduction": "mean", "label_smoothing": 0.0, "reduce": None}


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_scaling(self) -> bool:
        """Whether it multiplies or divides all values by one number, other than a sign."""
        factors = [a for a in self.args if not (isinstance(a, Tensor) and a.numel() > 1)]
        is_sign = any(not isinstance(a, Tensor) and a in (1, -1) for a in factors)
        return self.name in _SCALE and len(factors) == 1 and not is_sign


class LossTrace(TorchFunctionMode):
    """While entered, records the differentiable calls that stem from ``logits``."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self.logits, self._calls, self._tracked = logits, [], {id(logits)}  # type: ignore[var-annotated]

    @torch.compiler.disable
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        written = args[0] if function is Tensor.__setitem__ else result
        # DDP passes its outputs through a custom function, in which a clone has no gradient yet.
        outputs = [t for t in tensors_in(written) if t.requires_grad or function is Tensor.clone]
        if outputs:
            inputs = tensors_in((args, kwargs))
            if any(id(tensor) in self._tracked for tensor in inputs):
                self._calls.append(_Call(function, args, kwargs or {}, inputs, outputs))
                self._tracked.update(map(id, outputs))
        return result

    def path_to(self, loss: Tensor) -> "LossPath | None":
        """The calls that lead to ``loss``. None if they were not all seen."""
        needed, calls = {id(loss)}, []
        for call in reversed(self._calls):
            if any(id(tensor) in needed and tensor.requires_grad for tensor in call.outputs):
                calls.append(call)
                needed.update(map(id, call.inputs))
        return LossPath(self.logits, calls[::-1], loss) if id(self.logits) in needed else None


class LossPath:
    """A loss as a function of the logits, with all else of its step held as it was."""

    def __init__(self, logits: Tensor, calls: list[_Call], loss: Tensor) -> None:
        self.logits, self.calls, self.loss = logits, calls, loss

    @cached_property
    def plain_labels(self) -> tuple[Tensor, int] | None:
        """The class indices and ``ignore_index``, if this is plain cross-entropy of each row."""
        others = [call for call in self.calls if call.name not in _KEEP_ROWS]
        if len(others) != 1 or others[0].function is not F.cross_entropy:
            return None
        (rows, labels, *_), options = others[0].args, others[0].kwargs
        is_plain = options.get("weight") is None and not labels.is_floating_point()
        is_plain &= all(options.get(name, usual) == usual for name, usual in _PLAIN.items())
        if is_plain and rows.shape == (len(labels), self.logits.shape[-1]):
            return labels, options.get("ignore_index", IGNORE_INDEX)
        return None

    @cached_property
    def squashings(self) -> list[tuple[_Call, bool]]:
        """Each softmax or sigmoid of the logits, and whether they were scaled before it."""
        is_scaled, found = {id(self.logits): False}, []
        for call in self.calls:
            if states := [is_scaled[id(t)] for t in call.inputs if id(t) in is_scaled]:
                if call.name in _SQUASH:
                    found.append((call, all(states)))
                else:
                    is_scaled |= dict.fromkeys(
                        map(id, call.outputs), all(states) or call.is_scaling
                    )
        return found

    @property
    def tempered(self) -> list[_Call]:
        """Those at a temperature, as in distillation. They tell nothing of a row's class."""
        return [call for call, is_scaled in self.squashings if is_scaled]

    def gradients(self, probes: Tensor) -> Tensor:
        """The loss's gradient where every row has each of ``probes``, ``(P, C)``: ``(P, N, C)``."""
        shape, count = self.logits.shape, self.logits.numel() // probes.shape[1]
        with torch.enable_grad(), forked_generators(torch.device("cpu")):
            leaf = probes.to(self.logits.dtype)[:, None].repeat(1, count, 1).requires_grad_()
            losses = [self._replay(logits.view(shape).clone()) for logits in leaf]
            return torch.autograd.grad(losses, leaf)[0].float().nan_to_num_()

    def forces(self, neutral: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        """The gradient at the ``neutral`` logits, split as ``push - pull``: both ``(N, C)``.

        A logit that is far below the others feels only the pull.
        """
        certain = (2 * torch.eye(2, len(neutral), device=neutral.device) - 1) * _CERTAIN
        probes = torch.cat([certain, neutral[None]])
        found = self.gradients(probes if outputs > 1 else probes.diff())
        first_high, second_high, there = found if outputs > 1 else torch.cat([-found, found], 2)
        first_high[:, 0] = second_high[:, 0]
        # A loss that is bounded, or clamps its probabilities, lets go of a far logit.
        pull = first_high.minimum(there).neg_().clamp_(min=0)
        return pull, there + pull

    def is_one_vs_rest(self, outputs: int) -> bool:
        """Whether adding one number to all logits changes the gradient, as no softmax would."""
        levels = torch.tensor([[0.0], [2.0]]).to(self.logits.device).expand(2, outputs)
        low, high = self.gradients(levels)
        return outputs > 1 and bool((high - low).abs().sum() > 0.05 * low.abs().sum())

    def check(self, head: str, outputs: int) -> None:
        """Refuse a loss that does not take the head's outputs as logits."""
        remedy = "Pass head= with the submodule whose output the loss takes as logits."
        layers = (t for call in self.calls for t in call.inputs if isinstance(t, nn.Parameter))
        if any(weight.ndim > 1 for weight in layers):
            raise ValueError(f"The output of {head!r} passes through another layer. {remedy}")
        if self.squashings and len(self.tempered) == len(self.squashings):
            raise ValueError(f"The output of {head!r} is scaled before the loss. {remedy}")
        ends = torch.linspace(-1, 1, max(outputs, 2))[-outputs:].to(self.logits.device)
        rising, falling = self.gradients(torch.stack([ends, -ends]))
        if rising.any() and rising.equal(falling):
            raise ValueError(f"The loss takes no softmax or sigmoid of {head!r}. {remedy}")

    def _replay(self, logits: Tensor) -> Tensor:
        values = {id(self.logits): logits}

        def replaced(tensor: Tensor) -> Tensor:
            return values[id(tensor)] if id(tensor) in values else tensor.detach()

        held = set(map(id, self.tempered))
        for call in (call for call in self.calls if id(call) not in held):
            args, kwargs = tree_map_only(Tensor, replaced, (call.args, call.kwargs))
            if call.outputs[0] is call.inputs[0] and id(call.inputs[0]) not in values:
                args = (args[0].clone(), *args[1:])  # the step's own tensor must not be written to
            result = call.function(*args, **kwargs)
            written = tensors_in(args[0] if call.function is Tensor.__setitem__ else result)
            floats = (tensor for tensor in written if tensor.is_floating_point())
            values.update(zip(map(id, call.outputs), floats, strict=False))
        return values[id(self.loss)].sum()
