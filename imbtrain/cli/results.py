"""All that the terminal and the report say of a run's test."""

from imbtrain.cli.setup import setup_of
from imbtrain.cli.summary import Figures, sentence
from imbtrain.data.labelled import Labelled
from imbtrain.experiment.evaluation.decided import caveats
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.evaluation.importance import column_importance
from imbtrain.experiment.scorer import Scorer


def described(
    run: Scorer, evaluation: Evaluation, rows: Labelled | None, split: str, notes: list[str]
) -> Figures:
    """The figures of ``evaluation``, with words. Columns are shuffled among ``rows``."""
    figures = evaluation.figures()
    return figures | {
        "summary": sentence(figures),
        "setup": setup_of(run, split),
        "importance": column_importance(run, rows) if rows else {},
        "notes": notes + caveats(run.schema, evaluation.calibrated),
    }
