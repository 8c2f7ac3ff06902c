import numpy as np
import pandas as pd
import pytest
import torch
from imblearn.under_sampling import (
    EditedNearestNeighbours,
    RepeatedEditedNearestNeighbours,
    TomekLinks,
)
from sklearn.neighbors import NearestNeighbors

from imbtrain.functional import enn, smote, smote_enn, smote_tomek, tomek_links
from imbtrain.functional.neighbours import bounds, suspects
from tests.support import blobs, shared_file

KIND = {"majority": "mode", "all": "all"}
STRATEGY = {None: "auto", "all": "all"}
SIZES = [(90, 20), (3000, 100), (150, 2500), (1800, 90, 1400, 200)]


def kept_by(peer, x, y):
    peer.fit_resample(np.asarray(x, float), np.asarray(y))
    return sorted(peer.sample_indices_)


def removed_by(result, rows):
    return sorted(set(range(rows)) - set(result.source.tolist()))


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("vote", KIND)
@pytest.mark.parametrize(("k", "classes"), [(1, None), (3, None), (4, "all"), (9, "all")])
def test_enn_keeps_imbalanced_learns_rows(sizes, vote, k, classes):
    x, y = blobs(sizes, features=20, spread=0.35)
    peer = EditedNearestNeighbours(
        n_neighbors=k, kind_sel=KIND[vote], sampling_strategy=STRATEGY[classes]
    )
    result = enn(x, y, k=k, vote=vote, classes=classes, max_removed=1)
    assert result.source.tolist() == kept_by(peer, x, y)


@pytest.mark.parametrize("vote", KIND)
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (300, 1), (1e5, 1), (0, 1e30), (0, 1e-30)])
def test_the_early_exit_is_exact_on_awkward_data(vote, offset, scale, monkeypatch):
    monkeypatch.setattr(bounds, "TILE", 2**12)
    monkeypatch.setattr(suspects, "_FEW_PAIRS", 0)
    x, y = blobs((1200, 200), features=12, spread=0.3)
    x = (x + offset * (torch.arange(len(x)) % 2)[:, None]) * scale
    expected = kept_by(EditedNearestNeighbours(kind_sel=KIND[vote]), x, y)
    assert enn(x, y, vote=vote, max_removed=1).source.tolist() == expected


def test_the_early_exit_clears_nearly_every_row():
    x, y = blobs((20_000, 200), features=16, spread=0.3)
    assert len(suspects.find_suspects(x, y, [0], 3, "majority")) < 200


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("classes", [None, "all", [0]])
def test_tomek_links_keeps_imbalanced_learns_rows(sizes, classes):
    x, y = blobs(sizes, spread=0.3)
    expected = kept_by(TomekLinks(sampling_strategy=classes or "auto"), x, y)
    assert len(expected) < len(y)
    assert tomek_links(x, y, classes=classes).source.tolist() == expected


@pytest.mark.parametrize("name", ["oil_spill", "satimage"])
def test_real_data_keeps_imbalanced_learns_rows(name):
    table = pd.read_parquet(shared_file(f"{name}.parquet"))
    y = table.pop("target").to_numpy()
    # Jitter settles the ties between whole-number rows.
    x = table.to_numpy(float) + np.random.default_rng(0).normal(0, 1e-3, table.shape)
    assert enn(x, y).source.tolist() == kept_by(EditedNearestNeighbours(kind_sel="mode"), x, y)
    assert tomek_links(x, y).source.tolist() == kept_by(TomekLinks(), x, y)


@pytest.mark.parametrize(
    ("method", "peer"),
    [
        (smote_enn, EditedNearestNeighbours(kind_sel="mode", sampling_strategy="all")),
        (smote_tomek, TomekLinks(sampling_strategy="all")),
    ],
)
def test_cleaning_after_smote_keeps_imbalanced_learns_rows(method, peer):
    x, y = blobs((1500, 150), features=4, spread=0.3)
    grown = smote(x, y, k=4, generator=torch.Generator().manual_seed(0))
    result = method(x, y, k=4, generator=torch.Generator().manual_seed(0))
    kept = kept_by(peer, grown.x, grown.y)
    assert len(kept) < len(grown.y)
    assert all(torch.equal(ours, field[kept]) for ours, field in zip(result, grown, strict=True))


