"""A trained model with all that it needs to score and decide new rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, NamedTuple

import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from imbtrain.checks import as_logits
from imbtrain.costs import CostMatrix
from imbtrain.data.options import FileOptions, Name
from imbtrain.data.rows import Rows, scoring_batch_size
from imbtrain.data.schema import Labelled, Schema
from imbtrain.data.source import group_codes
from imbtrain.data.table import Table
from imbtrain.data.values import key_of
from imbtrain.decision import BestThreshold, Budget, Calibrator, MinExpectedCost, RecallFloor
from imbtrain.devices import moved_like
from imbtrain.ensembles.rows import dense
from imbtrain.experiment.components import build, prepare
from imbtrain.experiment.config import Spec
from imbtrain.experiment.outcome import Outcome


@dataclass
class Blueprint:
    """What a model is built from, before training and again when a run is loaded.

    Attributes:
        outputs: One for each class or, for a loss that scores actions, for each action.
        calibrated: False if the loss has built the costs into the scores, so that argmax decides.
    """

    in_features: int | None
    outputs: int
    calibrated: bool
    seed: int
    network: Spec | None
    module: Spec | None
    ensemble: Spec | None
    decision: Spec

    def model(self) -> nn.Module:
        supplied: dict[str, Any] = {"num_classes": self.outputs, "out_features": self.outputs}
        if self.in_features:
            supplied["in_features"] = self.in_features
        if self.module:
            return build(self.module, "module", supplied)
        network = prepare(self.network or "MLP", "network", supplied)
        if not self.ensemble:
            return network()
        return build(self.ensemble, "ensemble", supplied | {"network": network, "seed": self.seed})


class Decisions(NamedTuple):
    """For each row, its class scores (probabilities, if the run is calibrated) and its action."""

    scores: Tensor
    actions: Tensor


class Run(nn.Module):
    """The ``model``, its ``calibrator`` and decision ``rule``, and the ``schema`` of its table."""

    def __init__(self, schema: Schema, blueprint: Blueprint) -> None:
        super().__init__()
        self.schema, self.blueprint = schema, blueprint
        self.model = blueprint.model()
        self.calibrator = Calibrator(blueprint.outputs)
        decision = dict(blueprint.decision)
        self.budget_column = decision.pop("per", None)
        if "action" in decision:
            names = {key_of(name): name for name in schema.pricing.actions}
            decision["action"] = names.get(key_of(decision["action"]), str(decision["action"]))
        self.rule = build(decision, "decision")
        self._check_rule()

    @property
    def actions(self) -> list[str]:
        """The actions' names, in index order."""
        return list(self.schema.pricing.actions)

    @torch.no_grad()
    def logits(self, x: Tensor | csr_array) -> Tensor:
        """The model's logits for encoded rows, on the CPU. It runs on its own device."""
        size, model = scoring_batch_size(x[:1].shape[-1]), self.model.eval()
        like = next(model.parameters(), torch.empty(0))
        batches = (moved_like(dense(x[i : i + size]), like) for i in range(0, x.shape[0], size))
        parts = [model(batch).cpu() for batch in batches]
        return as_logits(torch.cat(parts)).double()

    def decide(self, logits: Tensor, costs: CostMatrix, table: Table | None = None) -> Decisions:
        """Decide by the run's rule. ``table`` holds the column that a budget goes by."""
        if not self.blueprint.calibrated:
            return Decisions(logits[:, self.schema.plain_actions].softmax(1), logits.argmax(1))
        probs, costs = self.calibrator(logits), self.schema.pricing.foreseen(costs)
        if isinstance(self.rule, BestThreshold | RecallFloor):
            return Decisions(probs, torch.tensor(self.schema.plain_actions)[self.rule(probs)])
        if self.budget_column is None:
            return Decisions(probs, self.rule(probs, costs))
        if table is None:
            raise ValueError("decision.per names a column, but there is no table. Leave it out.")
        groups = group_codes(table, self.budget_column, "decision.per")
        return Decisions(probs, self.rule(probs, costs, groups))

    def predict(self, path: str | PathLike[str], **options: Any) -> pd.DataFrame:
        """What ``imbtrain predict`` writes. ``options`` are those of :meth:`predict_chunks`."""
        return pd.concat(self.predict_chunks(path, **options), ignore_index=True)

    def predict_chunks(
        self,
        path: str | PathLike[str],
        carry: Sequence[Name] = (),
        options: FileOptions | None = None,
    ) -> Iterator[pd.DataFrame]:
        """The ``carry`` columns, probabilities, decision and expected cost of a file's rows."""
        for table in self._tables(path, options):
            costs = self.schema.pricing.matrix(table, realised=False)
            scores, actions = self.decide(
                self.logits(self.schema.encoder.encode(table)), costs, table
            )
            decisions = pd.Categorical.from_codes(actions.numpy(), self.actions)
            results: dict[str, Any] = {"decision": decisions}
            if self.blueprint.calibrated:
                names = [f"p_{name}" for name in self.schema.classes.names]
                results = dict(zip(names, scores.float().numpy().T, strict=True)) | results
                expected = MinExpectedCost().expected_costs(scores, costs)
                results["expected_cost"] = (
                    expected.gather(1, actions[:, None])[:, 0].float().numpy()
                )
            carried = table.frame[
                list(dict.fromkeys(table.find(name, "--carry") for name in carry))
            ]
            for name in results.keys() & set(carried):
                raise ValueError(f"--carry names {name!r}, as is an output column. Rename it.")
            yield pd.concat([carried, pd.DataFrame(results, index=carried.index)], axis=1)

    def outcome(
        self,
        logits: Tensor,
        labels: Tensor,
        costs: CostMatrix,
        weights: Tensor | None = None,
        table: Table | None = None,
    ) -> Outcome:
        decisions = self.decide(logits, costs, table)
        return Outcome(self.schema, labels, costs, weights, *decisions, self.blueprint.calibrated)

    def outcome_on(self, rows: Rows, table: Table | None = None) -> Outcome:
        return self.outcome(self.logits(rows.x), rows.y, rows.costs, rows.weights, table)

    def outcome_of_file(self, path: str, options: FileOptions) -> tuple[Outcome, int]:
        """The outcome on a file's labelled rows, and how many rows have no label."""
        table = self.schema.read_table(path, options)
        rows = Labelled.of(table, self.schema.classes, self.schema.options)
        if not len(rows.labels):
            raise ValueError(f"No row of {path} has a label. Use imbtrain predict to score it.")
        return self.outcome_on(self.schema.rows(rows), rows.table), len(table) - len(rows.labels)

    def fit_rule(self, probs: Tensor, y: Tensor, weights: Tensor | None, costs: CostMatrix) -> None:
        """Choose a threshold, if the rule has one, on rows that the model was not trained on."""
        if isinstance(self.rule, RecallFloor):
            self.rule.fit(probs, y)
        elif isinstance(self.rule, BestThreshold):
            table = costs.by_action[..., self.schema.plain_actions, :]
            priced = CostMatrix(table, rows="predicted") if self.rule.objective == "cost" else None
            self.rule.fit(probs, y, weights, priced)

    def _tables(self, path: str | PathLike[str], options: FileOptions | None) -> Iterable[Table]:
        reading = fspath(path), options or FileOptions()
        if isinstance(self.rule, Budget):  # its rows compete, so it must see them together
            return [self.schema.read_table(*reading)]
        return self.schema.read_chunks(*reading)

    def _check_rule(self) -> None:
        name = type(self.rule).__name__
        if not self.blueprint.calibrated and not isinstance(self.rule, MinExpectedCost):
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
