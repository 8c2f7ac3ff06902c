"""A trained model with all that it needs to score and decide new rows."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from imbtrain.checks import as_logits
from imbtrain.costs import CostMatrix
from imbtrain.data.options import FileOptions, Name
from imbtrain.data.reading.frames import TableLike
from imbtrain.data.schema import Labelled, Schema
from imbtrain.data.source import group_codes
from imbtrain.data.table import Table
from imbtrain.data.values import key_of
from imbtrain.decision import BestThreshold, Budget, Calibrator, MinExpectedCost, RecallFloor
from imbtrain.devices import moved_like
from imbtrain.experiment.components import build
from imbtrain.experiment.evaluation import Evaluation
from imbtrain.experiment.folder import RUN_FILES, is_first_process, staged
from imbtrain.experiment.model_spec import ModelSpec
from imbtrain.experiment.store import Stored, read_run, write_run
from imbtrain.training.rows import SCORING_ROWS, Features, Rows, chunk_rows, dense


class Decisions(NamedTuple):
    """For each row, its class scores (probabilities, if the run is calibrated) and its action."""

    scores: Tensor
    actions: Tensor


class Run(nn.Module):
    """A ``model``, its ``calibrator`` and decision ``rule``, and the ``schema`` of its table.

    :func:`load_run` gives one, and so does the ``run_`` of a fitted ``ImbalancedClassifier``.

    Args:
        schema: The table's classes, costs and encoding.
        spec: What the model and the rule are built from.
        config: The YAML that trains the run again.

    Example:
        >>> from imbtrain import ImbalancedClassifier
        >>> frame = pd.DataFrame({"amount": [900.5, 10.0, 25.0, 40.0] * 20})
        >>> model = ImbalancedClassifier(network="MLP", trainer={"max_steps": 50})
        >>> run = model.fit(frame, ["fraud", "ok", "ok", "ok"] * 20).run_
        >>> run.predict(frame.head(2)).decision.tolist()
        ['fraud', 'ok']
        >>> sum(len(part) for part in run.predict_chunks(frame))
        80
        >>> logits = run.logits(torch.zeros(3, 1))
        >>> run.decide(logits, CostMatrix.binary(fp=1, fn=9)).actions.shape
        torch.Size([3])
        >>> evaluation, unlabelled = run.outcome_of_file(frame.assign(target="ok"), FileOptions())
        >>> run.fit_rule(evaluation.scores, evaluation.labels, None, evaluation.costs)
        >>> run.save("runs/a")  # doctest: +SKIP
    """

    def __init__(self, schema: Schema, spec: ModelSpec, config: str = "") -> None:
        super().__init__()
        self.schema, self.spec, self.config = schema, spec, config
        self.model = spec.model()
        self.calibrator = Calibrator(spec.outputs)
        decision = dict(spec.decision)
        self.budget_column = decision.pop("per", None)
        if "action" in decision:
            names = {key_of(name): name for name in schema.costs.actions}
            decision["action"] = names.get(key_of(decision["action"]), str(decision["action"]))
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

    def decide(self, logits: Tensor, costs: CostMatrix, table: Table | None = None) -> Decisions:
        """The scores ``(N, C)`` and the action indices ``(N,)`` that the run's rule gives.

        Args:
            logits: ``(N, C)``.
            costs: For all rows, or for each.
            table: Holds the column that a budget goes by.
        """
        if not self.spec.calibrated:
            return Decisions(logits[:, self.schema.plain_actions].softmax(1), logits.argmax(1))
        probs, costs = self.calibrator(logits), self.schema.costs.foreseen(costs)
        if isinstance(self.rule, BestThreshold | RecallFloor):
            return Decisions(probs, torch.tensor(self.schema.plain_actions)[self.rule(probs)])
        if self.budget_column is None:
            return Decisions(probs, self.rule(probs, costs))
        if table is None:
            raise ValueError("decision.per names a column, but there is no table. Leave it out.")
        groups = group_codes(table, self.budget_column, "decision.per")
        return Decisions(probs, self.rule(probs, costs, groups))

    def predict(
        self, path: TableLike, carry: Sequence[Name] = (), options: FileOptions | None = None
    ) -> pd.DataFrame:
        """A row for each input row: ``p_<class>``, ``decision`` and ``expected_cost``.

        Args:
            path: A pandas or Polars DataFrame, or the path of a file. Columns go by name, and a
                pandas index is kept.
            carry: Columns to copy to the result, such as an id.
            options: How the table is written, where it does not show that itself.
        """
        scored = pd.concat(self.predict_chunks(path, carry, options), ignore_index=True)
        return scored.set_axis(path.index) if isinstance(path, pd.DataFrame) else scored

    def predict_chunks(
        self, path: TableLike, carry: Sequence[Name] = (), options: FileOptions | None = None
    ) -> Iterator[pd.DataFrame]:
        """What :meth:`predict` gives, in parts, for a file that is too large to load.

        Args:
            path: A DataFrame, or the path of a file.
            carry: Columns to copy to the result.
            options: How the table is written.
        """
        reading = path, options or FileOptions()
        is_whole = isinstance(self.rule, Budget)  # its rows compete, so it must see them together
        carry = [carry] if isinstance(carry, Name) else carry
        for table in (
            [self.schema.read_table(*reading)] if is_whole else self.schema.read_chunks(*reading)
        ):
            costs = self.schema.costs.matrix(table, realised=False)
            scores, actions = self.decide(
                self.logits(self.schema.encoder.encode(table)), costs, table
            )
            decisions = pd.Categorical.from_codes(actions.numpy(), self.actions)
            results: dict[str, Any] = {"decision": decisions}
            if self.spec.calibrated:
                names = [f"p_{name}" for name in self.schema.classes.names]
                results = dict(zip(names, scores.float().numpy().T, strict=True)) | results
                expected = MinExpectedCost().expected_costs(scores, costs)
                results["expected_cost"] = (
                    expected.gather(1, actions[:, None])[:, 0].float().numpy()
                )
            carried = table.frame[list(dict.fromkeys(table.find(name, "carry") for name in carry))]
            for name in results.keys() & set(carried):
                raise ValueError(f"carry names {name!r}, as is an output column. Rename it.")
            yield pd.concat([carried, pd.DataFrame(results, index=carried.index)], axis=1)

    def evaluate(self, rows: Rows, table: Table | None = None) -> Evaluation:
        return self.evaluate_logits(self.logits(rows.x), rows, table)

    def evaluate_logits(self, logits: Tensor, rows: Rows, table: Table | None = None) -> Evaluation:
        assert rows.costs
        decisions, calibrated = self.decide(logits, rows.costs, table), self.spec.calibrated
        return Evaluation(self.schema, rows.y, rows.costs, rows.weights, *decisions, calibrated)

    def outcome_of_file(self, path: TableLike, options: FileOptions) -> tuple[Evaluation, int]:
        """The evaluation on a table's labelled rows, and how many rows have no label.

        Args:
            path: A DataFrame, or the path of a file.
            options: How the table is written.
        """
        table = self.schema.read_table(path, options)
        rows = Labelled.of(table, self.schema.classes, self.schema.options)
        if not len(rows.labels):
            raise ValueError(f"{table.source} has no labels. Use imbtrain predict to score it.")
        return self.evaluate(self.schema.rows(rows), rows.table), len(table) - len(rows.labels)

    def calibrate(self, logits: Tensor, rows: Rows) -> None:
        # The logits must come from a model that was not trained on these rows.
        assert rows.costs
        if self.spec.calibrated:
            self.calibrator.fit(logits, rows.y, rows.weights)
            self.fit_rule(self.calibrator(logits), rows.y, rows.weights, rows.costs)

    def fit_rule(self, probs: Tensor, y: Tensor, weights: Tensor | None, costs: CostMatrix) -> None:
        """Choose a threshold, if the rule has one, on rows that the model was not trained on.

        Args:
            probs: Calibrated probabilities, ``(N, C)``.
            y: Class indices, ``(N,)``.
            weights: How many real-life rows each row stands for, ``(N,)``.
            costs: For all rows, or for each.
        """
        if isinstance(self.rule, RecallFloor):
            self.rule.fit(probs, y)
        elif isinstance(self.rule, BestThreshold):
            table = costs.by_action[..., self.schema.plain_actions, :]
            priced = CostMatrix(table, rows="predicted") if self.rule.objective == "cost" else None
            self.rule.fit(probs, y, weights, priced)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the folder that :func:`load_run` and the commands read.

        Args:
            folder: It appears only once it is whole.
            overwrite: Replace a run that is there, and remove that run's reports.
        """
        with staged(Path(folder).expanduser(), RUN_FILES, overwrite) as stage:
            if is_first_process():
                write_run(self.stored(), stage / "result")

    def stored(self) -> Stored:
        return Stored(asdict(self.spec), self.schema.state(), self.state_dict(), self.config)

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


def load_run(folder: str | PathLike[str], *, trust: bool = False) -> Run:
    """The run that ``imbtrain fit`` or a ``save`` wrote.

    Args:
        folder: The run's folder.
        trust: Allow it to import the classes that it names from outside imbtrain and torch.

    Example:
        >>> load_run("runs/a").predict("new.csv", carry=["id"])  # doctest: +SKIP
    """
    try:
        stored = read_run(Path(folder).expanduser())
        spec = ModelSpec(**stored.model)
        for name in [] if trust else spec.foreign_names():
            raise ValueError(
                f"The run in {folder} would import and run {name}. If you trust it, pass --trust "
                "(in Python, trust=True)."
            )
        run = Run(Schema.from_state(stored.schema), spec, stored.config)
        run.load_state_dict(stored.weights)
    except (json.JSONDecodeError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ValueError(
            f"The run in {folder} is damaged ({error!r}). Copy or fit it again."
        ) from error
    return run.eval()