def with_codes(levels):
    """Three numbers, then two columns of codes. The rare class lacks half of the first's."""
    x, y = blobs((600, 80), features=3, spread=0.3)
    codes = torch.randint(levels, (len(y), 2), generator=torch.Generator().manual_seed(0))
    codes[y == 1, 0] //= 2
    return torch.cat([x, codes], 1).double(), y


def cleaned(method, x, y, **options):
    return method(x, y, categorical=[-2, -1], generator=torch.Generator().manual_seed(0), **options)


@pytest.mark.parametrize("method", [smote_enn, smote_tomek])
@pytest.mark.parametrize("levels", [6, 300])  # 300 make the one-hot columns sparse
@pytest.mark.parametrize("ratio", [1, 0.01])  # 0.01 adds no rows
@pytest.mark.parametrize("first", [0, 3])  # 3 leaves only codes, and so many ties
def test_renumbering_categories_changes_nothing(method, levels, ratio, first):
    x, y = with_codes(levels)
    x = x[:, first:]
    numbers = 7.0 * torch.randperm(levels, generator=torch.Generator().manual_seed(1))

    def renumbered(rows):
        return torch.cat([rows[:, :-2], numbers[rows[:, -2:].long()]], 1)

    before = cleaned(method, x, y, ratio=ratio)
    after = cleaned(method, renumbered(x), y, ratio=ratio)
    assert torch.equal(after.source, before.source)
    assert torch.equal(after.x, renumbered(before.x))


@pytest.mark.parametrize(
    ("method", "peer"),
    [
        (smote_enn, EditedNearestNeighbours(kind_sel="mode", sampling_strategy="all")),
        (smote_tomek, TomekLinks(sampling_strategy="all")),
    ],
)
def test_cleaning_measures_categories_as_smote_nc_does(method, peer):
    x, y = with_codes(6)
    grown = cleaned(smote, x, y)
    spread = np.median(x[y == 1, :3].numpy().std(0))
    one_hot = torch.nn.functional.one_hot(grown.x[:, 3:].long()).flatten(1).double()
    kept = kept_by(peer, torch.cat([grown.x[:, :3], one_hot * spread / 2**0.5], 1), grown.y)
    assert len(kept) < len(grown.y)
    result = cleaned(method, x, y)
    assert all(torch.equal(ours, field[kept]) for ours, field in zip(result, grown, strict=True))


def test_repeating_keeps_imbalanced_learns_rows():
    x, y = blobs((1500, 200), spread=0.6)
    result = enn(x, y, vote="all", repeat=True, max_removed=1)
    assert result.source.tolist() == kept_by(RepeatedEditedNearestNeighbours(), x, y)
    assert len(result.y) < len(enn(x, y, vote="all", max_removed=1).y)


def test_repeating_stops_at_the_ratio_or_the_cap():
    x, y = blobs((1000, 300), spread=0.3)
    assert (enn(x, y, vote="all", max_removed=1).y == 0).sum() > 400
    assert enn(x, y, vote="all", ratio=0.75, max_removed=1).y.bincount().tolist() == [400, 300]
    assert enn(x, y, vote="all", repeat=True, max_removed=0.57).y.bincount().tolist() == [430, 300]
    assert len(enn(x, y, vote="all", ratio=0.1).y) == 1300


def test_the_most_outvoted_rows_go_first():
    x, y = blobs((500, 400), spread=0.2)
    against = (y[NearestNeighbors(n_neighbors=7).fit(x).kneighbors()[1]] != y[:, None]).sum(1)
    result = enn(x, y, k=7, vote="all")
    assert result.y.bincount().tolist() == [250, 400]
    assert against[removed_by(result, 900)].min() >= against[result.source[result.y == 0]].max()


def test_neighbours_go_too_unless_their_class_is_spared():
    x, y = blobs((1000, 150), spread=0.5)
    near = NearestNeighbors(n_neighbors=3).fit(x).kneighbors()[1]
    outvoted = removed_by(enn(x, y), len(y))
    expected = set(outvoted) | {row for row in near[outvoted].ravel() if y[row] == 0}
    assert len(expected) > len(outvoted)
    assert removed_by(enn(x, y, drop_neighbours=True), len(y)) == sorted(expected)


def test_an_absent_class_is_refused():
    with pytest.raises(ValueError, match="classes names class 1, which has no rows"):
        enn(*blobs((20, 0, 5)), classes=[1])
