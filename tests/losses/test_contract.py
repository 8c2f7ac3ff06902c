"""What every loss promises."""

import copy
import pickle

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import imbtrain as it
from imbtrain import losses
from imbtrain.functional.metrics import average_precision

ABSTRACT = {"CostLoss", "CosineHead"}
NAMES = sorted(set(losses.__all__) - ABSTRACT)


def build(name, classes=2, labels=None, **options):
    """A loss with lopsided settings, so that swapped classes show."""
    counts = torch.tensor([5000.0, 10, 200, 70][:classes])
    table = torch.tensor([[0.0, 1, 2, 3], [500, 0, 40, 9], [7, 3, -1, 2], [5, 5, 8, 0]])
    costs = it.CostMatrix(table[:classes, :classes], rows="actual")
    if labels:
        counts, options = counts.expand(labels, 2), options | {"multilabel": True}
    kind = getattr(losses, name)
    if issubclass(kind, losses.CostLoss):
        return kind(costs, **options)
    return kind(**options) if name in ("Loss", "FocalLoss") else kind(counts, **options)


def neutral(name, classes=2, labels=None, **options):
    """A loss with the settings that make it plain cross-entropy."""
    counts = torch.ones(labels, 2) if labels else torch.ones(classes)
    costs = it.CostMatrix(1 - torch.eye(classes), rows="actual")
    settings = {
        "Loss": {},
        "FocalLoss": {"gamma": 1e-9},  # not 0, which would take torch's own path
        "ClassBalancedLoss": {"counts": counts},
        "LogitAdjustedLoss": {"counts": counts},
        "LDAMLoss": {"counts": counts, "max_margin": 0},
        "CostWeightedCrossEntropy": {"costs": costs},
        "ExpectedCostLoss": {"costs": costs, "blend": 1},
    }
    return getattr(losses, name)(**settings[name], multilabel=bool(labels), **options)


def value_and_gradient(loss, logits, *args, **kwargs):
    logits = logits.detach().requires_grad_()
    value = loss(logits, *args, **kwargs)
    return value.detach(), torch.autograd.grad(value.sum(), logits)[0]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.mark.parametrize("shape", [(4,), (1, 4), (9, 4), (5, 4, 1), (5, 4, 4), (2, 4, 3, 5)])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_takes_what_cross_entropy_takes(name, shape, smoothing):
    logits, axis = torch.randn(shape), min(1, len(shape) - 1)
    indices = torch.randint(4, logits.sum(axis).shape)
    targets = [(indices, -100), (indices, 2), (indices.where(indices != 1, -100), -100)]
    if len(shape) > 1:
        targets.append((torch.randn(shape).softmax(1), -100))
    for target, ignored in targets:
        for reduction, weight in [("mean", None), ("sum", torch.rand(4)), ("none", torch.rand(4))]:
            options = {"weight": weight, "reduction": reduction, "ignore_index": ignored}
            options["label_smoothing"] = smoothing
            value, gradient = value_and_gradient(nn.CrossEntropyLoss(**options), logits, target)
            expected = value.nan_to_num(), gradient.nan_to_num()  # when all are ignored
            assert_close(value_and_gradient(neutral(name, 4, **options), logits, target), expected)


@pytest.mark.parametrize(
    ("shape", "labels"),
    [((), None), ((7,), None), ((7, 1), None), ((3, 1, 4, 4), None), ((7, 3), 3), ((2, 5, 3), 3)],
)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_takes_what_binary_cross_entropy_takes(name, shape, labels, reduction):
    logits = torch.randn(shape)
    weightings = [{}, {"pos_weight": 9 * torch.rand(shape[-1:] if labels else ())}]
    weightings.append({"weight": torch.rand(shape), **weightings[1]})
    for target in (torch.rand(shape), torch.rand(shape).round()):
        for options in weightings:
            reference = nn.BCEWithLogitsLoss(reduction=reduction, **options)
            loss = neutral(name, labels=labels, reduction=reduction, **options)
            assert_close(*(value_and_gradient(f, logits, target) for f in (loss, reference)))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "weight": [0.5, 3]}])
def test_a_single_logit_is_two_classes(name, options):
    z, y = 3 * torch.randn(40), torch.randint(2, (40,))
    y[0] = -100
    loss = build(name, reduction="none", **options)
    expected = loss(torch.stack([0 * z, z], 1), y)
    assert expected[0] == 0
    for logits, target in [(z, y), (z[:, None], y), (z, y[:, None].float())]:
        assert_close(loss(logits, target).flatten(), expected, rtol=1e-4, atol=1e-4)


def test_multilabel_works_label_by_label(name):
    z, y = torch.randn(20, 3), torch.rand(20, 3) < 0.3
    each = [build(name, reduction="none")(z[:, i], y[:, i]) for i in range(3)]
    assert_close(build(name, labels=3, reduction="none")(z, y), torch.stack(each, 1))


def test_one_hot_targets_equal_indices(name):
    z, y = torch.randn(20, 4), torch.randint(4, (20,))
    loss = build(name, 4)
    assert_close(value_and_gradient(loss, z, torch.eye(4)[y]), value_and_gradient(loss, z, y))


def test_the_mean_ignores_batch_borders(name):
    z, y, w = torch.randn(60, 3), torch.arange(3).repeat_interleave(20), torch.rand(60)
    loss = build(name, 3, weight=[1, 50, 3])
    parts = [loss(*part) for part in zip(z.chunk(3), y.chunk(3), w.chunk(3), strict=True)]
    assert_close(torch.stack(parts).mean(), loss(z, y, w))


