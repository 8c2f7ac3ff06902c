import pickle
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import imbtrain as it
from imbtrain import cli
from tests.support import blobs, payments

TRAIN, NEW = payments(800).drop(columns="ref"), payments(400, seed=1)
X, Y = TRAIN.drop(columns="label"), TRAIN.label
FRAUD = NEW.label == "fraud"
PRICED = {"fp": 30, "tp": 30, "fn": "amount"}

_REPEATS = "A repeated row can land in two folds, and changes the draws. A weight does neither."
CANNOT_APPLY = {
    "check_sample_weight_equivalence_on_dense_data": _REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": _REPEATS,
}


def quick(**settings):
    return it.ImbalancedClassifier(**{"network": "MLP", "trainer": {"max_steps": 60}} | settings)


@pytest.fixture(scope="module")
def fitted():
    return quick().fit(X, Y)


@parametrize_with_checks(
    [it.ImbalancedClassifier(ensemble={"folds": 2, "steps": 20})],
    expected_failed_checks=lambda _: CANNOT_APPLY,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_default_learns_from_text_gaps_and_dates_and_leaves_no_trace(
    capfd, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)

    def states():
        return (
            torch.get_rng_state().tolist(),
            pickle.dumps(np.random.mtrand._rand),
            random.getstate(),
        )

    before = states()
    models = it.ImbalancedClassifier().fit(X, Y), quick().fit(X, Y)
    assert states() == before
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    probs = models[0].predict_proba(NEW)[:, 1]
    assert average_precision_score(FRAUD, probs) > 0.6
    assert probs.mean() == pytest.approx(0.125, abs=0.02)


@pytest.mark.parametrize("method", [{}, {"network": "MLP", "sampler": "UnderSampler"}])
def test_it_is_the_commands_model_and_saves_their_folder(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_csv("train.csv", index=False)
    NEW.to_csv("new.csv", index=False)
    model = it.ImbalancedClassifier(**method, costs=PRICED, trainer={"max_steps": 40}, seed=3)
    model.fit(X, Y).save("a")
    cli.run(["fit", "--config=a/config.yaml", "--data.path=train.csv", "--out=b"])
    for folder in "ab":
        cli.run(["predict", folder, "new.csv", f"--out={folder}.csv"])
        scored = pd.read_csv(f"{folder}.csv")
        np.testing.assert_allclose(scored.p_fraud, model.predict_proba(NEW)[:, 1], 1e-5)
        assert scored.decision.tolist() == model.predict(NEW).tolist()
    with pytest.raises(ValueError, match="overwrite=True"):
        model.save("b")


def test_predict_and_score_follow_the_costs():
    model = quick(costs=PRICED).fit(X, Y)
    flagged = model.predict_proba(NEW.drop(columns="amount"))[:, 1] * NEW.amount > 30
    assert (model.predict(NEW) == "fraud").tolist() == flagged.tolist()
    cost, idle = np.where(flagged, 30, FRAUD * NEW.amount).mean(), (FRAUD * NEW.amount).mean()
    assert model.score(NEW, NEW.label) == pytest.approx(1 - cost / min(30, idle))


def test_with_no_costs_the_score_is_balanced_accuracy(fitted):
    weights = np.arange(len(NEW)) % 5
    expected = balanced_accuracy_score(NEW.label, fitted.predict(NEW), sample_weight=weights)
    assert fitted.score(NEW, NEW.label, weights) == pytest.approx(expected)


def test_own_actions_come_by_name():
    actions = {"pass": {False: 0, True: 20}, "review": [2, 2], True: {False: 8, True: 0}}
    model = quick(costs={"actions": actions}).fit(X, Y == "fraud")
    cheapest = (model.predict_proba(NEW) @ [[0, 2, 8], [20, 2, 0]]).argmin(1)
    assert model.predict(NEW).tolist() == [["pass", "review", True][i] for i in cheapest]
    assert len(set(cheapest)) == 3


@pytest.mark.parametrize(
    ("names", "container"),
    [
        *((("ok", "fraud"), kind) for kind in (list, np.array, pd.Categorical, pl.Series)),
        *(((False, True), kind) for kind in (list, pd.array, pd.DataFrame, torch.tensor)),
        *((names, pd.Series) for names in [(1, 0), (7, -1), (0.0, 1.0), ("NA", "EU"), ("a", "")]),
        ((pd.Timestamp("2024"), pd.Timestamp("2023")), pd.Series),
    ],
)
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_labels_of_any_type_give_the_same_model(names, container, fitted):
    model = quick().fit(X, container([names[label == "fraud"] for label in Y]))
    assert model.classes_.tolist() == sorted(names)
    rare = sorted(names).index(names[1])
    np.testing.assert_array_equal(
        model.predict_proba(NEW)[:, rare], fitted.predict_proba(NEW)[:, 1]
    )
    assert model.predict(NEW).tolist() == [names[p == "fraud"] for p in fitted.predict(NEW)]
    assert model.score(NEW, [names[f] for f in FRAUD]) == fitted.score(NEW, NEW.label)


def typed(frame):
    return frame.assign(day=pd.to_datetime(frame.day), shop=frame.shop.astype("category"))


FORMS = {
    "typed": typed,
    "objects": lambda frame: frame.astype(object),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: typed(frame).convert_dtypes(dtype_backend="pyarrow"),
    "dates and decimals": lambda frame: frame.assign(
        day=pd.to_datetime(frame.day).dt.date, amount=frame.amount.map(lambda a: Decimal(str(a)))
    ),
    "zoned": lambda frame: frame.assign(day=pd.to_datetime(frame.day, utc=True)),
    "reordered, with a repeated index": lambda f: f.iloc[:, ::-1].set_axis([0] * len(f)),
    "polars": lambda frame: pl.from_pandas(typed(frame)),
    "arrow": pa.Table.from_pandas,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_frame_gives_the_same_model_and_scores(form, fitted):
    expected, given = fitted.predict_proba(NEW), FORMS[form](X)
    kept = pickle.dumps(given)
    np.testing.assert_allclose(quick().fit(given, Y).predict_proba(NEW), expected, 1e-5)
    np.testing.assert_allclose(fitted.predict_proba(FORMS[form](NEW)), expected, 1e-5)
    assert pickle.loads(kept).equals(given)


def test_durations_periods_vectors_and_coded_categories():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "wait": pd.to_timedelta(rng.random(800), "h"),
            "month": pd.to_datetime(X.day).dt.to_period("M"),
            "vector": list(rng.normal(size=(800, 2))),
            "zip": pd.Categorical(rng.integers(30, size=800)),
            5: rng.choice([True, False, None], 800),
        }
    )
    features = quick().fit(frame, Y).run_.schema.encoder.features
    assert {feature.name: feature.kind for feature in features} == {
        **dict.fromkeys(["wait", "vector[0]", "vector[1]"], "number"),
        **{"month": "date", "zip": "category", "5": "category"},
    }


def test_columns_go_by_name_and_arrays_by_order(fitted):
    with pytest.raises(ValueError, match="no column 'risk'"):
        fitted.predict(NEW.drop(columns="risk"))
    with pytest.warns(UserWarning, match="order counts"):
        by_order = fitted.predict_proba(NEW[X.columns].to_numpy())
    np.testing.assert_array_equal(by_order, fitted.predict_proba(NEW))
    with pytest.raises(ValueError, match="no column names"):
        fitted.run_.predict(NEW[X.columns].to_numpy())


@pytest.mark.parametrize("kind", [np.array, csr_array, torch.tensor, np.ndarray.tolist])
def test_arrays_and_sparse_matrices(kind, tmp_path):
    x, y = (part.numpy() for part in blobs([300, 60, 30], spread=2))
    model = quick().fit(kind(x), y)
    assert balanced_accuracy_score(y, model.predict(x)) > 0.9
    np.testing.assert_allclose(model.predict_proba(csr_array(x)), model.predict_proba(x), 1e-5)
    model.save(tmp_path / "run")
    assert len(it.load_run(tmp_path / "run").predict(kind(x))) == len(x)


def test_the_target_in_the_frame_is_no_feature(fitted):
    expected = fitted.predict_proba(NEW)
    for model in quick().fit(TRAIN, Y), quick(data={"target": "label"}).fit(TRAIN):
        np.testing.assert_array_equal(model.predict_proba(NEW.drop(columns="label")), expected)
    namesake = quick().fit(X, Y.rename("risk"))
    np.testing.assert_array_equal(namesake.predict_proba(NEW), expected)


def test_a_column_that_is_left_out_is_named():
    with pytest.warns(UserWarning, match="identifier.*'ref'"):
        quick().fit(NEW.drop(columns="label"), NEW.label)


def test_weights_and_groups_do_what_their_columns_do():
    weights, groups = np.where(Y == "fine", 100, 1), np.arange(800) // 3
    given = quick().fit(X, Y, sample_weight=weights, groups=groups)
    named = quick(data={"weight": "w", "group": "g"}).fit(X.assign(w=weights, g=groups), Y)
    assert given.run_.calibrator.prior[1] == pytest.approx(1 / 701, rel=0.1)
    assert named.run_.calibrator.prior[1] == pytest.approx(1 / 701, rel=0.1)
    # With a label for each group and a column that tells groups apart, only a leak could score.
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 20)).repeat(8, 0), (np.arange(100) % 4 == 0).repeat(8)
    x += rng.normal(0, 0.01, x.shape)  # or they would be found as copies
    held_out = [
        it.ImbalancedClassifier(ensemble={"steps": 40}).fit(x, y, groups=g).run_.model.held_out
        for g in (None, [f"g{i // 8}" for i in range(800)])
    ]
    leaked, honest = (average_precision_score(y, each.probs[:, 1]) for each in held_out)
    assert honest < 0.5 < 0.9 < leaked


