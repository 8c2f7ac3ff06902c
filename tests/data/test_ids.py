"""Columns of many values carry their signal, and no row's own label."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

import imbtrain as it
from benchmarks.event_logs import log
from imbtrain.data.options import FileOptions
from imbtrain.data.values import Column


def module(frame, **options):
    return it.TableDataModule(frame, "label", **options)


def rates_of(data, rows):
    return rows.x[:, -data.schema.encoder.rates["id"].width :]


@pytest.mark.parametrize("as_integers", [False, True])
def test_ids_are_learnt_saved_and_may_be_unseen(as_integers, tmp_path):
    train, y, test, later, truth = log(40_000, 600, as_integers, False, 0)
    train, test = train.drop(columns="page"), test.drop(columns="page")
    model = it.ImbalancedClassifier(network="MLP", trainer={"max_steps": 400}).fit(train, y)
    scores = model.predict_proba(test)[:, 1]
    ids = make_column_transformer((TargetEncoder(), ["campaign"]), remainder="passthrough")
    peer = make_pipeline(ids, StandardScaler(), LogisticRegression()).fit(train, y)
    assert roc_auc_score(later, scores) > roc_auc_score(later, peer.decision_function(test)) - 0.03
    assert scores.mean() == pytest.approx(truth.mean(), rel=0.25)
    model.save(tmp_path / "run")
    test.to_csv(tmp_path / "t.csv", index=False)
    run = it.load_run(tmp_path / "run")
    np.testing.assert_allclose(run.predict(tmp_path / "t.csv").p_True, scores, rtol=1e-4)
    assert run.explain(test.head(50)).abs().mean().idxmax() == "campaign"
    new = test.head(20).assign(campaign=10**6 if as_integers else "new")
    assert 0 < model.predict_proba(new)[:, 1].mean() < 0.1


@pytest.mark.parametrize("split", [{}, {"group": "patient"}, {"group": "patient", "time": "time"}])
def test_no_row_meets_its_own_label_or_its_groups(split):
    rng, patient = np.random.default_rng(0), np.arange(8000) // (4 if split else 1)
    frame = pd.DataFrame({"id": rng.integers(800, size=8000), "label": rng.random(8000) < 0.2})
    frame = frame.iloc[patient].assign(x=rng.random(8000), time=np.arange(8000), patient=patient)
    data = module(frame, **split, drop=[] if split else "patient")
    assert roc_auc_score(data.train.y, rates_of(data, data.train)[:, 0]) == pytest.approx(
        0.5, abs=0.04
    )


def test_by_time_a_row_knows_only_the_past():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": rng.integers(100, size=8000), "time": np.arange(8000)})
    is_bad = (frame.id < 20) & (frame.time > 3000)
    data = module(frame.assign(label=rng.random(8000) < 0.05 + 0.5 * is_bad), time="time")
    rates, times = rates_of(data, data.train), data.train.times
    was_bad = (frame.id < 20).to_numpy()[times.astype(int)]
    early, late = (rates[was_bad & side].mean(0) for side in (times < 3000, times > 4500))
    assert early[0] < 0 < late[0] < late[1]  # the recent odds follow sooner


def test_which_columns_count_as_ids():
    rng = np.random.default_rng(0)
    user, age = rng.integers(15_000, size=20_000), rng.integers(200, size=20_000)
    frame = pd.DataFrame({"user": [f"u{i}" for i in user], "age": age})
    frame["order"] = [f"o{i}" for i in rng.integers(15_000, size=20_000)]
    frame["label"] = rng.random(20_000) < expit(rng.normal(-3, 2, 15_000)[user] + age / 100)
    schema = module(frame).schema
    assert (list(schema.encoder.rates), list(schema.left_out)) == (["user"], ["order"])


def test_many_categories_stay_narrow():
    frame = pd.DataFrame(np.random.default_rng(0).integers(128, size=(2000, 100))).map("v{}".format)
    assert module(frame.assign(label=np.arange(2000) % 9 == 0)).in_features <= 1200


def test_a_value_has_one_hash_however_it_is_typed():
    forms = [[7, None, -30], [7.0, np.nan, -30.0], ["007", "", "-30.000"], pd.array([7, None, -30])]
    hashes = [Column("id", pd.Series(cells), FileOptions()).hashes.tolist() for cells in forms]
    assert hashes == hashes[:1] * 4
    assert len(set(hashes[0])) == 3
