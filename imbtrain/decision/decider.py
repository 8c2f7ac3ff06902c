"""A network, its calibrator and a decision rule as one module."""

import copy
from collections.abc import Iterable
from inspect import Parameter, Signature

import torch
from torch import Tensor, nn

from imbtrain.costs import CostMatrix
from imbtrain.decision.calibrator import Calibrator
from imbtrain.docstrings import fill_args


class Decider(nn.Module):
    """From a network's inputs to probabilities and actions. It puts its parts in eval mode.

    Args:
        network: Gives the logits, or an output that has them as ``.logits``.
        calibrator: Fitted for this network.
        rule: ``MinExpectedCost``, ``Budget``, or a fitted threshold rule.

    Example:
        >>> from imbtrain import MinExpectedCost
        >>> rule = MinExpectedCost(CostMatrix.binary(fp=1, fn=9))
        >>> Decider(nn.Identity(), Calibrator(2), rule)(torch.tensor([-3.0, -1.0]))["actions"]
        tensor([0, 1])
    """

    def __init__(self, network: nn.Module, calibrator: Calibrator, rule: nn.Module) -> None:
        super().__init__()
        self.network, self.calibrator, self.rule = network, calibrator, rule
        self.eval()

    def forward(
        self, *inputs: Tensor, cost_by_action: Tensor | None = None, **named: Tensor
    ) -> dict[str, Tensor]:
        """The ``probabilities`` and ``actions`` for the network's ``inputs``.

        Args:
            inputs: What the network takes, each ``(N, ...)``.
            cost_by_action: These rows' own costs, as ``CostMatrix.by_action`` holds them:
                ``(N, A, C)``. It is a tensor because an exported program takes nothing else.
            named: What the network takes by keyword, such as a tokenizer's output, each
                ``(N, ...)``.
        """
        output = self.network(*inputs, **named)
        probs = self.calibrator(getattr(output, "logits", output))
        costs = [] if cost_by_action is None else [CostMatrix(cost_by_action, rows="predicted")]
        return {"probabilities": probs, "actions": self.rule(probs, *costs)}

    @fill_args(forward)
    def export(
        self, *inputs: Tensor, cost_by_action: Tensor | None = None, **named: Tensor
    ) -> torch.export.ExportedProgram:
        """A program for ``torch.export.save`` that takes any number of rows and needs only torch.

        The arguments are one row or more of what the program will be called with. They are not
        saved with it. Sequences may have any length that the network allows.

        Example:
            >>> from imbtrain import MinExpectedCost
            >>> rule = MinExpectedCost(CostMatrix.binary(fp=1, fn=9))
            >>> program = Decider(nn.Linear(4, 2), Calibrator(2), rule).export(torch.ones(1, 4))
            >>> program.module()(torch.ones(7, 4))["actions"].shape
            torch.Size([7])
        """
        self.eval()
        options = named | ({} if cost_by_action is None else {"cost_by_action": cost_by_action})
        self(*inputs, **options)  # an exported graph has no checks, so run them once now

        shapes, dim = torch.export.ShapesCollection(), torch.export.Dim

        def example(tensor: Tensor, may_be_sequence: bool = True) -> Tensor:
            """Export would fix a size of 1 for good, so it sees a row or a lone token twice."""
            is_table = tensor.ndim == 2 and tensor.is_floating_point()
            has_length = may_be_sequence and tensor.ndim > 1 and not is_table
            tensor = tensor[[0, 0]]
            if has_length and tensor.shape[1] == 1 and is_text:
                tensor = tensor[:, [0, 0]]
            shapes[tensor] = {0: dim.DYNAMIC} | ({1: dim.AUTO} if has_length else {})
            return tensor

        is_text = "input_ids" in named  # other axes of 1 may be a channel or a column
        args = tuple(map(example, inputs))
        kwargs = {name: example(tensor, name in named) for name, tensor in options.items()}
        twin = self._taking(kwargs)
        dynamic = shapes.dynamic_shapes(twin, args, kwargs)
        program = torch.export.export(twin, args, kwargs, dynamic_shapes=dynamic, strict=False)
        # Saved programs hold their example inputs, which may be someone's real data.
        for tensor in (*args, *kwargs.values()):
            tensor.detach().zero_()
        return program

    def _taking(self, names: Iterable[str]) -> "Decider":
        """A twin whose ``forward`` lists its keywords, since export frees no size in ``**``."""

        def forward(*inputs: Tensor, **named: Tensor) -> dict[str, Tensor]:
            return type(self).forward(twin, *inputs, **named)

        twin, keywords = copy.copy(self), [Parameter(n, Parameter.KEYWORD_ONLY) for n in names]
        signature = Signature([Parameter("inputs", Parameter.VAR_POSITIONAL), *keywords])
        vars(forward)["__signature__"] = signature
        vars(twin)["forward"] = forward
        return twin