@pytest.mark.parametrize(("shape", "labels"), [((6, 2), None), ((6, 2, 6), None), ((6, 6), 6)])
def test_row_weights_repeat_rows(name, shape, labels):
    z, times = torch.randn(shape), torch.tensor([0, 1, 2, 3, 1, 5])
    y = torch.randint(2, shape if labels else z[:, 0].shape)
    loss, rows = build(name, labels=labels, reduction="sum"), torch.repeat_interleave(times)
    assert_close(loss(z, y, weights=times), loss(z[rows], y[rows]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("single", [False, True])
def test_huge_logits_stay_finite(name, dtype, single, device):
    z = torch.tensor([-1e4, -50, 0, 50, 1e4]).repeat(2).to(device, dtype)
    y = torch.arange(2, device=device).repeat_interleave(5)
    for options in [{}, {"gamma": 0.3}] if name == "FocalLoss" else [{}]:
        loss = build(name, **options).to(dtype)
        value, gradient = value_and_gradient(loss, z if single else torch.stack([-z, z], 1), y)
        assert value.isfinite()
        assert gradient.isfinite().all()
        assert gradient[4].abs().sum() > 0  # a confident error still teaches


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_autocast_changes_nothing(name, smoothing):
    z, y = torch.randn(8, 3).bfloat16(), torch.randint(3, (8,))
    loss = build(name, 3, label_smoothing=smoothing)
    with torch.autocast("cpu"):
        mixed = value_and_gradient(loss, z, y)
    assert_close(mixed, value_and_gradient(loss, z, y))


@pytest.mark.parametrize("shape", [(6,), (6, 3)])
def test_gradients_match_finite_differences(name, shape):
    z = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    loss, y = build(name, 2 if len(shape) == 1 else 3, reduction="none"), torch.arange(6) % 2
    assert torch.autograd.gradcheck(lambda logits: loss(logits, y), z)


def test_leaves_no_trace_in_inputs_or_checkpoints(name):
    z, y = torch.randn(8, 3), torch.randint(3, (8,))
    loss, before = build(name, 3, weight=[1, 2, 3]), copy.deepcopy((z, y))
    with torch.inference_mode():  # a sanity validation comes before training
        first = loss(z, y)
    assert_close(value_and_gradient(loss, z, y)[0], first)
    assert_close(pickle.loads(pickle.dumps(loss))(z, y), first)
    assert_close((z, y), before)
    assert not loss.state_dict()


def test_compiles_into_one_graph(name):
    z, y = torch.randn(8, 3), torch.tensor([0, 1, 2, -100] * 2)
    loss = build(name, 3)
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    assert_close(value_and_gradient(compiled, z, y), value_and_gradient(loss, z, y))


def test_does_not_collapse_at_one_in_500(name):
    y = (torch.arange(10_020) < 20).long()
    x = torch.randn(len(y), 4)
    x[:, 0] += 3 * y
    network, loss = nn.Linear(4, 2), build(name)
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    for rows in torch.randint(len(y), (300, 1024)):
        optimizer.zero_grad()
        loss(network(x[rows]), y[rows]).backward()
        optimizer.step()
    assert average_precision(network(x).diff(), y) > 0.6 * average_precision(x[:, 0], y)


@pytest.mark.parametrize(
    ("logits", "target", "message"),
    [
        ((4, 2), torch.tensor([0, 1, 2, 0]), "holds 2, outside 0 to 1"),
        ((4,), torch.tensor([-1, 1, 1, -1]), "holds -1, outside 0 to 1"),
        ((4, 2), torch.tensor([0, 0.5, 1, 0]), "no class index"),
        ((4, 2), torch.ones(4, 2), "multilabel=True"),
        ((4, 2), torch.tensor([0, 1]), r"shape \(2,\)"),
        ((4,), torch.tensor([0, 1]), r"shape \(2,\)"),
    ],
)
def test_bad_targets_are_refused(name, logits, target, message):
    with pytest.raises(ValueError, match=message):
        build(name)(torch.zeros(logits), target)


def test_settings_for_other_classes_are_refused(name):
    with pytest.raises(ValueError, match=r"does not fit|classes|actions"):
        build(name, 3, weight=[1, 2, 3])(torch.zeros(5, 4), torch.zeros(5).long())
    with pytest.raises(ValueError, match="one weight for each row"):
        build(name)(torch.zeros(5, 2), torch.zeros(5).long(), torch.ones(4))


def test_counts_in_order_of_size_are_refused():
    counts = pd.Series([0, 1, 1, 1, 2, 2]).value_counts()
    for build in (
        it.LogitAdjustedLoss,
        lambda values: it.FocalLoss(weight=1 / values),
        lambda values: it.Calibrator.from_priors([1, 1, 1], values),
    ):
        with pytest.raises(ValueError, match=r"order \[1, 2, 0\].*sort_index"):
            build(counts)
    shift = it.LogitAdjustedLoss(counts.sort_index()).log_shift
    assert shift.exp().tolist() == pytest.approx([6, 2, 3])


def test_costs_passed_as_weights_are_refused():
    costs = it.CostMatrix.binary(fp=1, fn=9)
    with pytest.raises(TypeError, match="as costs="):
        it.CostWeightedCrossEntropy(costs)(torch.zeros(2), torch.ones(2), costs)
