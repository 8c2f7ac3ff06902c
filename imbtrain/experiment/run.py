"""A trained model with all that it needs to score and decide new rows."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError
from torch import Tensor

from imbtrain.checks import check_count
from imbtrain.data.drift import drifted
from imbtrain.data.options import CostOptions, FileOptions, Name, TrueRate
from imbtrain.data.reading.frames import TableLike
from imbtrain.data.schema import Schema
from imbtrain.data.table import Table
from imbtrain.decision import Budget, MinExpectedCost
from imbtrain.docstrings import fill_args
from imbtrain.experiment.components import by_name
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.evaluation.testing import on_table
from imbtrain.experiment.folder import RUN_FILES, is_first_process, staged
from imbtrain.experiment.memory import Memory
from imbtrain.experiment.model_spec import ModelSpec
from imbtrain.experiment.scorer import Scorer
from imbtrain.experiment.settings import as_dict, as_options
from imbtrain.experiment.shipping.explaining import contributions, explained_classes, reasons
from imbtrain.experiment.shipping.exporting import exported
from imbtrain.experiment.shipping.revising import check_revisable, estimated_rate, revised
from imbtrain.experiment.store import Stored, read_run, write_run
from imbtrain.experiment.yaml_text import with_settings
from imbtrain.training.rows import Features


class Run(Scorer):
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
        >>> run.explain(frame.head(2)).amount.gt(0).tolist()
        [True, False]
        >>> later = run.revised(costs={"fp": 1, "fn": 50}, true_rate=0.01)
        >>> later = run.revised(true_rate=run.estimate_rate("new.csv"))  # doctest: +SKIP
        >>> torch.export.save(run.export(), "run.pt2")  # doctest: +SKIP
        >>> logits = run.logits(run.encode(frame.head(3)))
        >>> from imbtrain import CostMatrix
        >>> run.decide(logits, CostMatrix.binary(fp=1, fn=9)).actions.shape
        torch.Size([3])
        >>> evaluation, unlabelled = run.outcome_of_file(frame.assign(target="ok"), FileOptions())
        >>> run.fit_rule(evaluation.scores, evaluation.labels, None, evaluation.costs)
        >>> run.save("runs/a")  # doctest: +SKIP
    """

    def __init__(self, schema: Schema, spec: ModelSpec, config: str = "") -> None:
        super().__init__(schema, spec)
        self.config = config

    def predict(
        self,
        path: TableLike,
        carry: Sequence[Name] = (),
        options: FileOptions | None = None,
        *,
        allow_drift: bool = False,
        explain: int = 0,
    ) -> pd.DataFrame:
        """A row for each input row: ``p_<class>``, ``decision`` and ``expected_cost``.

        Args:
            path: A pandas or Polars DataFrame, or the path of a file or of a folder of images.
                Columns go by name, and a pandas index is kept.
            carry: Columns to copy to the result, such as an id.
            options: How the table is written, where it does not show that itself.
            allow_drift: Go on although a feature has turned empty or unseen in many rows.
            explain: Give each flagged row this many reasons, as ``reason_1`` and so on.
        """
        chunks = self.predict_chunks(path, carry, options, allow_drift=allow_drift, explain=explain)
        scored, *rest = chunks
        scored = pd.concat([scored, *rest]) if rest else scored
        scored.index = path.index if isinstance(path, pd.DataFrame) else pd.RangeIndex(len(scored))
        return scored

    @fill_args(predict)
    def predict_chunks(
        self,
        path: TableLike,
        carry: Sequence[Name] = (),
        options: FileOptions | None = None,
        *,
        allow_drift: bool = False,
        explain: int = 0,
    ) -> Iterator[pd.DataFrame]:
        """What :meth:`predict` gives, in parts, for a file that is too large to load."""
        carry, row = [carry] if isinstance(carry, Name) else carry, 1
        for table, logits in self.checked_logits(self.parts_of(path, options), allow_drift):
            results = self._results(table, logits, check_count(explain, "explain", 0))
            names = [*self.schema.encoder.contents.named("image") * table.is_folder, *carry]
            carried = {own: table.frame[own] for own in (table.find(n, "carry") for n in names)}
            is_skipped, notes = self.schema.encoder.contents.skipped(table)
            for note in notes:
                warnings.warn(note, stacklevel=2)
                results = {
                    k: pd.Series(v, table.frame.index).mask(is_skipped) for k, v in results.items()
                }
            for name in results.keys() & carried.keys():
                raise ValueError(f"carry names {name!r}, as is an output column. Rename it.")
            scored = pd.DataFrame(carried | results, index=table.frame.index, copy=False)
            rows = range(row, row := scored.index[-1] + 1)
            # An empty row of the file gets an empty row, so that the two line up.
            yield scored if len(scored) == len(rows) else scored.reindex(rows)

    def parts_of(self, path: TableLike, options: FileOptions | None) -> Iterable[Table]:
        # Under a budget the rows compete, so it must see them together.
        reading = path, options or FileOptions()
        if isinstance(self.rule, Budget):
            return [self.schema.read_table(*reading)]
        return self.schema.read_chunks(*reading)

    def checked_logits(
        self, tables: Iterable[Table], allow_drift: bool
    ) -> Iterator[tuple[Table, Tensor]]:
        # Drift is judged on all the parts, before the last is given.
        unknown, rows = Counter[str](), 0
        for table, following in pairwise(chain(tables, [None])):
            assert table is not None
            logits, rows = self.table_logits(table, unknown), rows + len(table)
            is_judged = following is None and not allow_drift
            if is_judged and (changes := drifted(self.schema.usual_gaps, unknown, rows)):
                raise ValueError(
                    f"{' '.join(changes[:5])} Check how the table was exported, or pass "
                    "--allow_drift (in Python, allow_drift=True) to score it all the same."
                )
            yield table, logits

    def _results(self, table: Table, logits: Tensor, explain: int) -> dict[str, Any]:
        costs = self.schema.costs.matrix(table, realised=False)
        scores, actions = self.decide(logits, costs, table)
        results = {"decision": pd.Categorical.from_codes(actions.numpy(), self.actions)}
        if self.spec.calibrated:
            names = [f"p_{name}" for name in self.schema.classes.names]
            expected = MinExpectedCost().expected_costs(scores, costs).gather(1, actions[:, None])
            results = dict(zip(names, scores.float().numpy().T, strict=True)) | results
            results["expected_cost"] = expected[:, 0].float().numpy()
        return results | (reasons(self, table, scores, actions, explain) if explain else {})

    @fill_args(predict)
    def explain(self, path: TableLike, options: FileOptions | None = None) -> pd.DataFrame:
        """For each row and each of the model's columns, how far that moved the row's log odds.

        A row's values add up to its log odds less those of a typical row. They are for the positive
        class or, of more than two, for the class whose probability is highest against its share.
        """
        table = self.schema.read_table(path, options or FileOptions())
        classes = explained_classes(self, self.scores(self.table_logits(table)))
        index = path.index if isinstance(path, pd.DataFrame) else table.frame.index - 1
        return contributions(self, table, classes).set_axis(index)

    def revised(
        self,
        *,
        costs: Mapping[str, Any] | CostOptions | None = None,
        decision: Any = None,
        true_rate: TrueRate | None = None,
    ) -> "Run":
        """A run with the same model that decides in another way. This one stays as it is.

        Args:
            costs: Those that change, such as ``{"fn": 200}``.
            decision: Another rule, or the arguments that change, such as ``{"limit": 50}``.
            true_rate: The positive class's new share, or each class's by name.
        """
        rule = by_name(as_dict(decision), "decision")
        run, settings = revised(self, as_options(costs, CostOptions, "costs"), rule, true_rate)
        run.config = self.config and with_settings(self.config, settings)
        return run

    @fill_args(predict)
    def estimate_rate(
        self, path: TableLike, options: FileOptions | None = None, *, allow_drift: bool = False
    ) -> dict[Name, float]:
        """Each class's share of unlabelled rows, for :meth:`revised`.

        It holds if only the shares have changed, and not what each class looks like.

        Raises:
            ValueError: If the rows are too few, or the model too weak, to tell.
        """
        check_revisable(self)
        tables = self.schema.read_chunks(path, options or FileOptions())
        parts = (logits.float() for _, logits in self.checked_logits(tables, allow_drift))
        return estimated_rate(self, torch.cat(list(parts)))

    def export(self) -> torch.export.ExportedProgram:
        """A program for ``torch.export.save``, from encoded rows to probabilities and actions.

        It needs only torch. If any cost comes from a column, it also takes ``cost_by_action``. A
        budget holds within one call.
        """
        return exported(self)

    @fill_args(predict)
    def encode(self, path: TableLike, options: FileOptions | None = None) -> Features:
        """The rows as the model and :meth:`export`'s program take them, ``(N, width)``."""
        return self.schema.encoder.encode(self.schema.read_table(path, options or FileOptions()))

    def outcome_of_file(
        self, path: TableLike, options: FileOptions, *, allow_seen: bool = False
    ) -> tuple[Evaluation, int]:
        """The evaluation on a table's labelled rows, and how many rows have no label.

        Args:
            path: A DataFrame, or the path of a file.
            options: How the table is written.
            allow_seen: Go on although the model was trained on some of the rows.
        """
        table = self.schema.read_table(path, options)
        evaluation, rows, _ = on_table(self, table, allow_seen)
        return evaluation, len(table) - len(rows)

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
        schema, tensors = self.schema.state()
        tensors |= self.state_dict() | self.memory.tensors()
        return Stored(asdict(self.spec), schema, tensors, self.config)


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
        run = Run(Schema.from_state(stored.schema, stored.weights), spec, stored.config)
        run.memory = Memory.taken_from(stored.weights)
        run.load_state_dict(stored.weights)
    except (json.JSONDecodeError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ValueError(
            f"The run in {folder} is damaged ({error!r}). Copy or fit it again."
        ) from error
    return run.eval()
