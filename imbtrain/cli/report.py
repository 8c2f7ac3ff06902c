"""Write a result as ``metrics.json`` and one self-contained page, ``report.html``."""

import warnings
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from imbtrain.cli import formats, summary
from imbtrain.cli.summary import Figures, Grid
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.folder import write_json
from imbtrain.metrics import plots

_MOST_CLASSES_SHOWN, _MOST_COLUMNS_SHOWN = 30, 12


def write_report(
    folder: Path, title: str, figures: Figures, evaluation: Evaluation, ranking: Grid | None = None
) -> None:
    """``figures`` are those of ``evaluation``, with a ``summary``, ``setup`` and ``notes``."""
    write_json(folder / "metrics.json", {k: v for k, v in figures.items() if k != "previews"})
    schema = evaluation.schema
    page = Environment(
        loader=PackageLoader("imbtrain.cli", "."), autoescape=True, undefined=StrictUndefined
    )
    page.filters |= {"number": formats.number, "count": formats.count}
    html = page.get_template("report.html").render(
        title=title,
        figures=figures,
        ranking=ranking,
        totals=summary.totals_grid(figures),
        scores=summary.scores_grid(figures),
        by_class=summary.classes_grid(figures),
        by_size=summary.sizes_grid(figures),
        importance=summary.importance_grid(figures, _MOST_COLUMNS_SHOWN),
        charts=_charts(evaluation),
        classes=schema.classes.names[:_MOST_CLASSES_SHOWN],
        actions=list(schema.costs.actions)[: _MOST_CLASSES_SHOWN + 5],
        cells={(cell["actual"], cell["action"]): cell for cell in figures["confusion"]},
        weighted=evaluation.weights is not None,
    )
    (folder / "report.html").write_text(html, encoding="utf-8")


def _charts(evaluation: Evaluation) -> dict[str, str]:
    if len(evaluation.labels.unique()) < 2:
        return {}
    names, flags = evaluation.schema.classes.names, evaluation.flags(evaluation.actions)
    drawings: dict[str, Callable[..., Any]] = {
        "Precision and recall": partial(plots.plot_precision_recall, actions=flags, names=names),
        "ROC": partial(plots.plot_roc, actions=flags, names=names),
    }
    if evaluation.calibrated:
        if len(names) == 2 == evaluation.costs.num_actions and evaluation.schema.plain_actions == [
            0,
            1,
        ]:
            drawings["Cost against threshold"] = partial(
                plots.plot_cost_curve, costs=evaluation.costs, actions=evaluation.actions
            )
        drawings["Reliability"] = partial(plots.plot_reliability, names=names)
    return {title: _as_image(draw, evaluation) for title, draw in drawings.items()}


def _as_image(draw: Callable[..., Any], evaluation: Evaluation) -> str:
    height = 3.6 if len(evaluation.schema.classes) <= 3 else 5  # with the legend below
    figure, svg = Figure(figsize=(4.6, height), layout="constrained"), BytesIO()
    draw(evaluation.scores, evaluation.labels, weights=evaluation.weights, ax=figure.subplots())
    # The browser draws the text, so it needs no font here that covers every class name.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()
