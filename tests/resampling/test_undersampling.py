import pytest
import torch
from imblearn.under_sampling import NearMiss

from imbtrain.functional import (
    cluster_undersample,
    distance_undersample,
    near_miss,
    random_undersample,
)
from imbtrain.functional.clusters import cluster_quotas
from tests.support import blobs


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_random_undersampling_favours_no_row():
    x, y = blobs((40, 10))
    generator = seeded()
    kept = torch.cat([random_undersample(x, y, generator=generator).source for _ in range(600)])
    assert (kept.bincount()[y == 0] - 150).abs().max() < 40


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("sizes", [(200, 15), (4000, 250), (900, 120, 700)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_near_miss_keeps_imbalanced_learns_rows(version, sizes, offset):
    x, y = blobs(sizes, features=12, spread=0.2)
    # Distant groups leave float32 estimates too coarse to rank by.
    x = x.double() + offset * (torch.arange(len(x)) % 2)[:, None]
    peer = NearMiss(version=version)
    peer.fit_resample(x.numpy(), y.numpy())
    assert near_miss(x, y, version=version).source.tolist() == sorted(peer.sample_indices_)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("scale", [2.0**-700, 2.0**90, 2.0**700])
def test_near_miss_ignores_the_scale(version, scale):
    x, y = blobs((300, 30), spread=0.2)
    scaled = near_miss(x.double() * scale, y, version=version)
    assert torch.equal(scaled.source, near_miss(x, y, version=version).source)


def test_near_miss_3_fills_up_a_short_shortlist():
    x = torch.cat([torch.arange(20.0), torch.arange(100.0, 105.0)])
    with pytest.warns(UserWarning, match="2 rows short"):
        assert near_miss(x, x >= 100, version=3).x[:5].tolist() == [15, 16, 17, 18, 19]


@pytest.mark.parametrize("keep", ["nearest", "farthest"])
@pytest.mark.parametrize("k", [1, 4])
def test_rows_are_ranked_by_distance(keep, k):
    x, y = blobs((3000, 200))
    means = torch.cdist(x[y == 0].double(), x[y == 1].double()).topk(k, largest=False)[0].mean(1)
    expected = x[y == 0][means.topk(200, largest=keep == "farthest").indices.sort().values]
    result = distance_undersample(x, y, keep=keep, k=k)
    assert torch.equal(result.x[result.y == 0], expected)


@pytest.mark.parametrize(
    ("keep", "expected"),
    [("nearest", [-13, -12, -11, -10, 10, 11]), ("farthest", [12, 13, 50, 51, 52, 53])],
)
def test_clusters_are_kept_whole_but_for_the_last(keep, expected):
    x = torch.tensor([-13.0, -12, -11, -10, 10, 11, 12, 13, 50, 51, 52, 53, -0.25])
    options = {"by": "cluster", "clusters": 3, "counts": {0: 6}, "generator": seeded()}
    assert distance_undersample(x, x == -0.25, keep=keep, **options).x[:-1].tolist() == expected


def test_distance_to_the_rare_classs_clusters():
    x, y = torch.tensor([-9.0, 0.5, 9, 30, -10, 10]), [0, 0, 0, 0, 1, 1]
    assert distance_undersample(x, y).x[:2].tolist() == [-9, 9]
    result = distance_undersample(x, y, to="cluster", rare_clusters=1, counts={0: 1})
    assert result.x[0] == 0.5


def test_cluster_undersampling_scales_features_and_follows_the_quotas():
    group = torch.arange(3).repeat_interleave(torch.tensor([100, 309, 219]))
    y = torch.zeros_like(group)
    y[100:109] = y[409:428] = 1
    # Unscaled, the last column would hide the groups.
    x = torch.cat([torch.eye(3)[group], 1e3 * torch.randn(len(y), 1, generator=seeded())], 1)
    for total, expected in [(70, [50, 15, 5]), (200, [100, 75, 25])]:
        result = cluster_undersample(x, y, counts={0: total}, generator=seeded())
        assert group[result.source[result.y == 0]].bincount().tolist() == expected


@pytest.mark.parametrize("seed", range(40))
def test_cluster_quotas_equal_passing_on_the_rest_round_by_round(seed):
    generator = seeded(seed)
    common = torch.randint(-20, 100, (6,), generator=generator).clamp(min=0)
    rare = torch.randint(8, (6,), generator=generator)
    total = int(common.sum()) * [0, 5, 9, 10][seed % 4] // 10
    shares = torch.zeros(6, dtype=torch.float64)
    while total - shares.sum() > 1e-9:
        weights = common / (rare + 1.0).double() * (shares < common)
        shares = (shares + (total - shares.sum()) * weights / weights.sum()).minimum(common)
    quotas = cluster_quotas(common, rare, total)
    assert quotas.sum() == total
    assert (quotas <= common).all()
    assert (quotas - shares).abs().max() < 1
