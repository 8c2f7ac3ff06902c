"""Each loss against its formula and its minimiser."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import imbtrain as it
from imbtrain.losses import CosineHead, Loss

COUNTS = torch.tensor([900.0, 90, 10])
COSTS = it.CostMatrix([[0, 1, 3], [8, 0, 4], [50, 30, 0]], rows="actual")
COST_LOSSES = [it.CostWeightedCrossEntropy, it.ExpectedCostLoss]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return 2 * torch.randn(30, 3), torch.randint(3, (30,))


def minimiser(loss, probs, outputs=None):
    """The logits with the least expected loss when the class has these probabilities."""
    logits = torch.zeros(outputs or len(probs), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logits], max_iter=200, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        value = 1000 * loss(logits.expand(len(probs), -1), torch.arange(len(probs)), probs)
        value.backward()
        return value

    optimizer.step(closure)
    return logits.detach().float()


def test_focal(batch):
    z, y = batch
    p = z.softmax(1)[range(30), y]
    assert_close(it.FocalLoss()(z, y), (-((1 - p) ** 2) * p.log()).mean())


def test_class_balanced(batch):
    z, y = batch
    weights = 0.01 / (1 - 0.99**COUNTS)
    weights /= weights @ COUNTS / 1000
    expected = F.cross_entropy(z, y, weights, reduction="sum") / 30
    assert_close(it.ClassBalancedLoss(COUNTS, beta=0.99)(z, y), expected)


def test_logit_adjusted(batch):
    z, y = batch
    expected = F.cross_entropy(z + 0.5 * COUNTS.log(), y)
    assert_close(it.LogitAdjustedLoss(COUNTS, tau=0.5)(z, y), expected)


def test_ldam(batch):
    cosines, y = batch[0].tanh(), batch[1]
    margins = COUNTS**-0.25 * 0.5 / (COUNTS**-0.25).max()
    expected = F.cross_entropy(30 * (cosines - torch.eye(3)[y] * margins), y)
    assert_close(it.LDAMLoss(COUNTS)(30 * cosines, y), expected)


def test_cost_weighted(batch):
    z, y = batch
    expected = F.cross_entropy(z, y, torch.tensor([1.0, 3, 20]), reduction="sum") / 30
    assert_close(it.CostWeightedCrossEntropy(COSTS)(z, y), expected)


def test_pure_expected_cost(batch):
    z, y = batch
    expected = (z.softmax(1) * COSTS.given(y).float()).sum(1).mean()
    assert_close(it.ExpectedCostLoss(COSTS, blend=0, unit=1)(z, y), expected)


@pytest.mark.parametrize("rows", [0, 10, 1500])
def test_blended_expected_cost_and_its_gradient(rows):
    z, y = torch.randn(rows, 400).double().requires_grad_(), torch.randint(300, (rows,))
    costs = it.CostMatrix(torch.randn(400, 300), rows="predicted")
    own, weights = costs.given(y), torch.rand(rows)
    regret, saved = own - own.amin(1, keepdim=True), own.amax(1, keepdim=True) - own
    expected = weights.double() @ (
        0.7 * regret * z.softmax(1) - 0.3 * saved * z.log_softmax(1)
    ).sum(1)
    value = it.ExpectedCostLoss(costs, blend=0.3, unit=1, reduction="sum")(z, y, weights)
    assert_close(*((total, torch.autograd.grad(total, z)) for total in (value, expected)))


@pytest.mark.parametrize(
    "loss",
    [
        Loss([1, 2, 9]),
        it.CostWeightedCrossEntropy(COSTS),
        it.ClassBalancedLoss(COUNTS),
        it.LogitAdjustedLoss(COUNTS, weight=[3, 1, 2]),
    ],
)
def test_the_declared_shift_is_what_the_minimiser_has(loss):
    probs = torch.tensor([0.8, 0.15, 0.05])
    assert loss.calibratable
    assert_close((minimiser(loss, probs) - loss.log_shift).softmax(0), probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("loss", [it.FocalLoss(), it.LDAMLoss([90, 10], scale=5)])
def test_binary_minimisers_rise_with_the_probability(loss):
    odds = [minimiser(loss, torch.tensor([1 - p, p])).diff() for p in (0.01, 0.1, 0.4, 0.6, 0.9)]
    assert (torch.cat(odds).diff() > 0).all()
    assert loss.log_shift is None


@pytest.mark.parametrize("seed", range(10))
def test_expected_cost_argmax_is_the_cheapest_of_extra_actions(seed):
    torch.manual_seed(seed)
    costs, probs = it.CostMatrix(torch.randn(5, 3), rows="predicted"), torch.randn(3).softmax(0)
    best = minimiser(it.ExpectedCostLoss(costs), probs, outputs=5).argmax()
    assert best == it.MinExpectedCost(costs)(probs[None])


@pytest.mark.parametrize("kind", COST_LOSSES)
@pytest.mark.parametrize("rows", [(), (30,)])
def test_a_constant_on_one_class_changes_no_gradient(kind, rows, batch):
    z, y = batch[0].requires_grad_(), batch[1]
    table = torch.rand(*rows, 3, 3) * (1 - torch.eye(3))
    gradients = [
        torch.autograd.grad(kind()(z, y, costs=it.CostMatrix(values, rows="actual")), z)
        for values in (table, table.double() + 1000 * torch.randn(*rows, 3, 1))
    ]
    assert_close(*gradients)


@pytest.mark.parametrize("kind", COST_LOSSES)
@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 2), (6, 2, 6), (6, 1, 6)])
def test_per_example_costs_follow_their_rows(kind, shape):
    torch.manual_seed(0)
    z, y = torch.randn(shape), torch.randint(2, (6, *shape[2:]))
    costs = it.CostMatrix.binary(fp=torch.rand(6), fn=torch.tensor([0, 1, 9, 2, 70, 3]), tp=0.5)
    alone = [kind(costs[i], unit=1)(z[i : i + 1], y[i : i + 1]) for i in range(6)]
    loss = kind()
    assert_close(loss(z, y, costs=costs), torch.stack(alone).mean())
    assert not loss.calibratable


@pytest.mark.parametrize("kind", COST_LOSSES)
def test_each_label_can_have_its_own_costs(kind, batch):
    z, y = batch[0], batch[0].flip(0) > 1
    costs = [it.CostMatrix.binary(fp=1, fn=fn) for fn in (2, 50, 9 * torch.rand(30))]
    each = [kind(unit=1)(z[:, i], y[:, i], costs=costs[i]) for i in range(3)]
    assert_close(kind(multilabel=True)(z, y, costs=costs), torch.stack(each).mean())


@pytest.mark.parametrize("kind", COST_LOSSES)
def test_neither_currency_nor_time_of_passing_matters(kind, batch):
    cents, late = it.CostMatrix(100 * COSTS.by_action, rows="predicted"), kind()
    assert_close(late(*batch, costs=cents), kind(COSTS)(*batch))
    assert_close(late.log_shift.diff(), kind(COSTS).log_shift.diff())
    assert late.calibratable == (kind is it.CostWeightedCrossEntropy)


def test_expected_cost_says_whether_its_logits_are_classes():
    assert it.ExpectedCostLoss(COSTS).scores_classes
    for actions in (COSTS.by_action[:2], COSTS.by_action.flip(0)):
        assert not it.ExpectedCostLoss(it.CostMatrix(actions, rows="predicted")).scores_classes


def test_a_missing_second_derivative_is_not_taken_for_zero(batch):
    z, y = batch[0].requires_grad_(), batch[1]
    with pytest.raises(ValueError, match="second derivative"):
        torch.autograd.grad(it.ExpectedCostLoss(COSTS)(z, y), z, create_graph=True)


def test_an_empty_class_counts_as_the_rarest(batch):
    for kind in (it.ClassBalancedLoss, it.LogitAdjustedLoss, it.LDAMLoss):
        assert_close(kind([50, 5, 0])(*batch), kind([50, 5, 5])(*batch))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: it.ExpectedCostLoss(torch.eye(2)), "which axis"),
        (lambda: it.ExpectedCostLoss(it.CostMatrix.binary(fp=1, fn=[1, 2])), "shuffle"),
        (lambda: it.ExpectedCostLoss(it.CostMatrix.binary(fp=0, fn=0)), "nothing to learn"),
        (lambda: it.ExpectedCostLoss()(torch.zeros(2), torch.zeros(2)), "has no costs"),
        (
            lambda: it.CostWeightedCrossEntropy(it.CostMatrix(torch.eye(3, 2), rows="predicted")),
            "3 actions for 2 classes",
        ),
        (lambda: it.FocalLoss(-1), "gamma=-1"),
        (lambda: it.FocalLoss(reduction="avg"), "reduction='avg'"),
        (lambda: it.LDAMLoss([5, -1]), r"counts\[1\] is -1"),
        (lambda: it.LDAMLoss([5, 1], multilabel=True), "negatives and positives"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_cosine_head():
    head, x = CosineHead(5, 3, scale=7), torch.randn(4, 5)
    assert_close(head(x), 7 * F.cosine_similarity(x[:, None], head.weight, dim=2))
    zero = torch.zeros(2, 5, dtype=torch.float16, requires_grad=True)
    assert torch.autograd.grad(head.half()(zero).mean(), zero)[0].isfinite().all()