def test_pipelines_searches_and_pickles():
    pipeline = make_pipeline(FunctionTransformer(typed), quick(sampler=it.UnderSampler))
    assert cross_val_score(pipeline, X, Y, cv=2, scoring="roc_auc").min() > 0.8
    grid = {"sampler__ratio": np.array([0.25, 1]), "optimizer__lr": [0, 0.003]}
    search = GridSearchCV(quick(sampler="UnderSampler", costs=PRICED), grid, cv=2).fit(X, Y)
    assert search.best_params_["optimizer__lr"] == 0.003
    assert len(set(search.cv_results_["mean_test_score"])) >= 3
    best = search.best_estimator_
    for copy in pickle.loads(pickle.dumps(best)), clone(best).fit(X, Y):
        np.testing.assert_array_equal(copy.predict_proba(NEW), best.predict_proba(NEW))


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"loss": it.FocalLoss()}, Y, "could not build again"),
        ({"network": lambda: it.MLP(6, 2)}, Y, "could not build again"),
        ({"costs": it.CostMatrix.binary(fp=1, fn=9)}, Y, "Pass a dict"),
        ({"data": {"dorp": ["day"]}}, Y, "Did you mean 'drop'"),
        ({"data": {"test_size": 0.3}}, Y, "for the command line"),
        ({"data": {"encoding": "cp1252"}}, Y, "for a text file"),
        ({"data": {"positive": "web"}}, X.shop, "y == 'web'"),
        ({"costs": {"fp": 1, "fn": 9}}, ["a", "b"] * 400, "data.positive"),
        ({}, Y.mask(Y.index == 5), r"y\[5\] is missing"),
        ({}, Y.mask(Y.index == 3, "Fraud "), "look like one class"),
        ({}, Y[1:], "799 labels for 800 rows"),
    ],
)
def test_bad_settings_and_labels_name_the_cause(settings, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(**settings).fit(X, y)
