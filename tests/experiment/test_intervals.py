"""Reported intervals hold a model's figures on fresh rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, recall_score

import imbtrain as it
from benchmarks.intervals import KINDS, events, outcomes, source_of, truth
from imbtrain.data.options import FileOptions
from imbtrain.experiment.evaluation.testing import on_test_rows
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.method import Method

LOGS = 20


@pytest.mark.parametrize("name", KINDS)
def test_intervals_hold_nine_times_in_ten_and_are_no_wider_than_need_be(name):
    """One model is tested on many logs. The benchmark trains one for each."""
    kind = KINDS[name]
    quick = {"optimizer": {"use": "Adam", "lr": 0.1}, "trainer": {"max_steps": 50}}
    method = Method(network="Linear", decision=kind.decision, **quick)
    run = Fit(method, 0).on(source_of(kind, 0).splits())
    true, found = truth(run, kind, 0), []
    for seed in range(1, LOGS + 1):
        evaluation = on_test_rows(run, source_of(kind, seed).splits(), None)
        found += outcomes(evaluation.figures(), true)
    found = pd.DataFrame(found)
    assert found.holds.mean() >= 0.9
    recall = found[found.figure == "recall"]
    assert abs(recall.error.mean()) < 3 * recall.error.sem()
    assert recall.width.mean() < 8 * recall.error.std()


def classified(y, guesses, names):
    frame = pd.DataFrame({"guess": np.array(names)[guesses], "y": np.array(names)[y]})
    model = it.ImbalancedClassifier(network="Linear", data={"target": "y", "keep": "guess"})
    model.set_params(optimizer={"use": "Adam", "lr": 0.2}, trainer={"max_steps": 50})
    return model.fit(frame).run_.outcome_of_file(frame, FileOptions())[0]


@pytest.mark.parametrize("caught", [12, 9])
def test_the_interval_of_a_share_is_clopper_and_pearsons(caught):
    y = np.arange(400) < 12
    figures = classified(1 * y, 1 * (np.arange(400) < caught), ["fine", "fraud"]).figures()
    assert figures["totals"]["caught"] == caught
    exact = binomtest(caught, 12).proportion_ci()
    assert figures["intervals"]["decisions"]["recall"] == pytest.approx(list(exact), abs=0.05)


def test_recall_by_class_size():
    rng, sizes = np.random.default_rng(0), [40, 400, 20, 200, 100, 30]
    y = np.repeat(range(6), sizes)
    guesses = np.where(rng.random(len(y)) < 0.8, y, rng.integers(6, size=len(y)))
    evaluation = classified(y, guesses, list("abcdef"))
    bands = evaluation.figures()["by_class_size"]
    assert [band["classes"] for band in bands] == [["b", "d"], ["e", "a"], ["f", "c"]]
    for band, classes in zip(bands, ([1, 3], [4, 0], [5, 2]), strict=True):
        expected = recall_score(y, evaluation.actions.numpy(), labels=classes, average="macro")
        assert band["interval"][0] < band["recall"] == pytest.approx(expected)


def test_a_recall_floor_holds_when_heavy_rows_score_low():
    rng, recalls = np.random.default_rng(0), []
    for _ in range(200):
        scores = rng.random(3000)  # real life, of which the log keeps a tenth of the low scores
        weights = np.where(scores < 0.3, 10.0, 1.0)
        kept = rng.random(3000) < 1 / weights
        floor = it.RecallFloor(0.8).fit(scores[kept], torch.ones(kept.sum()), weights[kept])
        recalls.append(1 - floor.threshold.item())
    assert np.mean(np.array(recalls) >= 0.8) >= 0.92
    assert np.mean(recalls) < 0.86


def test_a_recall_floor_counts_copies_once():
    scores, floor = torch.arange(100.0), it.RecallFloor(0.9)
    copies = floor.fit(scores.repeat(3), [1] * 300, groups=scores.repeat(3)).threshold.item()
    assert copies == floor.fit(scores, [1] * 100).threshold.item()


def test_the_interval_of_mean_precision_holds_for_many_small_classes():
    rng, shares = np.random.default_rng(0), np.geomspace(30, 1, 20)

    def rows(count):
        y = rng.choice(20, count, p=shares / shares.sum())
        return pd.DataFrame(rng.normal(size=(count, 20)) + 0.8 * np.eye(20)[y]).assign(y=y)

    model = it.ImbalancedClassifier(
        network="Linear", data={"target": "y"}, trainer={"max_steps": 80}
    )
    run = model.set_params(optimizer={"use": "Adam", "lr": 0.1}).fit(rows(5000)).run_
    fresh = rows(50_000)
    true = average_precision_score(np.eye(20)[fresh.y], model.predict_proba(fresh))
    tests = (run.outcome_of_file(rows(500), FileOptions())[0].figures() for _ in range(10))
    assert sum(low <= true <= high for low, high in (t["intervals"]["ap"] for t in tests)) >= 9


def test_rows_that_are_not_scored_still_use_up_a_budget():
    kind, rng = KINDS["budgeted"], np.random.default_rng(0)
    log, fresh = events(kind, 60, rng), events(kind, 200, rng)
    data = {"target": "label", "drop": ["when", "customer", "amount"]}
    model = it.ImbalancedClassifier(network="MLP", decision=kind.decision, data=data)
    is_fold = rng.random(len(log)) < 0.3
    run = model.set_params(trainer={"max_steps": 100}).fit(log[~is_fold]).run_
    whole = model.score(fresh, fresh.label)
    assert model.score(log[is_fold], log.label[is_fold]) == pytest.approx(whole, abs=0.04)
    partly = fresh.assign(label=fresh.label.where(rng.random(len(fresh)) < 0.25))
    recall = run.outcome_of_file(partly, FileOptions())[0].figures()["decisions"]["recall"]
    assert recall == pytest.approx(recall_score(fresh.label, model.predict(fresh)), abs=0.05)
