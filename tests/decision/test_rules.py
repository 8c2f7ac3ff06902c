import itertools

import numpy as np
import pytest
import torch
from imblearn.metrics import geometric_mean_score
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, fbeta_score
from torch.testing import assert_close

import imbtrain as it
from imbtrain.decision import BestThreshold, Budget, RecallFloor


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def review_costs(amount):
    return it.CostMatrix.from_actions({"approve": [0, amount], "review": [3, 3], "block": [20, 0]})


def test_extra_actions_and_per_example_costs(device):
    rule, probs = it.MinExpectedCost(review_costs(100)), torch.tensor([0.01, 0.1, 0.9]).to(device)
    assert rule(probs).tolist() == [0, 1, 2]
    assert rule(probs, review_costs([900, 5, 1])).tolist() == [1, 0, 0]
    assert rule.expected_costs(probs)[1].tolist() == pytest.approx([10, 3, 18])


def test_equal_costs_give_argmax_and_ties_go_first():
    probs = torch.randn(50, 4).softmax(1)
    rule = it.MinExpectedCost(it.CostMatrix(1 - torch.eye(4), rows="actual"))
    assert_close(rule(probs), probs.argmax(1))
    assert rule([[0, 0.5, 0.5, 0]]).tolist() == [1]
    assert rule(torch.empty(0, 4)).shape == (0,)


def test_the_threshold_is_where_the_action_changes():
    costs = it.CostMatrix.binary(fp=2, fn=9 * torch.rand(500), tp=torch.rand(500), tn=-1)
    rule, probs = it.MinExpectedCost(costs), torch.rand(500)
    assert_close(rule(probs), (probs > rule.threshold()).long())


def test_multilabel_costs_work_label_by_label():
    probs, costs = torch.rand(40, 3), [it.CostMatrix.binary(fp=1, fn=fn) for fn in (1, 3, 9)]
    rule = it.MinExpectedCost(costs, multilabel=True)
    assert rule.threshold().tolist() == [0.5, 0.25, 0.1]
    assert_close(rule(probs), (probs > rule.threshold()).long())
    assert_close(rule(probs, costs[1]), (probs > 0.25).long())
    capped = Budget(costs, limit=2, multilabel=True)(probs, groups=torch.arange(40) % 2)
    alone = Budget(costs[2], limit=2)(probs[:, 2], groups=torch.arange(40) % 2)
    assert_close(capped[:, 2], alone)


@pytest.mark.parametrize("seed", range(12))
def test_a_budget_finds_the_cheapest_allowed_assignment(seed):
    torch.manual_seed(seed)
    probs, costs, limit = torch.rand(7), review_costs(60 * torch.rand(7)), seed % 3
    groups = torch.randint(2, (7,)) if seed % 2 else torch.zeros(7)
    rule = Budget(action="review", limit=limit)
    actions = rule(probs, costs, groups + 20240101.5 * groups if seed % 2 else None)
    every = torch.tensor(list(itertools.product(range(3), repeat=7)))
    used = torch.stack([(every[:, groups == g] == 1).sum(1) for g in (0, 1)]).amax(0)
    allowed = every[used <= limit]
    totals = rule.expected_costs(probs, costs)[range(7), allowed].sum(1)
    assert_close(actions, allowed[totals.argmin()])


def test_a_budget_takes_dates_and_breaks_ties_by_order():
    days = np.array(["2024-05-02", "2024-05-01"] * 3, dtype="datetime64[D]")
    rule = Budget(it.CostMatrix.binary(fp=1, fn=9), limit=2)
    assert rule([0.5] * 6, groups=days).tolist() == [1, 1, 1, 1, 0, 0]
    assert not rule([0.01] * 6).any()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("objective", ["cost", "fbeta", "gmean", "balanced_accuracy"])
def test_the_best_threshold_beats_every_other(objective, seed):
    torch.manual_seed(seed)
    y, weights = (torch.arange(80) < 12).long(), torch.randint(4, (80,))
    scores = (torch.randn(80) + seed / 2 * y).mul(3).round()  # with ties
    costs = it.CostMatrix.binary(fp=torch.randn(80) + 1, fn=9 * torch.rand(80), tp=1)
    measure = {
        "cost": lambda flags: -(costs.incurred(flags, y) * weights).sum(),
        "fbeta": lambda flags: fbeta_score(y, flags, beta=2, sample_weight=weights),
        "gmean": lambda flags: geometric_mean_score(y, flags, sample_weight=weights.numpy()),
        "balanced_accuracy": lambda flags: balanced_accuracy_score(y, flags, sample_weight=weights),
    }[objective]
    rule = BestThreshold(objective, beta=2)
    rule.fit(scores, y, weights, costs if objective == "cost" else None)
    best = max(measure((scores >= t).long()) for t in [*scores.unique(), torch.inf])
    assert measure(rule(scores)) == pytest.approx(best)


