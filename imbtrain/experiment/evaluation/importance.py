"""Which columns a model relies on, from shuffling each among held-out rows."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from imbtrain.data.labelled import Labelled
from imbtrain.experiment.scorer import Scorer
from imbtrain.training.rows import dense

_MOST_COLUMNS = 60  # of more, those whose means differ most between the classes
_SCORED_ROWS, _MOST_ROWS = 60_000, 4000  # over all columns, and for each


def column_importance(run: Scorer, rows: Labelled) -> dict[str, float]:
    """Each column's share of the rise in log loss, largest first. Each class counts alike.

    The places of a vector count as one column. Sparse columns have no names, and get no shares.
    """
    encoder, labels = run.schema.encoder, rows.labels
    places = encoder.places()
    present = np.unique(labels)
    is_one_content = list(places) == list(encoder.contents.kinds)[:1]
    if not places or is_one_content or len(present) < 2:
        return {}
    budget = min(_SCORED_ROWS // min(len(places), _MOST_COLUMNS), _MOST_ROWS)
    each, rng = max(budget // len(present), 1), np.random.default_rng(0)
    # A rare class's rows come several times, each with other values shuffled in.
    picks = [np.resize(rng.permutation(np.flatnonzero(labels == c)), each) for c in present]
    sample = rows.take(np.concatenate(picks))
    x, y = dense(encoder.encode(sample.table)), torch.from_numpy(sample.labels)
    prior, donors = torch.tensor(run.schema.shares).clamp_min(1e-12), rng.permutation(len(x))

    def loss(values: Tensor) -> float:
        scores = run.scores(run.logits(values)).double().clamp_min(1e-12)
        return float(torch.nn.functional.cross_entropy((scores / prior).log(), y))

    gaps = x.unflatten(0, (len(present), each)).mean(1).std(0) / x.std(0).clamp_min(1e-6)
    names = sorted(places, key=lambda name: -float(gaps[places[name]].max()))[:_MOST_COLUMNS]
    rises, usual = {}, loss(x)
    for name in names:
        shuffled = x.clone()
        shuffled[:, places[name]] = x[:, places[name]][donors]
        rises[name] = max(loss(shuffled) - usual, 0)
    ranked = pd.Series(rises).sort_values(ascending=False, kind="stable")
    return (ranked / ranked.sum()).to_dict() if ranked.any() else {}
