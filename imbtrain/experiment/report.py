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

from imbtrain.experiment.outcome import Outcome
from imbtrain.experiment.store import write_json
from imbtrain.experiment.summary import Figures, Grid, number, scores_grid
from imbtrain.metrics import plots

REPORT_FILES = ("metrics.json", "report.html")
_MOST_CLASSES_SHOWN = 30


def write_report(
    folder: Path, title: str, figures: Figures, outcome: Outcome, ranking: Grid | None = None
) -> None:
    """``figures`` are those of ``outcome``, with a ``summary`` and ``notes``."""
    write_json(folder / "metrics.json", figures)
    schema = outcome.schema
    page = Environment(
        loader=PackageLoader("imbtrain.experiment", "."), autoescape=True, undefined=StrictUndefined
    )
    page.filters["number"] = number
    html = page.get_template("report.html").render(
        title=title,
        figures=figures,
        ranking=ranking,
        scores=scores_grid(figures),
        charts=_charts(outcome),
        classes=schema.classes.names[:_MOST_CLASSES_SHOWN],
        actions=list(schema.pricing.actions)[: _MOST_CLASSES_SHOWN + 5],
        cells={(cell["actual"], cell["action"]): cell for cell in figures["confusion"]},
        weighted=outcome.weights is not None,
    )
    (folder / "report.html").write_text(html, encoding="utf-8")


def _charts(outcome: Outcome) -> dict[str, str]:
    if len(outcome.labels.unique()) < 2:
        return {}
    names, flags = outcome.schema.classes.names, outcome.flags(outcome.actions)
    drawings: dict[str, Callable[..., Any]] = {
        "Precision and recall": partial(plots.plot_precision_recall, actions=flags, names=names),
        "ROC": partial(plots.plot_roc, actions=flags, names=names),
    }
    if outcome.calibrated:
        if len(names) == 2 == outcome.costs.num_actions and outcome.schema.plain_actions == [0, 1]:
            drawings["Cost against threshold"] = partial(
                plots.plot_cost_curve, costs=outcome.costs, actions=outcome.actions
            )
        drawings["Reliability"] = partial(plots.plot_reliability, names=names)
    return {title: _as_image(draw, outcome) for title, draw in drawings.items()}


def _as_image(draw: Callable[..., Any], outcome: Outcome) -> str:
    figure, svg = Figure(figsize=(4.6, 3.6), layout="constrained"), BytesIO()
    draw(outcome.scores, outcome.labels, weights=outcome.weights, ax=figure.subplots())
    # The browser draws the text, so it needs no font here that covers every class name.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()
