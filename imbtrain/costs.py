"""What each action costs for each actual class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor, check_choice, check_class_order
from imbtrain.devices import moved, moved_like, widest_float


class CostMatrix:
    """The cost of each action for each actual class, for all rows alike or row by row.

    Args:
        values: A matrix, ``(C, A)`` or ``(A, C)`` for C classes and A actions, or one matrix a row
            (a leading ``N``). Negative costs are rewards.
        rows: What the matrix's rows stand for: ``"actual"`` classes, as in scikit-learn's
            confusion matrix, or ``"predicted"`` ones (actions), as in the literature. There is no
            default, since a transposed matrix gives wrong answers in silence.
        actions: A name for each action.

    Attributes:
        by_action: The costs indexed ``[action, class]``, or ``[row, action, class]``.

    Example:
        >>> costs = CostMatrix([[0, 1], [50, 0]], rows="actual")
        >>> costs == CostMatrix.binary(fp=1, fn=50)
        True
        >>> costs.incurred(actions=[0, 1, 1], target=[1, 0, 1]).tolist()
        [50.0, 1.0, 0.0]
    """

    __iter__ = None  # Python would otherwise iterate through __getitem__ without end

    def __init__(
        self,
        values: list[list[float]] | TensorLike,  # the first form lets LightningCLI parse it
        *,
        rows: Literal["actual", "predicted"],
        actions: Sequence[str] | None = None,
    ) -> None:
        check_choice(rows, "rows", ("actual", "predicted"))
        table = _as_costs(values, "values")
        if table.ndim not in (2, 3) or min(table.shape[-2:]) < 2:
            raise ValueError(
                f"The costs have shape {tuple(table.shape)}. Pass a matrix of at least two "
                "classes by two actions, or one such matrix a row."
            )
        table = table.mT if rows == "actual" else table
        self.by_action = table.clone(memory_format=torch.contiguous_format)
        self.actions = None if actions is None else tuple(actions)
        if self.actions is not None and not (
            len(set(self.actions)) == len(self.actions) == self.num_actions
        ):
            raise ValueError(
                f"actions={actions!r} does not fit costs of {self.num_actions} actions. "
                "Give each one a name of its own."
            )

    @classmethod
    def binary(
        cls, *, fp: TensorLike, fn: TensorLike, tp: TensorLike = 0, tn: TensorLike = 0
    ) -> CostMatrix:
        """Costs for two classes, where 1 is positive.

        Args:
            fp: Of a false alarm: a number, or one value a row, ``(N,)``.
            fn: Of a missed positive: a number, or ``(N,)``.
            tp: Of a positive that is found: a number, or ``(N,)``.
            tn: Of a negative that is left alone: a number, or ``(N,)``.

        Example:
            >>> CostMatrix.binary(fp=1, fn=[80, 5]).incurred(actions=[0, 0], target=[1, 1]).tolist()
            [80.0, 5.0]
        """
        cells = _stack_cells({"tn": tn, "fn": fn, "fp": fp, "tp": tp})
        return cls(cells.unflatten(-1, (2, 2)), rows="predicted")

    @classmethod
    def from_actions(cls, actions: Mapping[str, Sequence[TensorLike]]) -> CostMatrix:
        """Costs of named actions.

        Args:
            actions: For each name, a cost for each class: a number, or one value a row, ``(N,)``.

        Example:
            >>> CostMatrix.from_actions({"approve": [0, [80, 5]], "review": [3, 3]})
            CostMatrix(2 rows, 2 actions, 2 classes)
        """
        lengths = {
            name: len(row) if hasattr(row, "__len__") else 1 for name, row in actions.items()
        }
        if len(set(lengths.values())) != 1 or len(lengths) < 2 or min(lengths.values()) < 2:
            raise ValueError(
                f"The actions list these numbers of costs: {lengths}. Give at least two actions, "
                "each with one cost for each class."
            )
        cells = _stack_cells(
            {f"{name}[{i}]": cost for name, row in actions.items() for i, cost in enumerate(row)}
        )
        return cls(cells.unflatten(-1, (len(actions), -1)), rows="predicted", actions=list(actions))

    @classmethod
    def balanced(cls, counts: TensorLike) -> CostMatrix:
        """Each error costs the inverse of its actual class's share of ``counts``.

        The cheapest decisions then maximise balanced accuracy. An absent class costs nothing.

        Args:
            counts: The rows, or the share, of each class, ``(C,)``.

        Example:
            >>> CostMatrix.balanced([80, 20]) == CostMatrix.binary(fp=1.25, fn=5)
            True
        """
        check_class_order(counts, "counts")
        sizes = _as_costs(counts, "counts")
        if sizes.ndim != 1 or (sizes < 0).any() or not sizes.any():
            raise ValueError(f"counts={sizes.tolist()} is not a count or share for each class.")
        miss = torch.where(sizes > 0, sizes.sum() / sizes, 0)
        return cls(miss - miss.diag(), rows="predicted")

    @classmethod
    def cat(cls, parts: Sequence[CostMatrix]) -> CostMatrix:
        """Join per-example costs, such as those of several batches.

        Args:
            parts: Costs with one matrix a row, all for the same actions and classes.

        Example:
            >>> CostMatrix.cat([CostMatrix.binary(fp=1, fn=fn) for fn in ([80, 5], [7, 3, 9])])
            CostMatrix(5 rows, 2 actions, 2 classes)
        """
        if not all(part.per_example for part in parts):
            raise ValueError("Only per-example costs can be joined. Call expand(rows) on each.")
        return parts[0]._holding(torch.cat([part.by_action for part in parts]))

    @property
    def num_actions(self) -> int:
        return self.by_action.shape[-2]

    @property
    def num_classes(self) -> int:
        return self.by_action.shape[-1]

    @property
    def per_example(self) -> bool:
        return self.by_action.ndim == 3

    def __getitem__(self, index: Any) -> CostMatrix:
        """The costs of the chosen rows. Costs that all rows share come back as they are."""
        if not self.per_example:
            return self
        if isinstance(index, tuple):
            raise TypeError("An index selects rows. Read single costs from by_action.")
        if not isinstance(index, slice):
            index = moved(as_tensor(index, "index"), self.by_action.device)
            if index.ndim > 1:
                raise ValueError(f"index has shape {tuple(index.shape)}. Pass one dimension.")
            index = index if index.dtype == torch.bool else index.long()
        return self._holding(self.by_action[index])

    def expand(self, rows: int) -> CostMatrix:
        """These costs as one matrix for each row, without a copy.

        Args:
            rows: The number of rows. Per-example costs must already have as many.

        Example:
            >>> CostMatrix.binary(fp=1, fn=9).expand(3)
            CostMatrix(3 rows, 2 actions, 2 classes)
        """
        if self.per_example and rows != len(self.by_action):
            raise ValueError(
                f"costs has values for {len(self.by_action)} rows but the data has {rows}. "
                "Select the matching rows with costs[index]."
            )
        return self._holding(self.by_action.expand(rows, -1, -1))

    def to(self, device: torch.device | str) -> CostMatrix:
        """These costs on another device, in the widest float type that it has.

        Args:
            device: Where to hold them.

        Example:
            >>> CostMatrix.binary(fp=1, fn=9).to("cpu").by_action.dtype
            torch.float64
        """
        return self._holding(moved(self.by_action, device, widest_float(device)))

    def given(self, target: TensorLike) -> Tensor:
        """What each action would cost each row, given the row's actual class: ``(N, A)``.

        Args:
            target: The actual classes, ``(N,)``.

        Example:
            >>> CostMatrix.binary(fp=1, fn=9).given([0, 1]).tolist()
            [[0.0, 1.0], [9.0, 0.0]]
        """
        labels = as_labels(target, "target", num_classes=self.num_classes)
        table = self.to(labels.device).expand(len(labels)).by_action
        options = table[torch.arange(len(labels), device=labels.device), :, labels]
        check_finite_costs(options)
        return options

    def incurred(self, actions: TensorLike, target: TensorLike) -> Tensor:
        """What each row's action cost, ``(N,)``.

        Args:
            actions: The index of the action taken on each row, ``(N,)``.
            target: The actual classes, ``(N,)``.
        """
        options = self.given(target)
        taken = as_labels(actions, "actions", rows=len(options), num_classes=self.num_actions)
        return options.gather(1, taken[:, None].to(options.device))[:, 0]

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain containers; ``CostMatrix(**state)`` restores them."""
        actions = None if self.actions is None else list(self.actions)
        return {"values": self.to("cpu").by_action, "rows": "predicted", "actions": actions}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CostMatrix):
            return NotImplemented
        return self.actions == other.actions and self.to("cpu").by_action.equal(
            other.to("cpu").by_action
        )

    def __repr__(self) -> str:
        if self.per_example or self.by_action.numel() > 25:
            rows = f"{len(self.by_action)} rows, " if self.per_example else ""
            return f"CostMatrix({rows}{self.num_actions} actions, {self.num_classes} classes)"
        actions = "" if self.actions is None else f", actions={list(self.actions)}"
        return f"CostMatrix({self.by_action.tolist()}, rows='predicted'{actions})"

    def _holding(self, by_action: Tensor) -> CostMatrix:
        # Skips the checks and the copy, which a training step should not pay for.
        costs = object.__new__(type(self))
        costs.by_action, costs.actions = by_action, self.actions
        return costs


