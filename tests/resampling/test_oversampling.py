import numpy as np
import pytest
import scipy.sparse
import torch
from imblearn.over_sampling import BorderlineSMOTE
from sklearn.neighbors import NearestNeighbors

from imbtrain.functional import adasyn, borderline_smote, random_oversample, smote
from imbtrain.functional.resampling import columns
from tests.support import blobs


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def neighbours(x, k):
    return torch.from_numpy(NearestNeighbors(n_neighbors=k).fit(x).kneighbors()[1])


def new_rows(result):
    return type(result)(*(field[result.partner >= 0] for field in result))


def pairs_within_class(x, rows, k):
    lists = rows[neighbours(x[rows], k)].tolist()
    return {(row, other) for row, near in zip(rows.tolist(), lists, strict=True) for other in near}


def pairs_used(new):
    return set(zip(new.source.tolist(), new.partner.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_smote_uses_each_rows_k_nearest_of_its_class(seed):
    x, y = blobs((4000, 20, 30), seed=seed)
    new = new_rows(smote(x, y, k=3, generator=seeded(seed)))
    expected = [pairs_within_class(x, (y == label).nonzero()[:, 0], 3) for label in (1, 2)]
    assert pairs_used(new) == expected[0] | expected[1]
    assert new.gap.histc(4, 0, 1).div(len(new.gap)).tolist() == pytest.approx([0.25] * 4, abs=0.02)


@pytest.mark.parametrize("method", [smote, random_oversample])
@pytest.mark.parametrize(("percent", "uses"), [(40, {0, 1}), (200, {2}), (250, {2, 3})])
def test_rows_are_used_evenly(method, percent, uses):
    x, y = blobs((500, 50))
    new = new_rows(method(x, y, percent=percent, generator=seeded()))
    assert set(new.source.bincount(minlength=len(y))[y == 1].tolist()) == uses


def test_one_gap_a_feature_leaves_the_line():
    new = new_rows(smote(*blobs((3000, 50)), gap="feature", generator=seeded()))
    assert (new.gap.T.corrcoef() - torch.eye(6)).abs().max() < 0.08


def test_noise_follows_each_classs_spread():
    x, y = blobs((6000, 200, 200), features=3)
    x *= torch.tensor([[1.0, 1, 1], [0.01, 1, 100], [5, 0, 5]])[y]
    new = new_rows(random_oversample(x, y, noise=0.5, generator=seeded()))
    for label in (1, 2):
        spread = (new.x - x[new.source])[new.y == label].std(0)
        torch.testing.assert_close(spread, 0.5 * x[y == label].std(0), rtol=0.05, atol=0)


def test_noise_does_not_wrap_around_in_small_integers():
    x = torch.tensor([0] * 500 + [250, 255], dtype=torch.uint8)
    assert new_rows(random_oversample(x, x > 0, noise=2, generator=seeded())).x.min() > 200


@pytest.mark.parametrize("sizes", [(900, 60), (700, 40, 90)])
def test_adasyn_shares_follow_the_other_classes_among_neighbours(sizes):
    x, y = blobs(sizes, spread=0.8)
    made = new_rows(adasyn(x, y, guard=False, generator=seeded())).source.bincount(minlength=len(y))
    others = (y[neighbours(x, 5)] != y[:, None]).sum(1).double()
    for label in range(1, len(sizes)):
        share = others[y == label] / others[y == label].sum()
        assert (made[y == label] - share * (sizes[0] - sizes[label])).abs().max() < 1


@pytest.mark.parametrize("sizes", [(3000, 200), (2000, 100, 200)])
@pytest.mark.parametrize("kind", [1, 2])
def test_borderline_rows_are_imbalanced_learns(sizes, kind):
    x, y = blobs(sizes, spread=0.8)
    peer = BorderlineSMOTE(random_state=0)
    peer.fit_resample(x.numpy(), y.numpy())
    new = new_rows(borderline_smote(x, y, kind=kind, guard=False, generator=seeded()))
    assert set(new.source.tolist()) == set(np.concatenate(list(peer.in_danger_indices.values())))


def test_borderline_2_goes_under_halfway_to_the_nearest_row_of_another_class():
    x, y = blobs((3000, 200), spread=0.8)
    new = new_rows(borderline_smote(x, y, kind=2, generator=seeded()))
    across = y[new.partner] == 0
    nearest = torch.cdist(x[new.source[across]], x).masked_fill(y == 1, torch.inf).argmin(1)
    assert torch.equal(new.partner[across], nearest)
    assert across.float().mean() == pytest.approx(1 / 6, abs=0.03)
    assert 0.45 < new.gap[across].max() < 0.5 < new.gap[~across].max()


def test_borderline_by_distance():
    x, y = blobs((2000, 60))
    mean = torch.cdist(x, x[y == 0]).topk(5, largest=False).values.mean(1)
    new = new_rows(borderline_smote(x, y, max_distance=1.8, guard=False, generator=seeded()))
    expected = ((mean < 1.8) & (y == 1)).nonzero()[:, 0]
    assert 0 < len(expected) < 60
    assert torch.equal(new.source.unique(), expected)


@pytest.mark.parametrize("method", [adasyn, borderline_smote])
def test_without_a_border_it_warns_once_and_is_smote(method):
    x, y = blobs((200, 30, 30), spread=50)
    with pytest.warns(UserWarning, match=r"classes \[1, 2\].*Falling back to SMOTE") as caught:
        result = method(x, y, generator=seeded())
    assert len(caught) == 1
    assert torch.equal(result.x, smote(x, y, generator=seeded()).x)


@pytest.mark.filterwarnings("ignore:No row of classes")
@pytest.mark.parametrize("method", [smote, adasyn])
def test_the_guard_keeps_mislabelled_rows_from_being_anchors(method):
    x, y = blobs((3000, 100), spread=3)
    flipped = (y == 0).nonzero()[:3, 0]
    y[flipped] = 1
    for guard in (True, False):
        new = new_rows(method(x, y, guard=guard, generator=seeded()))
        assert torch.isin(torch.cat([new.source, new.partner]), flipped).any() != guard


def test_the_guard_spares_a_class_that_is_merely_very_rare():
    x, y = blobs((100_000, 30), spread=0.6)
    assert (y[torch.cdist(x[y == 1], x).topk(11, largest=False).indices[:, 1:]] == 0).all(
        1
    ).sum() > 20
    assert len(new_rows(smote(x, y, guard=True, percent=100)).source.unique()) >= 27


def mixed_table():
    x, y = blobs((1500, 60), features=5)
    x[:, 0] = torch.randint(3, (len(y),), generator=seeded()) * 10
    x[:, 2] = torch.randint(4, (len(y),), generator=seeded(1))
    x[:, 4] = (x[:, 4] * 3).abs().round()
    return x, y


@pytest.mark.parametrize("dense_limit", [256, 0])
def test_categories_follow_smote_nc(dense_limit, monkeypatch):
    monkeypatch.setattr(columns, "_DENSE_CATEGORIES", dense_limit)
    x, y = mixed_table()
    new = new_rows(smote(x, y, categorical=[0, 2], generator=seeded()))
    numbers, codes = x[:, [1, 3, 4]].double(), x[:, [0, 2]]
    penalty = numbers[y == 1].std(0, correction=0).median() ** 2
    squares = torch.cdist(numbers, numbers) ** 2 + penalty * (codes[:, None] != codes).sum(2)
    squares.masked_fill_(y == 0, torch.inf).fill_diagonal_(torch.inf)
    near = squares.topk(5, largest=False).indices[new.source]
    assert (near == new.partner[:, None]).any(1).all()
    votes = (codes[near] == new.x[:, None, [0, 2]]).sum(1)
    assert torch.equal(votes, (codes[near] == codes[near].mode(1, True).values).sum(1))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (smote, {"gap": "feature"}),
        (adasyn, {}),
        (borderline_smote, {"kind": 2}),
        (random_oversample, {"noise": 2.0}),
    ],
)
def test_categories_and_counts_stay_valid(method, options):
    x, y = mixed_table()
    mask = np.array([True, False, True, False, False])
    new = new_rows(
        method(x, y, categorical=mask, count_columns=[-1], generator=seeded(), **options)
    )
    assert set(new.x[:, 0].tolist()) <= {0, 10, 20}
    assert set(new.x[:, 2].tolist()) <= {0, 1, 2, 3}
    assert torch.equal(new.x[:, 4], new.x[:, 4].round().abs())
    assert not torch.equal(new.x[:, 4], x[new.source, 4])
    assert new.x[:, 1].frac().all()


