import tracemalloc

import numpy as np
import pytest
import torch
from imblearn.over_sampling import RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from scipy.stats import chisquare
from sklearn.linear_model import LogisticRegression

import imbtrain as it
from imbtrain.functional import enn, near_miss, tomek_links
from imbtrain.samplers.draws import permute
from tests.samplers.cases import X, Y
from tests.support import blobs


@pytest.mark.parametrize("ratio", [1.0, 0.5, 0.25])
def test_totals_match_imbalanced_learn(ratio):
    x, y = (part.numpy() for part in blobs([400, 20]))
    for ours, peer in ((it.UnderSampler, RandomUnderSampler), (it.OverSampler, RandomOverSampler)):
        expected = peer(sampling_strategy=ratio).fit_resample(x, y)[1]
        assert np.bincount(y[list(ours(y, ratio))]).tolist() == np.bincount(expected).tolist()


def test_counts_and_percent_are_exact():
    assert it.UnderSampler(Y, counts={0: 17}).class_counts.tolist() == [17, 23, 60]
    assert it.OverSampler(Y, percent=200).class_counts.tolist() == [300, 69, 180]


@pytest.mark.parametrize("seed", range(20))
def test_undersampling_uses_every_common_row_before_it_repeats_one(seed):
    common, rare = np.random.default_rng(seed).integers([40, 1], [300, 40]).tolist()
    y = blobs([common, rare], seed=seed)[1]
    sampler = it.UnderSampler(y, seed=seed)
    epochs = [torch.tensor(list(sampler)) for _ in range(2 * common // rare + 1)]
    assert all(len(epoch.unique()) == len(epoch) for epoch in epochs)
    drawn = torch.cat(epochs)
    for lap in drawn[y[drawn] == 0].split(common)[:2]:
        assert len(lap.unique()) == common


def test_undersampling_favours_no_row():
    labels = [0] * 7 + [1] * 2
    drawn = [row for seed in range(1000) for row in it.UnderSampler(labels, seed=seed)]
    assert chisquare(np.bincount(drawn)[:7]).pvalue > 1e-3


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 65_537])
def test_the_unbuilt_shuffle_is_a_permutation(size):
    order = permute(np.arange(size), np.full(size, size), np.full(size, 2**61 + 12345))
    assert np.array_equal(np.sort(order), np.arange(size))
    if size >= 1000:
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1


def test_oversampling_repeats_a_classs_rows_equally_often():
    times = torch.tensor(list(it.OverSampler(Y))).bincount()
    assert [times[label == Y].unique().tolist() for label in range(3)] == [[1], [13, 14], [5]]


@pytest.mark.parametrize("power", [0, 0.3, 1])
def test_power_flattens_the_shares(power):
    shares = Y.bincount().double() ** (1 - power)
    counts = it.BalancedSampler(Y, power, 1000).class_counts
    assert counts.sum() == 1000
    assert (counts - 1000 * shares / shares.sum()).abs().max() < 1


def test_only_replacement_repeats_a_row_early():
    assert sorted(it.BalancedSampler(Y, 0)) == list(range(len(Y)))
    assert len(set(it.BalancedSampler(Y, 0, replacement=True))) < 0.75 * len(Y)


def test_no_class_is_rounded_away_and_an_absent_one_stays_absent():
    sampler = it.BalancedSampler([0] * 9999 + [2], 0, 10)
    assert sampler.class_counts.tolist() == [9, 0, 1]
    assert sampler.probabilities(torch.zeros(1, 3))[0, 1] == 0


def test_many_classes_meet_different_classes_in_each_batch():
    y = torch.arange(100).repeat(20)
    batches = y[list(it.BalancedSampler(y, seed=0))].view(-1, 10)
    assert len(batches[(batches == 0).any(1)].unique()) > 60


def test_weighted_draws_follow_the_weights_and_skip_zeros():
    weights = np.array([0, 1, 5, 0, 0.01, 2, 0])
    sampler = it.WeightedSampler(weights, 5, seed=0)
    times = np.bincount([row for _ in range(2000) for row in sampler], minlength=7)
    assert not times[weights == 0].any()
    np.testing.assert_allclose(times / 10_000, weights / weights.sum(), atol=0.01)


