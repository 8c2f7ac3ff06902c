"""Which columns moved a row's score: Shapley values, along a few paths from typical rows."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from imbtrain.data.table import Table
from imbtrain.experiment.scorer import Scorer
from imbtrain.training.rows import dense

_STEPS = 512  # rows to score for each row explained, at most, until only two paths are left
_CELLS = 2**22


def contributions(run: Scorer, table: Table, targets: Tensor) -> pd.DataFrame:
    """What each column adds to the log odds of each row's class in ``targets``, ``(N,)``.

    A path starts at a background row and takes the row's values one column at a time. Each order is
    also walked backwards, which shares out the effect of two columns together evenly.
    """
    encoder = run.schema.encoder
    places, rng = encoder.places(), np.random.default_rng(0)
    if not places:
        raise ValueError(
            "This run reads sparse rows or a datamodule, so it has no columns to name."
        )
    starts = (
        torch.zeros(1, encoder.width) if run.memory.background is None else run.memory.background
    )
    pairs = min(max(_STEPS // (2 * len(places)), 1), max(len(starts), 4))
    orders = np.stack([rng.permutation(len(places)) for _ in range(pairs)])
    turns = torch.from_numpy(np.concatenate([orders, len(places) - 1 - orders]))
    owners = torch.empty(encoder.width, dtype=torch.long)
    for column, own in enumerate(places.values()):
        owners[own] = column
    # For each path and step, which places already hold the row's own values.
    is_own = turns[:, None, owners] < torch.arange(len(places) + 1)[:, None]
    starts = starts[torch.arange(pairs).repeat(2) % len(starts), None]
    parts, done = [torch.zeros(0, len(places))], 0
    for part in encoder.parts(table) if len(table) else ():
        for x in dense(encoder.encode(part)).split(max(_CELLS // is_own.numel(), 1)):
            mixed = torch.where(is_own, x[:, None, None], starts)
            probs = run.scores(run.logits(mixed.flatten(0, 2))).unflatten(0, (len(x), -1))
            own = probs[torch.arange(len(x)), :, targets[done : (done := done + len(x))]]
            gains = own.double().logit(1e-12).view(mixed.shape[:3]).diff()
            parts.append(gains.gather(2, turns.expand_as(gains)).mean(1).float())
    return pd.DataFrame(torch.cat(parts).numpy(), table.frame.index, list(places))


def explained_classes(run: Scorer, probs: Tensor, actions: Tensor | None = None) -> Tensor:
    """The positive class of two. Of more, the one decided on, or else the one that rose most."""
    if probs.shape[1] == 2:
        return torch.ones(len(probs), dtype=torch.long)
    risen = (probs / torch.tensor(run.schema.shares).clamp_min(1e-12)).argmax(1)
    if actions is None:
        return risen
    is_meant = torch.tensor(run.schema.plain_actions) == actions[:, None]
    return torch.where(is_meant.sum(1) == 1, is_meant.int().argmax(1), risen)


def reasons(
    run: Scorer, table: Table, probs: Tensor, actions: Tensor, count: int
) -> dict[str, Any]:
    """For each flagged row, the ``count`` columns that raised its score most, with their values."""
    flagged = np.flatnonzero(actions != run.schema.plain_actions[run.schema.common])
    rows, cells = table.take(flagged), np.full((len(table), count), None)
    moves = contributions(run, rows, explained_classes(run, probs, actions)[flagged])
    ranks = (-moves.to_numpy()).argsort(1, kind="stable").argsort(1)
    for column, name in enumerate(moves):
        shown = np.flatnonzero((ranks[:, column] < count) & (moves[name] > 0))
        has_value = rows.has(name) and name not in run.schema.encoder.contents.kinds
        values = rows.column(name, "a feature").cells.iloc[shown] if has_value else None
        words = name if values is None else [_reason(name, value) for value in values]
        cells[flagged[shown], ranks[shown, column]] = words
    return {f"reason_{i + 1}": pd.array(cells[:, i], "string") for i in range(count)}


def _reason(name: str, value: object) -> str:
    return f"{name} is empty" if pd.isna(value) or value == "" else f"{name} = {value}"
