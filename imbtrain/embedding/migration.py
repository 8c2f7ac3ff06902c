"""Bring the state that format 1 kept in checkpoints into today's form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from imbtrain.embedding.bank import Bank
from imbtrain.embedding.head import Head
from imbtrain.embedding.oversampler import Oversampler
from imbtrain.embedding.settings import Settings
from imbtrain.heads import linear_layers


def is_format_1(state: Mapping[str, Any]) -> bool:
    return "_extra_state" in state


def head_of_format_1(model: nn.Module, old: Mapping[str, Any]) -> str | None:
    """It kept no name for a head that was found by itself, but its bank has the head's sizes."""
    sizes = old["bank.rows"].shape[1], len(old["bank.written"])
    layers = reversed(linear_layers(model).items())
    return next(
        (name for name, m in layers if (m.in_features, max(m.out_features, 2)) == sizes), None
    )


def from_format_1(
    old: Mapping[str, Any], settings: Settings, head: Head, like: Tensor
) -> dict[str, Tensor]:
    """The same rows, counts and place in the run. The head's present weights count as its start."""
    classes, width = len(old["bank.written"]), old["bank.rows"].shape[1]
    bank = Bank(classes, (len(old["bank.rows"]) - 1) // classes, width)
    kept = {name: old[f"bank.{name}"] for name in ("rows", "steps", "written")}
    bank.load_state_dict(kept | {"weights": torch.ones_like(bank.weights)})
    state = Oversampler(settings, head, classes, like).cpu()
    state.seed, state.step = old["_extra_state"]["counters"][:2]
    state.shared_at = state.refitted_at = state.step
    order = bank.ages(state.step)[bank.occupied].argsort(descending=True, stable=True)
    state.bank.add(*(part[order] for part in bank.contents()), step=state.step)
    state.tally.copy_(old["tally"])

    _, counts, weighed, total = old["mix.totals"] + old["mix.unshared"]
    for rows, labels, *_ in old["_extra_state"]["pending"]:
        state.bank.add(rows, labels, torch.ones(len(rows)), step=state.step)
        counts = counts + labels.bincount(minlength=classes + 1)[:classes]
    weights = (total / weighed).where(old["mix.weighs"] & (total > 0), 1)
    state.mix.counts.copy_(counts)
    state.mix.shift.copy_(weights.log() - old["mix.added"])
    return state.saved()