def test_more_rows_than_torch_can_sample_take_few_bytes_each():
    labels = torch.zeros(20_000_000, dtype=torch.uint8)
    labels[-100:] = 1
    tracemalloc.start()
    drawn = list(it.UnderSampler(labels, 0.1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * len(labels)
    assert labels[drawn].bincount().tolist() == [1000, 100]
    assert min(it.WeightedSampler(labels, 50)) >= len(labels) - 100


def test_the_class_mix_undoes_the_sampling():
    x, y = blobs([49_000, 1000], spread=0.5)
    sampler = it.UnderSampler(y, seed=0)
    rows = list(sampler)
    logits = LogisticRegression().fit(x[rows], y[rows]).decision_function(x)
    assert sampler.probabilities(logits)[:, 1].mean() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("rule", [enn, tomek_links, near_miss])
def test_a_cleaning_rule_narrows_the_rows(rule):
    kept = rule(X, Y)
    mask = torch.zeros(len(Y), dtype=torch.bool).index_fill(0, kept.source, True)
    for rows in (kept, kept.source, mask):
        sampler = it.OverSampler(Y, rows=rows)
        assert set(sampler) == set(kept.source.tolist())
    with pytest.raises(ValueError, match="only some of the rows"):
        sampler.logit_offset()


@pytest.mark.parametrize("kind", [it.UnderSampler, it.OverSampler, it.BalancedSampler])
def test_several_labels_a_row_are_rebalanced_label_by_label(kind):
    chances = torch.tensor([0.5, 0.01, 0.05])
    y = torch.rand(5000, 3, generator=torch.Generator().manual_seed(0)) < chances
    sampler = kind(y.float(), seed=0)
    drawn = torch.tensor(list(sampler))
    assert y[drawn].float().mean(0).min() > 0.2
    assert set(y[:, 1].nonzero()[:, 0].tolist()) <= set(drawn.tolist())
    assert not y[drawn].any(1).all()
    torch.testing.assert_close(y[drawn].sum(0).double(), sampler.class_counts, rtol=0.15, atol=0)


def test_a_few_unlabelled_rows_are_not_taken_for_the_rare_label():
    y = torch.tensor([[1, 0]] * 100 + [[1, 1]] * 10 + [[0, 0]])
    assert it.UnderSampler(y).class_counts[1] == 10


def test_labels_may_live_on_any_device(device):
    assert list(it.UnderSampler(Y.to(device), seed=0)) == list(it.UnderSampler(Y.tolist(), seed=0))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: it.UnderSampler([]), "labels is empty"),
        (lambda: it.UnderSampler([1, 1]), "only class 1"),
        (lambda: it.BalancedSampler([1, 1]), "only class 1"),
        (lambda: it.UnderSampler(Y, 10), "ratio=10"),
        (lambda: it.UnderSampler(Y, counts={0: 0, 1: 0, 2: 0}), "no rows"),
        (lambda: it.UnderSampler([[0, 2], [1, 0]]), r"labels\[0, 1\] is 2"),
        (lambda: it.UnderSampler([[0, 1], [1, 0]], counts={0: 1}), "several labels"),
        (lambda: it.UnderSampler(Y, rows=[0, 999]), "rows runs from 0 to 999"),
        (lambda: it.UnderSampler(Y, rows=[0, 1, 1]), "more than once"),
        (lambda: it.UnderSampler(Y, rows=[True, False]), "mask of length 383"),
        (lambda: it.UnderSampler(Y, num_replicas=2, rank=2), "rank=2"),
        (lambda: list(it.UnderSampler(Y, num_replicas=2)), "Pass rank too"),
        (lambda: it.BalancedSampler(Y, 2), "power=2"),
        (lambda: it.BalancedSampler(Y, 1, 2), "num_samples=2"),
        (lambda: it.WeightedSampler([1, -1]), r"weights\[1\] is -1"),
        (lambda: it.WeightedSampler([1, np.nan]), "NaN or infinity in row 1"),
        (lambda: it.WeightedSampler([0, 0]), "no value above 0"),
        (lambda: it.HardNegativeSampler(Y, uniform=0), "uniform=0"),
        (lambda: it.ClusterSampler(X[:9], Y), "features has 9 rows"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
