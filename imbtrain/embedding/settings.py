"""The checked arguments of embedding oversampling."""

import copy
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from torch import nn

from imbtrain.checks import IGNORE_INDEX, check_choice, check_count
from imbtrain.embedding.mixup import MixupPlanner
from imbtrain.embedding.neighbourhood import Metric
from imbtrain.embedding.plans import Planner
from imbtrain.embedding.smote import Cleaning, SmotePlanner
from imbtrain.embedding.spread import SpreadPlanner
from imbtrain.functional.rules import adasyn_weights, borderline_weights
from imbtrain.functional.tensors.weights import check_range
from imbtrain.quotas import checked_ratio

Method: TypeAlias = Literal["smote", "borderline", "adasyn", "mixup", "spread"]

_ANCHOR_RULES = {"smote": None, "borderline": borderline_weights, "adasyn": adasyn_weights}
_NEIGHBOUR_DEFAULTS = {"k": 5, "metric": "euclidean", "clean": None, "guard": False}


@dataclass
class Settings:
    """The arguments of :class:`EmbeddingLoss`, apart from the head."""

    method: Method = "smote"
    ratio: float = 1.0
    weight: float | None = None
    rows: int | None = None
    refit: bool = True
    k: int = 5
    metric: Metric = "euclidean"
    clean: Cleaning | None = None
    guard: bool = False
    spread: float | None = None
    warmup: int = 0
    loss: nn.Module | None = None
    bank_size: int | None = None
    ignore_index: int = IGNORE_INDEX
    seed: int | None = None

    def __post_init__(self) -> None:
        check_choice(self.method, "method", get_args(Method))
        check_choice(self.metric, "metric", get_args(Metric))
        check_choice(self.clean, "clean", [None, *get_args(Cleaning)])
        self.ratio = float(checked_ratio(self.ratio))
        for name, least in {"k": 1, "warmup": 0, "bank_size": 1, "seed": 0, "rows": 0}.items():
            if (value := getattr(self, name)) is not None:
                check_count(value, name, 2 if name == "rows" and value else least)
        for name in ("weight", "spread"):
            if (value := getattr(self, name)) is not None:
                check_range(value, name)
        searches = self.method in _ANCHOR_RULES
        for name, default in ({"spread": None} if searches else _NEIGHBOUR_DEFAULTS).items():
            if (value := getattr(self, name)) != default:
                raise ValueError(f"{name}={value!r} has no part in {self.method!r}. Leave it out.")
        if searches and self.k > (self.bank_size or self.k):
            raise ValueError(f"k={self.k} is over bank_size={self.bank_size}. Raise bank_size.")
        self.loss = None if self.loss is None else _as_row_loss(self.loss)

    @property
    def synthetic_weight(self) -> float:
        return (
            (0.25 if self.method in _ANCHOR_RULES else 1.0) if self.weight is None else self.weight
        )

    @property
    def synthetic_rows(self) -> int:
        return (128 if self.method == "mixup" else 64) if self.rows is None else self.rows

    def planner(self, rows: int) -> Planner:
        """How to make ``rows`` synthetic rows at a time."""
        if self.method == "mixup":
            return MixupPlanner(rows, 1.0 if self.spread is None else self.spread)
        if self.method == "spread":
            return SpreadPlanner(rows, 2.0 if self.spread is None else self.spread)
        rule = _ANCHOR_RULES[self.method]
        return SmotePlanner(self.k, rows, self.metric, self.guard, self.clean, rule)

    def rows_a_class(self, classes: int, width: int) -> int:
        """More rows of a common class would crowd a rare one's few out of a refit."""
        usual = min(max(64, 512 // classes), 2**26 // (classes * width))
        return self.bank_size or max(usual, self.k + 1)


def _as_row_loss(loss: nn.Module) -> nn.Module:
    """A copy of ``loss`` that gives one value a row."""
    if not callable(loss):
        raise TypeError(f"loss={loss!r} is not a loss. Pass a module, such as FocalLoss().")
    shifts = (getattr(loss, name, None) for name in ("weight", "pos_weight", "log_shift"))
    if any(shift is not None for shift in shifts) or getattr(loss, "label_smoothing", None):
        raise ValueError(
            f"loss={type(loss).__name__} has class weights, offsets or label smoothing, but the "
            "synthetic rows already have the target mix. Keep those to the real rows' loss."
        )
    loss = copy.copy(loss)
    if hasattr(loss, "reduction"):
        vars(loss)["reduction"] = "none"
    return loss
