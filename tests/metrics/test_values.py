"""The metric functions against scikit-learn, imbalanced-learn and brute force."""

from functools import partial

import numpy as np
import pytest
import torch
from imblearn.metrics import geometric_mean_score
from scipy import stats
from sklearn import metrics as sk

import imbtrain as it
from imbtrain.functional import metrics
from imbtrain.functional.metrics.curves import cost_curve
from imbtrain.metrics import bootstrap


def scored(seed, classes=2, rows=300):
    """Probabilities with many ties, labels, and on odd seeds weights with zeros."""
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, rows, p=(p := 0.25 ** np.arange(classes)) / p.sum())
    votes = rng.integers(1, 6, (rows, classes)) + 2 * np.eye(classes)[y]
    weights = rng.integers(4, size=rows) / 2 if seed % 2 else None
    return votes / votes.sum(1, keepdims=True), y, weights


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [2, 3])
def test_the_summary_matches_the_oracles(seed, classes):
    probs, y, w = scored(seed, classes)
    actions, weighted = probs.argmax(1), {"sample_weight": w}
    truth, scores = (y, probs[:, 1]) if classes == 2 else (np.eye(classes)[y], probs)
    precision, recall, *_ = sk.precision_recall_fscore_support(y, actions, **weighted)
    squared = (truth - scores).reshape(len(y), -1) ** 2
    expected = {
        "ap": sk.average_precision_score(truth, scores, **weighted),
        "ap_chance": sk.average_precision_score(truth, 0 * scores, **weighted),
        "roc_auc": sk.roc_auc_score(truth, scores, **weighted),
        "brier": np.average(squared.sum(1), weights=w),
        "calibration_error": float(metrics.calibration_error(probs, y, w)),
        "balanced_accuracy": sk.balanced_accuracy_score(y, actions, **weighted),
        "gmean": geometric_mean_score(y, actions, **weighted),
        "mcc": sk.matthews_corrcoef(y, actions, **weighted),
        **{f"precision_{c}": precision[c] for c in range(classes)},
        **{f"recall_{c}": recall[c] for c in range(classes)},
    }
    figures = metrics.summary(probs, y, weights=w)
    assert {key: float(value) for key, value in figures.items()} == pytest.approx(expected)
    assert metrics.average_precision(probs, y, w) == pytest.approx(expected["ap"])
    assert metrics.roc_auc(probs, y, w) == pytest.approx(expected["roc_auc"])
    for name in ("balanced_accuracy", "gmean", "mcc"):
        assert getattr(metrics, name)(actions, y, w) == pytest.approx(expected[name])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("level", [0, 0.05, 0.5, 1])
def test_recall_under_a_constraint(seed, level):
    probs, y, w = scored(seed)
    precision, recall, _ = sk.precision_recall_curve(y, probs[:, 1], sample_weight=w)
    expected = recall[precision >= level].max()
    assert metrics.recall_at_precision(probs, y, level, w) == pytest.approx(expected)
    fpr, tpr, _ = sk.roc_curve(y, probs[:, 1], sample_weight=w, drop_intermediate=False)
    assert metrics.recall_at_fpr(probs, y, level, w) == pytest.approx(tpr[fpr <= level].max())


@pytest.mark.parametrize("seed", range(6))
def test_calibration_error_is_the_widest_gap(seed):
    probs, y, w = scored(seed)
    p, w = probs[:, 1] ** (1 + seed), np.ones(300) if w is None else w
    ranges = [(p >= low) & (p <= high) for low in set(p) for high in set(p)]
    widest = np.abs(np.array(ranges) @ (w * (y - p))).max()
    assert metrics.calibration_error(p, y, w) == pytest.approx(widest / (w @ y))


def test_calibration_error_means_something_at_one_in_10_000():
    torch.manual_seed(0)
    p = (2 * torch.randn(1_000_000) - 11.2).sigmoid()
    y = torch.bernoulli(p)
    assert metrics.calibration_error(p, y) < 0.25
    assert metrics.calibration_error(0 * p, y) == 1
    assert metrics.calibration_error((3 * p).clamp_max(1), y) > 1.5