def test_a_table_of_categories_alone():
    x, y = mixed_table()
    result = smote(x[:, [0, 2]].long(), y, categorical=[0, 1], generator=seeded())
    assert result.x[:, 0].unique().tolist() == [0, 10, 20]


def test_bad_count_columns():
    x, y = mixed_table()
    with pytest.raises(ValueError, match="whole numbers from 0"):
        smote(x, y, count_columns=[1])
    with pytest.raises(ValueError, match=r"Columns \[2\] are in categorical and count_columns"):
        smote(x, y, count_columns=[2], categorical=[2])


@pytest.mark.parametrize("method", [smote, adasyn])
def test_a_sparse_table_too_large_to_make_dense(method):
    rng = np.random.default_rng(0)
    rows, width = 100_000, 500_000
    places = np.repeat(np.arange(rows), 3), rng.integers(100, size=3 * rows) * 5000
    x = scipy.sparse.csr_array((rng.integers(1, 99, 3 * rows) * 1.0, places), (rows, width))
    options = {"percent": 300, "count_columns": range(width // 2), "generator": seeded()}
    result = method(x, np.arange(rows) < 20, **options)
    assert result.x.shape == (rows + 60, width)
    fractional = result.x.indices()[1, result.x.values().frac() != 0]
    assert fractional.min() >= width // 2


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.bool_])
@pytest.mark.parametrize("method", [smote, random_oversample])
def test_sparse_word_counts_stay_whole(method, dtype):
    counts = np.random.default_rng(0).poisson(0.3, (200, 50)).astype(dtype)
    result = method(scipy.sparse.coo_matrix(counts), np.arange(200) < 20, generator=seeded())
    rows = torch.from_numpy(counts)
    expected = (
        rows[result.source]
        .double()
        .lerp(rows[result.partner].double(), result.gap[:, None].double())
    )
    assert result.x.dtype == rows.dtype
    assert (result.x.to_dense().double() - expected).abs().max() <= 0.5001


