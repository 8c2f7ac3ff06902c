import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from imbtrain import CostMatrix


def test_every_way_to_write_the_same_costs_agrees():
    costs = CostMatrix.binary(fp=1, fn=50, tp=-2)
    assert costs == CostMatrix([[0, 1], [50, -2]], rows="actual")
    assert costs == CostMatrix(np.array([[0, 50], [1, -2]]), rows="predicted")
    assert costs == CostMatrix(**costs.state_dict())
    assert costs != CostMatrix([[0, 50], [1, -2]], rows="actual")
    named = CostMatrix.from_actions({"pass": [0, 50], "flag": [1, -2]})
    assert named.by_action.equal(costs.by_action)
    assert named.actions == ("pass", "flag")


@pytest.mark.parametrize("seed", range(3))
def test_rows_actual_is_the_layout_of_scikit_learns_confusion_matrix(seed):
    rng = np.random.default_rng(seed)
    table, (actual, predicted) = rng.normal(size=(4, 4)), rng.integers(4, size=(2, 200))
    paid = CostMatrix(table, rows="actual").incurred(predicted, actual).sum()
    assert paid.item() == pytest.approx((confusion_matrix(actual, predicted) * table).sum())
    balanced = CostMatrix.balanced(np.bincount(actual)).incurred(predicted, actual).mean()
    assert 1 - balanced.item() / 4 == pytest.approx(balanced_accuracy_score(actual, predicted))


def test_per_example_costs_follow_their_rows():
    amount = pd.Series([10.0, 20.0, 30.0], index=[7, 5, 3])
    costs = CostMatrix.from_actions({"approve": [0, amount], "review": [3, 3], "block": [20, 0]})
    assert (costs.num_actions, costs.num_classes, costs.per_example) == (3, 2, True)
    assert costs[[2, 0]].given([1, 1]).tolist() == [[30, 3, 0], [10, 3, 0]]
    assert costs[torch.tensor([False, True, False])] == costs[1:2]
    assert not costs[1].per_example
    assert CostMatrix.cat([costs[:1], costs[1:]]) == costs


def test_a_later_change_to_the_input_does_not_reach_the_costs():
    table = torch.tensor([[0.0, 1], [5, 0]], dtype=torch.float64)
    costs = CostMatrix(table, rows="predicted")
    table += 1
    assert costs.by_action[0, 0] == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CostMatrix([[0, 1], [5, 0]]), "rows"),
        (lambda: CostMatrix([[0, 1], [5, 0]], rows="true"), "Choose from"),
        (lambda: CostMatrix([0, 1], rows="actual"), r"shape \(2,\)"),
        (lambda: CostMatrix([[0, 1], [5]], rows="actual"), "ragged"),
        (lambda: CostMatrix.binary(fp=1, fn=[1, float("nan")]), r"fn\[1\] is nan"),
        (lambda: CostMatrix.binary(fp=[1, 2, 3], fn=[1, 2]), "one length"),
        (lambda: CostMatrix.balanced(pd.Series([1, 1, 0]).value_counts()), "sort_index"),
        (lambda: CostMatrix.binary(fp="high", fn=1), "fp holds"),
        (lambda: CostMatrix.from_actions({"a": [0, 1], "b": [1, 0, 2]}), "each class"),
        (lambda: CostMatrix.binary(fp=1, fn=[1, 2]).given([0, 1, 1]), "2 rows but the data has 3"),
        (lambda: CostMatrix.binary(fp=1, fn=2).incurred([0], [2]), "outside 0 to 1"),
    ],
)
def test_bad_costs_are_refused_with_the_cause(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