def test_an_absent_class_does_not_drag_means_down():
    probs, y, _ = scored(0, 3)
    wider, narrow = metrics.summary(np.c_[probs, 0 * y], y), metrics.summary(probs, y)
    assert wider["recall_3"].isnan()
    torch.testing.assert_close({key: wider[key] for key in narrow}, narrow)


def test_no_positives_is_nan():
    for metric in (metrics.average_precision, metrics.roc_auc, metrics.calibration_error):
        assert metric([0.1, 0.2], [0, 0]).isnan()
        assert metric([], []).isnan()


def test_multilabel_is_the_mean_over_labels(device):
    y = torch.rand(200, 3) < 0.2
    probs = (torch.randn(200, 3) + y).sigmoid()
    value = metrics.average_precision(probs.to(device), y.to(device))
    assert float(value) == pytest.approx(sk.average_precision_score(y, probs))


def test_costs():
    costs = it.CostMatrix.from_actions({"pass": [0, [9, 9, 40]], "look": [3, 3], "stop": [20, 0]})
    arguments = ([0, 2, 1], [0, 1, 1], costs, [2, 1, 1])
    assert metrics.mean_cost(*arguments) == 3 / 4
    assert metrics.savings(*arguments) == 1 - 3 / 12
    assert metrics.savings([1, 0], [1, 0], it.CostMatrix.binary(fp=1, fn=1, tp=-5)).isnan()


def test_the_cost_curve_is_exact():
    probs, y, w = scored(1)
    costs = it.CostMatrix.binary(fp=1, fn=np.arange(300) / 9, tp=2)
    thresholds, means = cost_curve(probs, y, costs, w)
    assert len(thresholds) == len(set(probs[:, 1])) + 1
    each = [metrics.mean_cost(probs[:, 1] >= t, y, costs, w) for t in thresholds.tolist()]
    torch.testing.assert_close(means, torch.stack(each))


def test_nothing_guesses_that_scores_are_logits():
    with pytest.raises(ValueError, match="not probabilities"):
        metrics.average_precision([[2.0, -1], [0, 3]], [0, 1])
    with pytest.raises(ValueError, match="not probabilities"):
        metrics.brier_score([-1.0, 3], [0, 1])
    with pytest.raises(ValueError, match="NaN or infinity in row 1"):
        metrics.roc_auc([0.5, np.nan], [0, 1])


def seeded():
    return torch.Generator().manual_seed(0)


def test_bootstrap_matches_scipy():
    probs, y, _ = scored(0, rows=600)
    costs = it.CostMatrix.binary(fp=1, fn=np.arange(600) / 50)
    first, second = probs[:, 1] > 0.5, probs[:, 1] > 0.55
    metric = partial(metrics.mean_cost, costs=costs)
    interval = bootstrap(metric, first, y, baseline=second, resamples=2000, generator=seeded())
    gaps = (costs.incurred(first, y) - costs.incurred(second, y)).numpy()
    expected = stats.bootstrap([gaps], np.mean, method="percentile", random_state=0)
    assert interval.value == pytest.approx(gaps.mean())
    assert interval[1:] == pytest.approx(expected.confidence_interval, abs=0.2 * stats.sem(gaps))


def test_bootstrap_pairs_models_and_keeps_groups_whole():
    probs, y, _ = scored(0)
    run = partial(bootstrap, metrics.average_precision, resamples=50)
    assert run(probs, y, baseline=probs) == (0, 0, 0)
    copies = run(
        probs.repeat(5, 0), y.repeat(5), groups=np.arange(300).repeat(5), generator=seeded()
    )
    assert copies == pytest.approx(run(probs, y, generator=seeded()))
    assert run([0.9, 0.1, 0.2], [1, 0, 0]) == (1, 1, 1)  # many draws have no positive
    torch.manual_seed(0)
    first, second = run(probs, y), run(probs, y)
    torch.manual_seed(0)
    assert run(probs, y) == first != second