@pytest.mark.parametrize("method", [smote, adasyn, borderline_smote])
@pytest.mark.parametrize(
    ("order", "categorical"),
    [
        (range(7), [[1, 2, 3], [4, 5, 6]]),
        (range(7), [1, 2, 3, 4, 5, 6]),
        (range(7), [False, *[True] * 6]),
        ([1, 4, 2, 5, 3, 6, 0], [[0, 2, 4], [1, 3, -2]]),
    ],
)
def test_one_hot_columns_give_the_rows_that_their_codes_give(method, order, categorical):
    def one_hot(table):
        return torch.cat([table[:, :1], *torch.eye(3)[table[:, 1:].long().T]], 1)[:, list(order)]

    x, y = blobs([400, 60], features=1, spread=0.3)
    x = torch.cat([x, torch.randint(3, (460, 2), generator=torch.Generator().manual_seed(0))], 1)
    by_codes, by_levels = (
        method(rows, y, categorical=columns, generator=torch.Generator().manual_seed(0)).x
        for rows, columns in ((x, [1, 2]), (one_hot(x), categorical))
    )
    assert by_levels.equal(one_hot(by_codes))


def test_a_flag_that_excludes_the_next_categorys_first_level_stays_apart():
    x, y = blobs([400, 60], features=1)
    level = torch.arange(460) % 3
    x = torch.cat([x, ((level > 0) & (x[:, 0] > x.mean()))[:, None], torch.eye(3)[level]], 1)
    x[:, 0] *= 0  # so that neighbours are of all levels
    assert smote(x, y, k=30, categorical=[1, 2, 3, 4]).x[:, 2:].sum(1).eq(1).all()