def test_thresholds_at_the_edges():
    close = np.array([1, np.nextafter(1, 2)])
    assert BestThreshold().fit(close, [0, 1])(close).tolist() == [0, 1]
    for fp, fn, action in [(100, 1, 0), (1, 100, 1)]:
        rule = BestThreshold("cost", costs=it.CostMatrix.binary(fp=fp, fn=fn))
        assert rule.fit([0.2, 0.8], [1, 0])([-9.0, 9.0]).tolist() == [action] * 2


def test_thresholds_for_each_label_survive_a_reload():
    y = torch.rand(300, 3) < 0.3
    scores = torch.randn(300, 3) + y + torch.arange(3)
    for make in (BestThreshold, lambda **options: RecallFloor(0.8, **options)):
        loaded = make(num_labels=3)
        loaded.load_state_dict(make(num_labels=3).fit(scores, y).state_dict())
        assert_close(loaded(scores)[:, 2], make().fit(scores[:, 2], y[:, 2])(scores[:, 2]))


@pytest.mark.parametrize(("positives", "recall", "confidence"), [(29, 0.9, 0.95), (400, 0.8, 0.9)])
def test_the_recall_floor_holds_as_often_as_stated(positives, recall, confidence):
    rule, y = RecallFloor(recall, confidence), torch.ones(positives)
    thresholds = [float(rule.fit(torch.randn(positives), y).threshold) for _ in range(1500)]
    held = (stats.norm.sf(thresholds) >= recall).mean()
    assert confidence - 0.02 < held < confidence + 0.04


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RecallFloor(0.9).fit(torch.rand(28), torch.ones(28)), "at least 29 positives"),
        (lambda: RecallFloor(0.9).fit([0.5], [0]), "labels has 0"),
        (lambda: RecallFloor(90), "recall=90"),
        (lambda: RecallFloor(0.9)([0.5]), "Call fit"),
        (lambda: BestThreshold().fit([0.1, 0.2], [0, 0]), "only one class"),
        (lambda: BestThreshold().fit([[2.0, -1], [0, 3]], [0, 1]), "not probabilities"),
        (lambda: BestThreshold("cost").fit([0.1, 0.2], [0, 1]), "needs costs"),
        (lambda: BestThreshold(costs=review_costs(1)), "would ignore costs"),
        (lambda: it.MinExpectedCost(review_costs(9))([1.5]), "not probabilities"),
        (lambda: it.MinExpectedCost(review_costs(9))([[0.2, 0.3, 0.5]]), "covers 2 classes"),
        (lambda: it.MinExpectedCost(review_costs([9, 8]))([0.1] * 3), "2 rows"),
        (lambda: it.MinExpectedCost()([0.1] * 3, review_costs([9])), "1 rows"),
        (lambda: it.MinExpectedCost(review_costs(9)).threshold(), "3 actions"),
        (lambda: it.MinExpectedCost(torch.eye(2)), "which axis"),
        (lambda: it.MinExpectedCost()([0.1]), "has no costs"),
        (lambda: Budget(review_costs(9), action="call", limit=1), "approve"),
        (lambda: Budget("review", limit=5), "action='review', limit=5"),
        (lambda: Budget(review_costs(9), limit=1)([0.1], groups=[1, 2]), "groups has shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_cast_to_half_precision_decides_as_before(dtype):
    logits = torch.linspace(-8, 0, 20_000)
    y = torch.rand(len(logits), generator=torch.Generator().manual_seed(0)) < logits.sigmoid()
    calibrator = it.Calibrator(2).fit(logits, y)
    costs = it.CostMatrix.binary(fp=1000, fn=100_000)
    for rule in (it.MinExpectedCost(costs), BestThreshold().fit(calibrator(logits), y)):
        model = torch.nn.Sequential(calibrator, rule)
        expected = model(logits)
        assert model.to(dtype)(logits).equal(expected)
    assert calibrator.to("meta", dtype).bias.is_meta
