"""From a table's rows to probabilities and decisions."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from imbtrain.checks import as_logits
from imbtrain.costs import CostMatrix
from imbtrain.data.keys import key_of
from imbtrain.data.schema import Schema
from imbtrain.data.table import Table
from imbtrain.decision import BestThreshold, Budget, Calibrator, MinExpectedCost, RecallFloor
from imbtrain.devices import moved_like
from imbtrain.experiment.budgets import budget_groups
from imbtrain.experiment.components import build
from imbtrain.experiment.memory import HeldOutScores, Memory
from imbtrain.experiment.model_spec import ModelSpec
from imbtrain.training.rows import SCORING_ROWS, Features, Rows, chunk_rows, dense


class Decisions(NamedTuple):
    """For each row, its class scores (probabilities, if the run is calibrated) and its action."""

    scores: Tensor
    actions: Tensor


class Scorer(nn.Module):
    """A ``model``, its ``calibrator`` and decision ``rule``, and the ``schema`` of its table."""

    def __init__(self, schema: Schema, spec: ModelSpec) -> None:
        super().__init__()
        self.schema, self.spec = schema, spec
        self.model = spec.model()
        self.calibrator = Calibrator(spec.outputs)
        self.memory = Memory()
        self.build_rule()

    def build_rule(self) -> None:
        decision, schema = dict(self.spec.decision), self.schema
        self.budget_column = decision.pop("per", None)
        if "action" in decision:
            names = {key_of(name): name for name in schema.costs.actions}
            if (given := str(decision["action"])) not in schema.costs.actions:
                given = names.get(key_of(given), given)
            decision["action"] = given
        self.rule = build(decision, "decision")
        self._check_rule()

    @property
    def actions(self) -> list[str]:
        """The actions' names, in index order."""
        return list(self.schema.costs.actions)

    @torch.no_grad()
    def logits(self, x: Features) -> Tensor:
        """The model's logits ``(N, C)``, on the CPU. It runs on its own device.

        Args:
            x: Rows that are already encoded, ``(N, width)``.
        """
        size, model = chunk_rows(x, SCORING_ROWS), self.model.eval()
        like = next(model.parameters(), torch.empty(0))
        batches = (moved_like(dense(x[i : i + size]), like) for i in range(0, x.shape[0], size))
        parts = [model(batch).cpu() for batch in batches]
        return as_logits(torch.cat(parts)).double()

    def table_logits(self, table: Table, unknown: Counter[str] | None = None) -> Tensor:
        encoder = self.schema.encoder
        return torch.cat(
            [self.logits(encoder.encode(part, unknown)) for part in encoder.parts(table)]
        )

    def scores(self, logits: Tensor) -> Tensor:
        if self.spec.calibrated:
            return self.calibrator(logits)
        return logits[:, self.schema.plain_actions].softmax(1)

    def decide(self, logits: Tensor, costs: CostMatrix, table: Table | None = None) -> Decisions:
        """The scores ``(N, C)`` and the action indices ``(N,)`` that the run's rule gives.

        Args:
            logits: ``(N, C)``.
            costs: For all rows, or for each.
            table: Holds the column that a budget goes by.
        """
        probs, costs = self.scores(logits), self.schema.costs.foreseen(costs)
        if not self.spec.calibrated:
            return Decisions(probs, logits.argmax(1))
        if isinstance(self.rule, BestThreshold | RecallFloor):
            return Decisions(probs, torch.tensor(self.schema.plain_actions)[self.rule(probs)])
        if self.budget_column is None:
            return Decisions(probs, self.rule(probs, costs))
        if table is None:
            raise ValueError("decision.per names a column, but there is no table. Leave it out.")
        return Decisions(probs, self.rule(probs, costs, budget_groups(table, self.budget_column)))

    def scarce_action(self, rows: float) -> int | None:
        # The one that a budget keeps from going to all of so many rows.
        if not isinstance(self.rule, Budget) or rows <= self.rule.limit:
            return None
        action = self.rule.action
        return self.actions.index(action) if isinstance(action, str) else action

    def calibrate(self, logits: Tensor, rows: Rows) -> None:
        # The logits must come from a model that was not trained on these rows.
        assert rows.costs
        if self.spec.calibrated:
            probs = self.calibrator.fit(logits, rows.y, rows.weights)(logits)
            self.fit_rule(probs, rows.y, rows.weights, rows.costs, rows.groups)
            self.memory.calibration_rows = len(rows)
            self.memory.held_out = HeldOutScores.of(logits, rows) if rows.num_classes == 2 else None

    def fit_rule(
        self,
        probs: Tensor,
        y: Tensor,
        weights: Tensor | None,
        costs: CostMatrix | None,
        groups: NDArray[Any] | None = None,
    ) -> None:
        """Choose a threshold, if the rule has one, on rows that the model was not trained on.

        Args:
            probs: Calibrated probabilities, ``(N, C)``.
            y: Class indices, ``(N,)``.
            weights: How many real-life rows each row stands for, ``(N,)``.
            costs: For all rows, or for each.
            groups: Equal for rows that are not independent, ``(N,)``.
        """
        if isinstance(self.rule, RecallFloor):
            self.rule.fit(probs, y, weights, groups)
        elif isinstance(self.rule, BestThreshold):
            priced = None
            if costs is not None and self.rule.objective == "cost":
                table = costs.by_action[..., self.schema.plain_actions, :]
                priced = CostMatrix(table, rows="predicted")
            self.rule.fit(probs, y, weights, priced)

    def _check_rule(self) -> None:
        name = type(self.rule).__name__
        if not self.spec.calibrated and not isinstance(self.rule, MinExpectedCost):
            raise ValueError(
                f"The loss builds the costs into the scores, so argmax decides and {name} cannot "
                "be used. Leave out the decision or the loss."
            )
        if isinstance(self.rule, BestThreshold | RecallFloor) and len(self.schema.classes) != 2:
            raise ValueError(f"{name} is for two classes. Set data.positive, or use another rule.")
        if isinstance(self.rule, Budget):
            if self.rule.action not in (1, *self.actions):
                raise ValueError(f"decision.action={self.rule.action!r} is none of {self.actions}.")
        elif self.budget_column is not None:
            raise ValueError(f"decision.per is for Budget, not {name}. Leave it out.")