def check_costs(costs: object) -> CostMatrix:
    """Refuse anything but a :class:`CostMatrix`, since a bare matrix could be transposed."""
    if not isinstance(costs, CostMatrix):
        raise TypeError(
            f"costs is a {type(costs).__name__}, which does not say which axis is the actual "
            "class. Pass CostMatrix(values, rows='actual') or CostMatrix.binary(fp=..., fn=...)."
        )
    return costs


def check_shared_costs(costs: object, owner: str) -> CostMatrix:
    """Refuse per-example costs at the construction of ``owner``, which sees shuffled batches."""
    checked = check_costs(costs)
    if checked.per_example:
        raise ValueError(
            f"{owner} cannot store per-example costs: a shuffle would part them from their rows. "
            "Pass each batch's own costs with that batch instead."
        )
    return checked


def check_finite_costs(costs: Tensor, name: str = "costs") -> None:
    """Refuse NaN and infinity, which would decide a row's action in silence."""
    if not torch.compiler.is_compiling() and (bad := ~costs.isfinite()).any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(
            f"{name}{where or ''} is {costs[tuple(where)].item()}. Costs must be finite; "
            "to rule an action out, give it a large cost."
        )


def _as_costs(values: TensorLike, name: str) -> Tensor:
    costs = as_tensor(values, name).detach()
    costs = costs.to(widest_float(costs.device))
    # On a GPU a check would stall the training step, so decisions and metrics make it instead.
    if costs.is_cpu:
        check_finite_costs(costs, name)
    return costs


def _stack_cells(cells: Mapping[str, TensorLike]) -> Tensor:
    """Numbers and per-row values side by side: ``(cells,)``, or ``(N, cells)``."""
    values = {name: _as_costs(cell, name) for name, cell in cells.items()}
    values = {name: v[:, 0] if v.shape[1:] == (1,) else v for name, v in values.items()}
    shapes = {name: tuple(value.shape) for name, value in values.items() if value.ndim}
    if len(set(shapes.values())) > 1 or any(len(shape) > 1 for shape in shapes.values()):
        raise ValueError(
            f"The costs have shapes {shapes}. Each must be a number or one value a row, "
            "all of one length."
        )
    like = max(values.values(), key=lambda value: (value.ndim, not value.is_cpu))
    return torch.stack([moved_like(value, like).expand_as(like) for value in values.values()], -1)
