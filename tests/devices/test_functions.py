"""Each public function and module gives on a GPU what it gives on the CPU."""

import inspect
from functools import partial

import pytest
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import TensorDataset

import imbtrain as it
from imbtrain import functional as fn
from imbtrain.callbacks.base import Callback
from imbtrain.functional import anchors, clusters, metrics, rules
from imbtrain.metrics import plots
from tests.support import blobs

COSTS = it.CostMatrix.binary(fp=1, fn=20)
CASES = {}


def case(function):
    CASES[function.__name__] = function


def seeded():
    return torch.Generator().manual_seed(0)


def priced(x):
    return it.CostMatrix.binary(fp=1, fn=10 * x[:, 1].abs())


def chance(x):
    return (x[:, 0] + x[:, 2] - 2).sigmoid()


def resampled(function, x, y, **options):
    if "generator" in inspect.signature(function).parameters:
        options["generator"] = seeded()
    return function(x, y, **options)


for name in set(fn.__all__) - {"Resampled", "knn"}:
    CASES[name] = partial(resampled, getattr(fn, name))


@case
def knn(x, y):
    return fn.knn(x), fn.knn(x[:3], x), fn.knn(x.round().int(), k=1)[0]


@case
def special_columns(x, y):
    table = torch.cat([x, torch.stack([x[:, 0] > 0, x[:, 0] <= 0], 1), x[:, :1].abs().round()], 1)
    options = {"categorical": [6, 7], "count_columns": [8]}
    return (
        resampled(fn.adasyn, table, y, **options),
        resampled(fn.random_oversample, table, y, noise=0.1, **options),
        resampled(fn.borderline_smote, x, y.tolist(), kind=2, gap="feature"),
        resampled(fn.distance_undersample, x, y, by="cluster", to="cluster"),
        fn.near_miss(x, y, version=2).then(fn.enn, repeat=True, classes="all"),
    )


@case
def sparse_rows(x, y):
    rows = x.cpu().relu().to_sparse().to(x.device)
    results = [resampled(f, rows, y).x for f in (fn.smote, fn.tomek_links)]
    return [result.cpu().to_dense().to(result.device) for result in results]


@case
def building_blocks(x, y):
    found = anchors.find_anchors(x, y, [1], 5, True)[1]
    homes = clusters.assign_clusters(x, 3, seeded())
    quotas = clusters.cluster_quotas(homes.bincount(), homes[y == 1].bincount(minlength=3), 50)
    return found.draw(20, seeded()), quotas, rules.outvoted(y, y[fn.knn(x)[1]])


@case
def CostMatrix(x, y):
    costs = it.CostMatrix.cat([priced(x)[:100], priced(x)[list(range(100, len(x)))]])
    assert it.CostMatrix(**costs.state_dict()) == costs.to("cpu") == costs
    shared = it.CostMatrix.balanced(y.bincount()), COSTS.to(x.device)
    return costs.incurred(1 - y, y), [matrix.given(y) for matrix in shared]


@case
def Calibrator(x, y):
    results, weights = [], x[:, 3].abs()
    for segments in (1, 4):
        for home in ("cpu", x.device):
            calibrator = it.Calibrator(2, segments=segments).to(home)
            results.append(calibrator.fit(x[:, 0], y, weights, y.bincount())(x[:, 0]))
            results.append(calibrator.set_prior(0.01)(x[:, 0]))
    tags = it.Calibrator(2, multilabel=True).fit(x[:, :2], torch.stack([y, 1 - y], 1).tolist())
    return results, tags(x[:, :2]), it.Calibrator.from_priors(y.bincount(), 0.01)(x[:, 0])


@case
def MinExpectedCost(x, y):
    rule, tags = it.MinExpectedCost(COSTS).to(x.device), it.MinExpectedCost(multilabel=True)
    by_label = tags(x[:, :2].sigmoid(), [COSTS, priced(x)])
    return rule(chance(x)), rule(chance(x), priced(x)), rule.expected_costs(chance(x)), by_label


@case
def Budget(x, y):
    return it.Budget(COSTS, limit=5).to(x.device)(chance(x), priced(x), groups=x[:, 4] > 0)


@case
def BestThreshold(x, y):
    by_cost = it.BestThreshold("cost").to(x.device).fit(chance(x), y, x[:, 3].abs(), priced(x))
    return by_cost(chance(x)), it.BestThreshold().fit(x[:, 0], y)(x[:, 0])


@case
def RecallFloor(x, y):
    rules = it.RecallFloor(0.8), it.RecallFloor(0.8).to(x.device)
    return [rule.fit(chance(x), y)(chance(x)) for rule in rules]


@case
def Decider(x, y):
    torch.manual_seed(0)
    network = nn.Sequential(it.MLP(6, 4), it.CosineHead(4, 2, scale=3))
    calibrator = it.Calibrator(2).fit(network(x.cpu()), y.cpu())
    rules = it.MinExpectedCost(COSTS), it.BestThreshold().fit(chance(x), y)
    deciders = [it.Decider(network, calibrator, rule).to(x.device) for rule in rules]
    return [decider(x) for decider in deciders], deciders[0](x, cost_by_action=priced(x).by_action)


@case
def metric_functions(x, y):
    probs, actions, weights = chance(x), (x[:, 0] > 0).long(), x[:, 3].abs()
    return (
        metrics.summary(probs, y, actions, weights),
        metrics.summary(x[:, :3].softmax(1), (y + actions).tolist(), weights=weights.tolist()),
        [f(probs, y, weights) for f in (metrics.average_precision, metrics.roc_auc)],
        [f(probs, y, weights) for f in (metrics.brier_score, metrics.calibration_error)],
        [f(probs, y, 0.1) for f in (metrics.recall_at_fpr, metrics.recall_at_precision)],
        [f(actions, y, weights) for f in (metrics.gmean, metrics.balanced_accuracy, metrics.mcc)],
        [f(actions, y, priced(x), weights) for f in (metrics.mean_cost, metrics.savings)],
    )


