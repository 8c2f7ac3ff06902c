"""A trained run takes new costs, rules and base rates, explains itself, and exports."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import imbtrain as it
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.method import Method
from imbtrain.functional.calibration.prior import estimate_prior
from tests.support import ROOT, payments

TRAIN, NEW = payments(1600).drop(columns="ref"), payments(2000, seed=1)
PRICED = {"fp": 30, "tp": 30, "fn": "amount"}
REVIEW = {"actions": {"pass": [0, 50], "review": [3, 3], "block": [20, 0]}}


def fitted(frame=TRAIN, **settings):
    method = {"network": "MLP"} if "ensemble" not in settings else {}
    options = method | {"trainer": {"max_steps": 100}, "data": {"target": "label"}}
    return it.ImbalancedClassifier(**options | settings).fit(frame).run_


@pytest.fixture(scope="module")
def run():
    return fitted(costs=PRICED)


@pytest.mark.parametrize(
    "change",
    [
        {"costs": {"fp": 5, "tp": 30, "fn": "amount"}},
        {"costs": REVIEW | {"actions": REVIEW["actions"] | {"pass": [0, "amount"]}}},
        {"decision": {"use": "Budget", "limit": 9, "per": "shop"}},
        {"decision": {"use": "RecallFloor", "recall": 0.7}},
        {"decision": "BestThreshold"},
    ],
)
def test_a_revised_run_decides_as_one_that_was_fitted_so(change, run, tmp_path):
    before = run.predict(NEW)
    run.save(tmp_path / "a")
    it.load_run(tmp_path / "a").revised(**change).save(tmp_path / "b")
    expected = fitted(**{"costs": PRICED} | change).predict(NEW)
    pd.testing.assert_frame_equal(it.load_run(tmp_path / "b").predict(NEW), expected)
    assert not expected.equals(before)
    run.revised(**change, true_rate=0.5)
    assert run.predict(NEW).equals(before)


def test_only_what_is_named_changes(run):
    assert run.revised(costs={"fn": 200}).schema.costs.actions == {
        "fine": [0, 200],
        "fraud": [30, 30],
    }
    budget = run.revised(costs=REVIEW, decision={"use": "Budget", "action": "review", "limit": 9})
    tighter = budget.revised(costs={"actions": {"block": [25, 0]}}, decision={"limit": 4})
    assert tighter.schema.costs.actions == REVIEW["actions"] | {"block": [25, 0]}
    assert (tighter.predict(NEW).decision == "review").sum() == 4
    assert "limit: 4" in tighter.config
    with pytest.raises(ValueError, match=r"under costs\.actions"):
        budget.revised(costs={"fn": 1})
    with pytest.raises(ValueError, match="cannot change"):
        fitted(costs=PRICED, loss="ExpectedCostLoss").revised(costs={"fp": 1})


def test_a_new_base_rate_follows_bayes_rule_and_keeps_a_recall_floor(run):
    floor = run.revised(decision={"use": "RecallFloor", "recall": 0.7})
    old, new = floor.predict(NEW), floor.revised(true_rate=0.01).predict(NEW)
    odds = old.p_fraud / old.p_fine * (0.01 / 0.99) * 7
    np.testing.assert_allclose(new.p_fraud, odds / (1 + odds), rtol=1e-3)
    assert new.decision.equals(old.decision)


def test_a_run_of_format_1_takes_new_costs_and_explains():
    stored = ROOT / "tests/released/format_1"
    run, new = it.load_run(stored / "table-run"), stored / "new.csv"
    scored = run.revised(costs={"fp": 1, "fn": 9, "tp": 0}).predict(new, explain=1)
    assert (scored.decision == "fraud").equals(scored.p_fraud > 0.1)
    assert scored.reason_1.notna().any()
    with pytest.raises(ValueError, match="Fit it again"):
        run.revised(decision="BestThreshold")


def exact_probabilities(shares, prior, rows, rng):
    y = rng.choice(len(shares), rows, p=shares)
    x = rng.normal(size=(rows, len(shares))) + 2 * np.eye(len(shares))[y]
    return torch.tensor(2 * x + np.log(prior)).softmax(1)


@pytest.mark.parametrize(
    ("prior", "shares"), [([0.999, 0.001], [0.995, 0.005]), ([0.8, 0.15, 0.05], [0.3, 0.69, 0.01])]
)
def test_the_estimate_is_that_of_em_and_its_errors_are_true(prior, shares):
    rng, prior = np.random.default_rng(0), torch.tensor(prior, dtype=torch.float64)
    samples = [exact_probabilities(shares, prior.numpy(), 10_000, rng) for _ in range(40)]
    found, errors = map(torch.stack, zip(*(estimate_prior(p, prior) for p in samples), strict=True))
    assert ((found - torch.tensor(shares)).abs() < 2 * errors).double().mean() > 0.88
    assert errors.mean(0) == pytest.approx(found.std(0), rel=0.3)
    em = prior
    for _ in range(500):
        em = (samples[0] * em / prior).log().softmax(1).mean(0)
    assert found[0] == pytest.approx(em, rel=1e-3)


def shifted(rows, rate, signal, seed):
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < rate
    return pd.DataFrame(rng.normal(size=(rows, 3)) + signal * y[:, None]).assign(label=y)


def test_a_base_rate_is_estimated_where_the_rows_can_tell():
    run = fitted(shifted(6000, 0.05, 1.5, 0), ensemble={"folds": 3})
    for rate in (0.01, 0.05, 0.2):
        assert run.estimate_rate(shifted(20_000, rate, 1.5, 1))["True"] == pytest.approx(
            rate, rel=0.25
        )
    with pytest.raises(ValueError, match="30 rows cannot tell"):
        run.estimate_rate(shifted(30, 0.05, 1.5, 1))
    with pytest.raises(ValueError, match="cannot tell"):
        fitted(shifted(3000, 0.05, 0, 0)).estimate_rate(shifted(200_000, 0.2, 0, 1))


def ruled(rows, seed):
    """Fraud is a large amount on the web, or any payment with no device."""
    rng = np.random.default_rng(seed)
    frame = (
        pd.DataFrame(rng.normal(size=(rows, 4)))
        .add_prefix("noise")
        .assign(
            amount=rng.uniform(0, 1000, rows).round(),
            shop=rng.choice(["web", "fuel", "café"], rows),
            device=np.where(rng.random(rows) < 0.03, np.nan, rng.random(rows)),
        )
    )
    return frame.assign(label=(frame.amount > 800) & (frame.shop == "web") | frame.device.isna())


def test_the_reasons_are_those_of_a_known_rule():
    run, new = fitted(ruled(3000, 0), ensemble={"folds": 3}), ruled(400, 1).set_axis(range(9, 409))
    scored, moves = run.predict(new, explain=2), run.explain(new)
    by_amount, by_gap = new.label & new.device.notna(), new.device.isna() & (new.amount < 700)
    both = scored[by_amount].apply(lambda row: {row.reason_1, row.reason_2}, axis=1)
    expected = new.amount[by_amount].map(lambda amount: {f"amount = {amount}", "shop = web"})
    assert (both == expected).mean() > 0.95
    assert set(scored.reason_1[by_gap]) == {"device is empty"}
    assert scored.reason_1[scored.decision == "False"].isna().all()
    typical = np.log(scored.p_True / scored.p_False) - moves.sum(axis=1)
    assert typical.std() < 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {"ensemble": {"folds": 4}, "costs": PRICED},
        {"ensemble": {"use": "Bagging", "members": 2}, "costs": REVIEW},
        {"costs": REVIEW, "decision": {"use": "Budget", "action": "review", "limit": 5}},
        {"costs": REVIEW, "decision": "BestThreshold"},
    ],
)
def test_an_exported_run_decides_alike(settings, tmp_path):
    run, new = fitted(**settings), NEW.head(300)
    named = {}
    if settings["costs"] is PRICED:
        named["cost_by_action"] = it.CostMatrix.binary(
            fp=30, tp=30, fn=new.amount
        ).by_action.float()
    program, scored = run.export(), run.predict(new)
    result = program.module()(run.encode(new), **named)
    np.testing.assert_allclose(result["probabilities"][:, 1].detach(), scored.p_fraud, atol=1e-5)
    assert result["actions"].tolist() == scored.decision.cat.codes.tolist()
    if named:
        torch.export.save(program, tmp_path / "run.pt2")
        code = (
            "import sys, torch; sys.modules['imbtrain'] = None;"
            f"torch.export.load('run.pt2').module()(torch.ones(1, {run.encode(new).shape[1]}),"
            "cost_by_action=torch.ones(1, 2, 2))"
        )
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("typed", [False, True])
def test_a_row_alone_is_encoded_as_it_is_among_others(typed):
    rng = np.random.default_rng(0)
    frame = TRAIN.assign(
        code=rng.integers(300, size=len(TRAIN)),
        user=[f" U{number}" for number in rng.integers(200, size=len(TRAIN))],
        size=rng.choice([0.1, 2.5, -1, np.inf], len(TRAIN)).astype(np.float32),
        flag=rng.choice([True, False, None], len(TRAIN)),
        day=pd.to_datetime(TRAIN.day) if typed else TRAIN.day,
    )
    frame.loc[::7, "user"] = None
    run = fitted(frame, data={"target": "label", "missing": [-1], "categorical": ["code"]})
    assert run.schema.encoder.rates.keys() == {"code", "user"}
    alone = torch.cat([run.encode(frame[row : row + 1]) for row in range(30)])
    assert alone.equal(run.encode(frame)[:30])


def test_weights_mix_each_class_and_the_true_rate_mixes_the_classes():
    rows = payments(24_000).assign(w=lambda rows: np.where(rows.shop == "web", 5.0, 1.0))
    known, frame = rows[:8000], rows[8000:]
    data = {"target": "label", "weight": "w", "true_rate": 0.02, "drop": ["ref"]}
    run = fitted(known, data=data, ensemble={"folds": 4})
    is_fraud = frame.label == "fraud"
    weights = frame.w / frame.w.groupby(is_fraud).transform("sum") * np.where(is_fraud, 0.02, 0.98)
    assert run.predict(frame).p_fraud @ weights == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("counts", "folds"), [([99_000, 1000], 4), ([10**6, 500], 8), ([5000] * 2, 8)]
)
def test_only_a_table_with_plenty_of_every_class_gets_fewer_folds(counts, folds, run):
    with Fit(Method(ensemble="TableModel"), 0).new_run(replace(run.schema, counts=counts)) as new:
        assert new.model.folds == folds
