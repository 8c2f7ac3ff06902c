"""What is particular to boosting, stacking and the table model."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from torch import nn

from imbtrain.ensembles import AdaOUBoost, Bagging, RUSBoost, Stacking, TableModel
from imbtrain.ensembles.blend import LogitBlend
from imbtrain.ensembles.boosting import boost, split_common
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.table.forest import Forest
from imbtrain.ensembles.table.piecewise import PiecewiseLinear
from imbtrain.models import MLP
from imbtrain.training.rows import Rows
from tests.support import blobs


def fitting_of(x, y, folds):
    return CrossFit(Rows.checked(x, y, int(y.max()) + 1), folds, 0, {}, None)


def test_a_round_of_hard_votes_is_plain_adaboost():
    labels, guesses = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 0, 1, 0])
    mistakes = 1.0 - nn.functional.one_hot(labels)
    vote = boost(mistakes, nn.functional.one_hot(guesses).float(), labels)
    assert vote == pytest.approx(np.log(4))
    # The one wrong row now holds half of the weight.
    assert mistakes.sum(1).tolist() == pytest.approx([1 / 8] * 4 + [1 / 2])


def test_boosted_members_stress_the_rows_that_earlier_ones_got_wrong(monkeypatch):
    x, y = blobs([500, 100], spread=2)
    y[:10], stress, feed = 1 - y[:10], [], CrossFit.draws

    def spy(*arguments):
        made = feed(*arguments)
        stress.append(made.weights[made.pool < 10].mean())
        return made

    monkeypatch.setattr(CrossFit, "draws", spy)
    RUSBoost(partial(MLP, 6, 2, ()), 2, rounds=2, folds=2, steps=60, lr=0.05, seed=0).fit(x, y)
    assert stress[:2] == [1, 1]
    assert min(stress[2:]) > 2


def test_subsets_share_out_the_common_class_and_keep_all_other_rows():
    x, y = blobs([8, 100, 5])
    parts = split_common(Rows.checked(x, y, 3), np.arange(len(y)), 3, 0)
    assert np.bincount(np.concatenate(parts)).tolist() == torch.where(y == 1, 1, 3).tolist()
    assert [len(part) for part in parts] == [47, 46, 46]


def test_a_vote_is_the_log_odds_of_balanced_accuracy():
    x, y = blobs([600, 60], spread=0.7)
    model = AdaOUBoost(partial(MLP, 6, 2, ()), 2, folds=2, steps=60, lr=0.05, seed=0).fit(x, y)
    pool, prior = fitting_of(x, y, 2).pools[1], y.bincount().log()
    right = ((model.stages[0](x[pool])[:, 1] - prior).argmax(2) == y[pool]).float()
    balanced = (right[:, y[pool] == 0].mean(1) + right[:, y[pool] == 1].mean(1)) / 2
    torch.testing.assert_close(model.votes[:, 1], balanced.logit(), atol=1e-3, rtol=0)


def test_the_blend_is_a_logistic_regression():
    generator = torch.Generator().manual_seed(0)
    odds = torch.randn(2, 20_000, generator=generator)
    y = (1.2 * odds[0] + 0.4 * odds[1] - 2).sigmoid().bernoulli(generator=generator).long()
    fit, blend = fitting_of(odds.T, y, 2), LogitBlend(2)
    blend.fit(nn.functional.pad(odds[:, fit.held_rows, None], (1, 0)), fit)
    expected = LogisticRegression().fit(odds.T, y).coef_[0]
    assert blend.weights.numpy() == pytest.approx(expected, abs=0.01)


def test_a_stack_is_not_taken_in_by_a_base_that_memorises():
    # On its own training rows the wide network is perfect, and would get all of the weight.
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1500, 60, generator=generator)
    y = (2 * x[:, 0] - 2).sigmoid().bernoulli(generator=generator).long()

    def narrow():
        return nn.Sequential(nn.ConstantPad1d((0, -59), 0), nn.Linear(1, 2))

    networks = [partial(MLP, 60, 2, (128,)), narrow]
    model = Stacking(networks, 2, resample=["none"], folds=3, steps=150, lr=0.03, seed=0).fit(x, y)
    assert model.blend.weights[1] > 5 * model.blend.weights[0]


def test_the_forest_gives_scikit_learns_answers_and_never_sees_held_out_rows(monkeypatch):
    x, y = blobs([200, 30, 1], spread=0.5)
    fits, grow = [], ExtraTreesClassifier.fit

    def spy(model, rows, *others):
        fits.append((model, rows))
        return grow(model, rows, *others)

    monkeypatch.setattr(ExtraTreesClassifier, "fit", spy)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    fit, trees = fitting_of(x, y, 8), Forest(8, 3)
    held_logits, _ = trees.fit(fit)
    logits = trees(x)
    for fold, held in enumerate(fit.held):
        expected = np.zeros((len(x), 3))
        for model, rows in (fits[grove] for grove in trees.groves[fold]):
            assert not torch.isin(x[held], rows).any()
            expected[:, model.classes_] += model.predict_proba(x.repeat(1, 2)) / 2
        np.testing.assert_allclose(logits[fold].exp() - trees.floor, expected, atol=1e-5)
    own = torch.cat([logits[fold, held] for fold, held in enumerate(fit.held)])
    torch.testing.assert_close(held_logits, own)


def test_a_mostly_zero_column_gets_bins_among_its_other_values():
    column = torch.cat([torch.zeros(950), torch.arange(50.0) % 5 + 1])[:, None]
    ramps = PiecewiseLinear(1)
    ramps.fit(column, torch.tensor([[0]]), torch.Generator().manual_seed(0))
    encoded = ramps(torch.arange(6.0).view(1, 6, 1))[0]
    assert (encoded.diff(dim=0).sum(1) > 0.3).all()
    assert ramps(column[None]).mean(1).abs().max() < 1e-5


def test_the_table_model_finds_a_rule_among_useless_columns():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(8000, 40, generator=generator)
    odds = 5 * ((x[:, 0] > 1) & (x[:, 1] < 0)) + 1.5 * x[:, 2] - 5
    y = odds.sigmoid().bernoulli(generator=generator).long()
    (x, new), (y, labels) = x.split([2000, 6000]), y.split([2000, 6000])
    ours, plain = (
        average_precision_score(labels, model.fit(x, y).predict_proba(new)[:, 1])
        for model in (
            TableModel(40, 2, seed=0),
            Bagging(partial(MLP, 40, 2), 2, members=4, steps=150, seed=0),
        )
    )
    # Boosted trees reach 0.86 to 0.89 of what the true odds do, depending on their release.
    assert ours > max(0.82 * average_precision_score(labels, odds[2000:]), plain + 0.1)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x: x[:, 0] == x[:, 1] + 4,
        lambda x: ((x[:, 2] - 0.5).abs() < 0.1) & (x[:, 3].abs() < 0.3),
    ],
    ids=["thin band", "small box"],
)
def test_the_table_model_learns_sharp_rules_as_boosted_trees_do(rule):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(25_000, 4, generator=generator)
    x[:, :2] = (x[:, :2] * 20).round()
    odds = torch.where(rule(x), 0.9, 0.002)
    y = odds.bernoulli(generator=generator).long()
    trees = HistGradientBoostingClassifier(random_state=0)
    ours, boosted = (
        average_precision_score(
            y[5000:], model.fit(x[:5000], y[:5000]).predict_proba(x[5000:])[:, 1]
        )
        for model in (TableModel(4, 2, seed=0), trees)
    )
    assert ours > max(boosted - 0.02, 0.5 * average_precision_score(y[5000:], odds[5000:]))


def test_hundreds_of_classes_are_learnt_and_calibrated_with_few_trees():
    x, y = blobs([40] * 50 + [10] * 150, features=12, spread=1.5)
    model = TableModel(12, 200, folds=2, seed=0).fit(x[:2500], y[:2500], trainer={"max_steps": 200})
    confidence, guesses = model.predict_proba(x[2500:]).max(1)
    accuracy = (guesses == y[2500:]).float().mean()
    best = LinearDiscriminantAnalysis().fit(x[:2500], y[:2500]).score(x[2500:], y[2500:])
    assert accuracy > best - 0.12
    assert abs(confidence.mean() - accuracy) < 0.12
    assert model.forest.roots.numel() <= 20


def test_many_rows_get_the_same_scores_in_threads_as_one_by_one(monkeypatch):
    x, y = blobs([4600, 400])
    model = TableModel(6, 2, folds=2, steps=20, seed=0).fit(x[:500], y[:500])
    alone = torch.cat([model.predict_proba(row[None]) for row in x[::250]])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.testing.assert_close(model.predict_proba(x)[::250], alone)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 1e6 + 1e7,
        lambda x: x * 1e-4,
        lambda x: (3 * x).exp(),
        lambda x: (x > x.median(0).values).float(),
        lambda x: x.index_fill(1, torch.tensor([0, 1]), 7.0),
    ],
    ids=["large", "small", "heavy tails", "flags", "constant columns"],
)
def test_the_table_model_takes_columns_as_they_come(change):
    x, y = blobs([900, 100], spread=2)
    x = change(x)
    model = TableModel(6, 2, folds=4, steps=60, seed=0).fit(x[:500], y[:500])
    assert average_precision_score(y[500:], model.predict_proba(x[500:])[:, 1]) > 0.6


def test_the_table_model_gives_the_base_rate_if_no_column_varies():
    x, y = torch.ones(200, 3), torch.arange(200) < 16
    probs = TableModel(3, 2, steps=20, seed=0).fit(x, y).predict_proba(x)
    assert probs[:, 1].tolist() == pytest.approx([0.08] * 200, abs=0.01)
    with pytest.raises(ValueError, match="in_features=4"):
        TableModel(4, 2).fit(x, y)
