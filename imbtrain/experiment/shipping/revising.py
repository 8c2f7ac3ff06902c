"""New costs, another rule or a new base rate for a trained run."""

import copy
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from imbtrain.data.cost_spec import CostSpec
from imbtrain.data.keys import key_of
from imbtrain.data.labelled import true_shares
from imbtrain.data.options import CostOptions, Name, TrueRate
from imbtrain.data.schema import Schema
from imbtrain.decision import BestThreshold, RecallFloor
from imbtrain.experiment.method import Spec
from imbtrain.experiment.scorer import Scorer
from imbtrain.functional.calibration.prior import estimate_prior

ScorerT = TypeVar("ScorerT", bound=Scorer)

_MOST_ERROR = 0.35  # of an estimated share; beyond it, its interval spans a factor of four


def revised(
    run: ScorerT, costs: CostOptions, decision: Spec, true_rate: TrueRate | None
) -> tuple[ScorerT, dict[str, Any]]:
    """A run with the same model, and the keys of a config that have changed."""
    check_revisable(run)
    new, settings = copy.copy(run), dict[str, Any]()
    new._modules = dict(run._modules)  # or the two would share their calibrator and rule
    new.calibrator, new.schema = copy.deepcopy(run.calibrator), copy.copy(run.schema)
    schema = new.schema
    if true_rate is not None:
        shares = true_shares(true_rate, schema.classes)
        new.calibrator.set_prior(shares)
        schema.shares = shares.tolist()
        schema.options = replace(schema.options, true_rate=true_rate)
        settings["data"] = {"true_rate": true_rate}
    if costs != CostOptions() or schema.costs.assumed:
        merged = _merged(schema, costs)
        spec = CostSpec.fit(merged, schema.classes, schema.shares)
        spec.typical = {k: mean for k, mean in schema.costs.typical.items() if k in spec.columns}
        schema.plain_actions, schema.costs = _plain_actions(schema, spec), spec
        settings["costs"] = {key: cost for key, cost in asdict(merged).items() if cost is not None}
    is_same_rule = decision.get("use") in (None, run.spec.decision["use"])
    settings["decision"] = (run.spec.decision if is_same_rule else {}) | decision
    new.spec = replace(run.spec, decision=settings["decision"])
    new.build_rule()
    if isinstance(new.rule, BestThreshold | RecallFloor):
        _refit_threshold(new)
    return new.eval(), settings


def check_revisable(run: Scorer) -> None:
    if not run.spec.calibrated:
        raise ValueError(
            "This run's loss built the costs into its scores, so its costs, rule and base rate "
            "cannot change. Fit it again, with the new costs or with another loss."
        )


def estimated_rate(run: Scorer, logits: Tensor) -> dict[Name, float]:
    """Each class's share of the rows that have these ``logits``, if the rows can tell."""
    shares, errors = estimate_prior(run.calibrator(logits), run.calibrator.prior)
    # The calibration is uncertain too, and no number of new rows mends that.
    errors *= (1 + len(logits) / run.memory.calibration_rows) ** 0.5
    names, relative = run.schema.classes.names, (errors / shares).numpy()
    rarer = np.delete(np.arange(len(names)), int(shares.argmax()))
    if np.median(relative[rarer]) > _MOST_ERROR:
        worst = rarer[relative[rarer].argmax()]
        high = min(float(shares[worst] + 2 * errors[worst]), 1)
        low = max(float(shares[worst] - 2 * errors[worst]), 0)
        raise ValueError(
            f"These {len(logits):,} rows cannot tell the share of {names[worst]!r}, which could be "
            f"anything from {low:.2g} to {high:.2g}. That needs more rows or a sharper model. Give "
            "data.true_rate as a number, or leave it out."
        )
    # A share that the rows cannot tell from none must not rule its class out.
    shares = shares.maximum(errors.minimum(run.calibrator.prior.double()) / 2).clamp_min(1e-12)
    return dict(zip(names, (shares / shares.sum()).tolist(), strict=True))


def _merged(schema: Schema, new: CostOptions) -> CostOptions:
    """The run's costs, with those that ``new`` names in their place."""
    old, names = schema.costs, schema.classes.names
    given = {key: cost for key, cost in asdict(new).items() if cost is not None}
    if old.assumed:
        return new
    if new.actions is not None:
        known = {key_of(name): name for name in old.actions}
        if not known.keys() >= set(map(key_of, new.actions)):  # a new set of actions
            return new
        rows: dict[Any, Any] = {known[key_of(name)]: row for name, row in new.actions.items()}
        return replace(new, actions=old.actions | rows)
    if list(old.actions) != names or len(names) != 2:
        raise ValueError(
            f"This run has the actions {list(old.actions)[:30]}, so give their new costs under "
            f"costs.actions, not costs.{min(given)}."
        )
    (tn, fn), (fp, tp) = old.actions.values()
    return replace(CostOptions(fp, fn, tp, tn), **given)


def _plain_actions(schema: Schema, spec: CostSpec) -> list[int]:
    """With no table at hand, a cost from a column is taken to be the dearest."""
    if list(spec.actions) == list(schema.costs.actions) and spec.columns:
        return schema.plain_actions
    rows = {k: [1e30 if isinstance(c, str) else c for c in row] for k, row in spec.actions.items()}
    return spec.plain_actions(schema.classes, CostSpec(rows).matrix())  # type: ignore[arg-type]


def _refit_threshold(run: Scorer) -> None:
    name, costs = type(run.rule).__name__, run.schema.costs
    if run.memory.held_out is None:
        raise ValueError(f"This run kept no held-out scores to fit {name} on. Fit it again.")
    if costs.columns and getattr(run.rule, "objective", None) == "cost":
        raise ValueError(
            f"The run kept no rows' own costs to fit {name} on. Use MinExpectedCost, which suits "
            "such costs better."
        )
    logits, labels, weights, groups = run.memory.held_out
    y, shares = labels.long(), run.calibrator.prior.double()
    weights = weights * (shares / y.bincount(weights.double(), 2))[y]
    matrix = None if costs.columns else costs.matrix()
    run.fit_rule(run.calibrator(logits.double()), y, weights, matrix, groups.numpy())
