"""The torchmetrics: one value however the rows are cut, and their plots."""

import io
import subprocess
import sys

import matplotlib
import pytest
import torch
import torch.distributed as dist
from matplotlib import pyplot
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

import imbtrain as it
from imbtrain import metrics
from imbtrain.functional import metrics as functions
from imbtrain.functional.metrics.curves import cost_curve
from imbtrain.metrics import plots
from tests.support import ROOT, PlainModule, blobs, quiet_trainer

matplotlib.use("agg")

_generator = torch.Generator().manual_seed(0)
P = (2 * torch.randn(400, generator=_generator) - 3).sigmoid().sort().values
Y, W = torch.bernoulli(P, generator=_generator).long(), torch.rand(400, generator=_generator)
A = (P > 0.2).long()
COSTS = it.CostMatrix.binary(fp=1, fn=20 * torch.rand(400, generator=_generator))
SHARED = it.CostMatrix.binary(fp=1, fn=4)  # flags above 0.2, as A does

# For each metric: its settings, what it scores, and the value on all rows at once.
CASES = {
    "MeanCost": ((), A, functions.mean_cost(A, Y, COSTS, W)),
    "Savings": ((), A, functions.savings(A, Y, COSTS, W)),
    "CostCurve": ((), P, cost_curve(P, Y, COSTS, W)),
    "GMean": ((), A, functions.gmean(A, Y, W)),
    "RecallAtPrecision": ((0.5,), P, functions.recall_at_precision(P, Y, 0.5, W)),
    "RecallAtFPR": ((0.1,), P, functions.recall_at_fpr(P, Y, 0.1, W)),
    "RareEventMetrics": ((SHARED,), P, functions.summary(P, Y, A, W)),
}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def fed(name, batches, method="update"):
    settings, scores, _ = CASES[name]
    metric = getattr(metrics, name)(*settings).to(torch.bfloat16)
    for rows in batches:
        own = {"costs": COSTS[rows]} if name in ("MeanCost", "Savings", "CostCurve") else {}
        getattr(metric, method)(scores[rows], Y[rows], weights=W[rows], **own)
    return metric


def test_every_metric_is_covered():
    assert set(CASES) == set(metrics.__all__) - {"Interval", "bootstrap"}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", ["update", "forward"])
def test_batch_borders_do_not_matter(name, method):
    batches = torch.arange(400).split([1, 30, 0, 300, 69])
    assert_close(fed(name, batches, method).compute(), CASES[name][2])


def run_rank(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    rows = torch.arange(400)
    for name, (*_, expected) in CASES.items():
        for shares in ([rows[:37].split(9), [rows[37:]]], [[], [rows]]):
            assert_close(fed(name, shares[rank]).compute(), expected)
    dist.destroy_process_group()


def test_uneven_and_idle_ranks_do_not_matter(tmp_path):
    call = "from tests.metrics.test_modules import run_rank; run_rank({}, {!r})"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", call.format(rank, str(tmp_path / "store"))], cwd=ROOT
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(100) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_logging_from_a_trainer():
    class Module(PlainModule):
        def __init__(self):
            super().__init__()
            self.by_cost = MetricCollection([it.MeanCost(SHARED), it.Savings(SHARED)])
            self.figures = metrics.RareEventMetrics()

        def validation_step(self, batch, batch_idx):
            probs = self(batch[0]).softmax(1)
            self.figures.update(probs, batch[1])
            self.by_cost.update(probs.argmax(1), batch[1])
            self.log_dict(self.by_cost)

        def on_validation_epoch_end(self):
            self.log_dict(self.figures.compute())
            self.figures.reset()

    module, (x, y) = Module(), blobs([90, 10])
    loader = DataLoader(TensorDataset(x, y), batch_size=32)
    for _ in range(2):
        (logged,) = quiet_trainer().validate(module, loader, verbose=False)
    probs = module(x).softmax(1)
    assert logged["ap"] == pytest.approx(functions.average_precision(probs, y))
    assert logged["Savings"] == pytest.approx(functions.savings(probs.argmax(1), y, SHARED))


def test_a_collection_keeps_different_costs_apart():
    both = MetricCollection(
        {str(fn): it.MeanCost(it.CostMatrix.binary(fp=1, fn=fn)) for fn in (4, 8)}
    )
    both.update([0], [0])
    both.update([0], [1])
    assert both.compute() == {"4": 2, "8": 4}


@pytest.mark.parametrize("classes", [2, 3])
def test_half_precision_probabilities(classes):
    probs, y = torch.randn(200, classes).bfloat16().softmax(1), torch.arange(200) % classes
    metric, expected = metrics.RareEventMetrics(), functions.roc_auc(probs, y)
    assert metric(probs, y)["roc_auc"] == expected
    assert 0 <= metrics.RecallAtFPR(0.5)(probs, y) <= 1
    assert all(ax.lines for ax in metric.plot()[1])


def test_stored_per_example_costs_are_refused():
    for kind in (it.MeanCost, it.Savings, metrics.CostCurve, metrics.RareEventMetrics):
        with pytest.raises(ValueError, match="shuffle"):
            kind(COSTS)


@pytest.mark.parametrize("name", CASES)
def test_every_metric_plots(name):
    figure, _ = fed(name, [torch.arange(400)]).plot()
    figure.savefig(io.BytesIO(), format="svg")
    assert all(ax.lines for ax in figure.axes)


def marks(ax):
    return [line.get_xydata()[0].tolist() for line in ax.lines if line.get_marker() == "o"]


def test_plots_mark_the_operating_point():
    figures = {key: float(value) for key, value in CASES["RareEventMetrics"][2].items()}
    _, (left, middle, right) = fed("RareEventMetrics", [torch.arange(400)]).plot()
    assert marks(left) == [pytest.approx([figures["recall_1"], figures["precision_1"]])]
    assert marks(middle) == [pytest.approx([1 - figures["recall_0"], figures["recall_1"]])]
    assert (right.get_xscale(), right.get_yscale()) == ("log", "log")
    given = pyplot.subplots()[1]
    assert fed("RecallAtFPR", [torch.arange(400)]).plot(ax=given)[1] is given
    assert marks(given)[0][1] == pytest.approx(CASES["RecallAtFPR"][2])


def test_true_probabilities_lie_on_the_diagonal():
    torch.manual_seed(0)
    p = (2 * torch.randn(300_000) - 6).sigmoid()
    predicted, actual = plots.plot_reliability(p, torch.bernoulli(p))[1].lines[0].get_xydata().T
    common = (predicted > 1e-3) & (predicted < 0.9)
    assert common.sum() > 5
    assert actual[common] == pytest.approx(predicted[common], rel=0.25)


@pytest.mark.parametrize(
    "plot", [plots.plot_precision_recall, plots.plot_roc, plots.plot_reliability]
)
def test_many_classes_odd_names_and_no_positives(plot):
    names = [rf"_$\{i}$" for i in range(12)]
    figure, ax = plot(torch.randn(120, 12).softmax(1), torch.arange(120) % 12, names=names)
    figure.savefig(io.BytesIO(), format="svg")
    entries = [text.get_text() for text in ax.get_legend().get_texts()]
    assert sum(entry.startswith("Class") for entry in entries) == 10
    assert entries[10] in ("Chance", "Perfect")
    assert plot([0.1, 0.2], [0, 0])[1].get_legend() is None