def accumulated(build, takes_actions, x, y):
    results = []
    for on_cpu in (False, True):
        metric = build(compute_on_cpu=on_cpu).to(x.device)
        for rows, labels in zip(x.chunk(3), y.chunk(3), strict=True):
            metric.update((rows[:, 0] > 0).long() if takes_actions else chance(rows), labels)
        results.append(tree_map_only(Tensor, lambda t: t.cpu().float().to(x), metric.compute()))
    return results


for name, arguments in {"GMean": [], "MeanCost": [COSTS], "Savings": [COSTS]}.items():
    CASES[name] = partial(accumulated, partial(getattr(it, name), *arguments), True)
for name, argument in {
    "RecallAtFPR": 0.1,
    "RecallAtPrecision": 0.1,
    "RareEventMetrics": COSTS,
    "CostCurve": COSTS,
}.items():
    CASES[name] = partial(accumulated, partial(getattr(it, name), argument), False)


@case
def bootstrap(x, y):
    options = {"baseline": x[:, 0], "groups": x[:, 4].round(), "generator": seeded()}
    return it.bootstrap(metrics.average_precision, chance(x), y, resamples=5, **options)


@case
def decompose_error(x, y):
    def train(rows):
        return chance(x + x[rows].mean(0))

    return it.decompose_error(train, y, y, weights=x[:, 3].abs(), true_probs=chance(x), seed=0)


@case
def drawn_curves(x, y):
    axes, options = (
        Figure().subplots(4),
        {"actions": (x[:, 0] > 0).long(), "weights": x[:, 3].abs()},
    )
    plots.plot_summary(chance(x), y, axes=axes[:3], **options)
    plots.plot_cost_curve(chance(x), y, priced(x), ax=axes[3], **options)
    return [[line.get_xydata().astype(float) for line in ax.lines] for ax in axes]


def epoch_of(build, x, y):
    sampler, rows = build(x, y), TensorDataset(x, y)
    if isinstance(sampler, it.SMOTESampler):
        rows = it.Interpolated(rows, discrete=[0])
    return [batch[:2] for batch in it.DataLoader(rows, 100, sampler=sampler)]


def hard_negatives(x, y):
    sampler = it.HardNegativeSampler(y, seed=0)
    sampler.update(chance(x))
    return sampler


for name in ("UnderSampler", "OverSampler", "BalancedSampler"):
    CASES[name] = partial(epoch_of, lambda x, y, name=name: getattr(it, name)(y, seed=0))
for name in ("ClusterSampler", "SMOTESampler", "ADASYNSampler", "BorderlineSMOTESampler"):
    CASES[name] = partial(epoch_of, partial(getattr(it, name), seed=0))
CASES["HardNegativeSampler"] = partial(epoch_of, hard_negatives)
CASES["WeightedSampler"] = partial(
    epoch_of, lambda x, y: it.WeightedSampler(y + 1, labels=y, seed=0)
)


@case
def sampler_probabilities(x, y):
    return it.UnderSampler(y).probabilities(x[:, :2]).float()


@case
def BalancedStream(x, y):
    chunks = list(zip(x.chunk(3), y.chunk(3), strict=True))
    sources = {True: chunks, False: list(zip(x[:200], y[:200], strict=True))}
    options = {"batch_size": 30, "seed": 0}
    return [list(it.BalancedStream(rows, chunked=c, **options)) for c, rows in sources.items()]


@pytest.mark.parametrize("name", sorted(CASES))
def test_results_are_those_of_the_cpu_and_stay_on_the_device(name, gpu):
    x, y = blobs([700, 60], spread=0.5)
    expected, results = (tree_leaves(CASES[name](x.to(at), y.to(at))) for at in ("cpu", gpu))
    assert {result.device for result in results if isinstance(result, Tensor)} <= {gpu}
    results = tree_map_only(Tensor, Tensor.cpu, results)
    close = {"rtol": 1e-4, "atol": 1e-5, "check_dtype": False, "equal_nan": True}
    torch.testing.assert_close(results, expected, **close)


def test_every_public_name_is_tried_on_a_gpu():
    kinds = it.Loss, Callback, it.ensembles.Ensemble  # see test_training.py
    named = {name: getattr(it, name) for name in it.__all__}
    untried = {
        name
        for name, value in named.items()
        if not (inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, kinds)))
    }
    within_others = {"MLP", "CosineHead", "DataLoader", "EpochSampler", "Interpolated"}
    in_training = {"Classifier", "EmbeddingLoss", "TableDataModule", "embed", "load_run"}
    in_training.add("ImbalancedClassifier")
    assert untried - CASES.keys() == within_others | in_training | {"Resampler"}  # takes no tensors


def test_a_generator_on_the_device_or_none_will_do(gpu):
    x, y = (part.to(gpu) for part in blobs([100, 20]))
    for function in (fn.smote, fn.random_oversample, fn.cluster_undersample):
        for generator in (None, torch.Generator(gpu)):
            sizes = function(x, y, generator=generator).y.bincount()
            assert sizes[0] == sizes[1]


def test_costs_that_are_not_finite_stop_a_decision(gpu):
    costs = it.CostMatrix.binary(fp=1, fn=torch.tensor([5, torch.nan], device=gpu))
    with pytest.raises(ValueError, match="must be finite"):
        it.MinExpectedCost()(torch.tensor([0.5, 0.5], device=gpu), costs)
    with pytest.raises(ValueError, match="must be finite"):
        metrics.mean_cost([0, 0], [1, 1], costs)
