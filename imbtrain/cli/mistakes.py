"""The texts or images on which a run went most wrong."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import Image

from imbtrain.data.content.images import read_pixels
from imbtrain.data.labelled import Labelled
from imbtrain.experiment.evaluation.figures import Evaluation

_COUNT, _SIDE, _LETTERS = 20, 112, 400


def check_showable(show: bool, embeds: bool) -> None:
    if show and not embeds:
        raise ValueError("show_mistakes is for text and images, and there are none. Leave it out.")


def worst_mistakes(evaluation: Evaluation, rows: Labelled | None, show: bool) -> dict[str, Any]:
    """The costliest or, with no costs, the surest. Their contents come only with ``show``."""
    schema, labels, actions = evaluation.schema, evaluation.labels, evaluation.actions
    contents = schema.encoder.contents
    check_showable(show, bool(contents.kinds))
    if rows is None or not contents.kinds:
        return {}
    lift = evaluation.scores.double()
    if evaluation.calibrated:
        lift = lift / torch.tensor(schema.shares).clamp_min(1e-12)
    doubt = (lift.gather(1, labels[:, None])[:, 0] / lift.sum(1)).numpy()
    costs = evaluation.costs.incurred(actions, labels).numpy()
    order = np.lexsort((doubt, -costs * (not schema.costs.assumed)))
    worst = order[(evaluation.flags(actions) != labels).numpy()[order]][:_COUNT]
    table, names = rows.table.take(worst), list(schema.costs.actions)
    items = {name: contents.items(table, name).values for name in contents.kinds if show}
    files = [table.column(name, "data.image").cells.fillna("") for name in contents.named("image")]
    mistakes, previews = [], []
    for place, row in enumerate(worst):
        where = [f"row {table.frame.index[place]}"] * (not table.is_folder)
        mistakes.append(
            {
                "where": ", ".join(
                    filter(None, [*where, *(str(own.iloc[place]) for own in files)])
                ),
                "actual": schema.classes.names[labels[row]],
                "decision": names[actions[row]],
                "cost": float(costs[row]),
            }
        )
        filled = ((contents.kinds[name], own[place]) for name, own in items.items() if own[place])
        previews.append([(kind, _preview(kind, value)) for kind, value in filled])
    return {"mistakes": mistakes, "previews": previews}


def _preview(kind: str, value: str) -> str:
    if kind == "text":
        return value[:_LETTERS] + "\N{HORIZONTAL ELLIPSIS}" * (len(value) > _LETTERS)
    Image.fromarray(read_pixels(value, _SIDE)).save(file := BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + b64encode(file.getvalue()).decode()
