"""knn against a float64 brute-force search."""

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist

from imbtrain.functional import knn
from imbtrain.functional.neighbours import bounds, exact
from imbtrain.functional.tensors import memory


def assert_exact(query, reference, k, scale=1.0):
    distances, indices = knn(query, reference, k)
    dense = [
        (table.toarray() if scipy.sparse.issparse(table) else np.asarray(table)).astype(float)
        for table in (query, query if reference is None else reference)
    ]
    truth = cdist(dense[0] / scale, dense[1] / scale)
    if reference is None:
        np.fill_diagonal(truth, np.inf)
    expected = np.sort(truth)[:, :k]
    np.testing.assert_allclose(np.take_along_axis(truth, indices.numpy(), 1), expected, rtol=1e-9)
    np.testing.assert_allclose(distances.double() / scale, expected, rtol=1e-6)
    assert (indices.sort().values.diff() > 0).all()


AWKWARD = {
    "gaussian": lambda x, rng: x,
    "far from the origin": lambda x, rng: x + 1e4,
    "tight, distant clusters": lambda x, rng: x * 1e-3 + 1e3 * rng.integers(3, size=(len(x), 1)),
    "two clusters 1e12 apart": lambda x, rng: x + 1e12 * rng.integers(2, size=(len(x), 1)),
    "unequal columns": lambda x, rng: x * np.logspace(-6, 6, x.shape[1]),
    "heavy tails": lambda x, rng: x / rng.standard_normal((len(x), 1)) ** 3,
    "one huge row": lambda x, rng: np.vstack([x[1:], np.full(x.shape[1], 1e30)]),
    "tiny": lambda x, rng: x * 1e-25,
    "ties": lambda x, rng: (x > 1).astype(float),
    "mostly copies": lambda x, rng: x * (rng.random((len(x), 1)) < 0.3),
    "all the same": lambda x, rng: x * 0 + 7,
    "sorted": lambda x, rng: x.cumsum(0),
    "nearly equidistant": lambda x, rng: np.eye(x.shape[1])[x.argmax(1)] + x * 1e-7,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "features"), [(30, 5), (200, 20), (700, 2), (777, 12), (901, 70)])
@pytest.mark.parametrize("kind", AWKWARD)
def test_equals_brute_force(kind, rows, features, dtype):
    rng = np.random.default_rng(0)
    x = AWKWARD[kind](rng.standard_normal((rows, features)), rng).astype(dtype)
    assert_exact(x, None, 5)


@pytest.mark.parametrize("seed", range(25))
def test_any_shapes_over_many_tiles(seed, monkeypatch):
    monkeypatch.setattr(bounds, "TILE", 2**14)
    rng = np.random.default_rng(seed)
    queries, rows = rng.permutation([rng.integers(1, 300), rng.integers(300, 3000)])
    x = rng.standard_normal((queries + rows, rng.integers(11, 90)))
    x = rng.permutation(list(AWKWARD.values()))[0](x, rng).astype(np.float32)
    assert_exact(x[:queries], x[queries:], min(rows, rng.choice([1, 3, 20, 600])))


@st.composite
def awkward_rows(draw):
    """Copies of a few rows on a grid, so that distances tie, in clusters that lie far apart."""
    rows = draw(st.integers(2, 40) | st.integers(300, 900))  # large tables take other searches
    features = draw(st.sampled_from([1, 2, 5, 12, 40]))
    distinct = draw(arrays(np.int8, (draw(st.integers(1, 30)), features)))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    x = rng.choice(distinct, rows).astype(float)
    x += rng.integers(draw(st.sampled_from([1, 2, 100])), size=x.shape)
    x += draw(st.sampled_from([0, 1e-9, 1e-3])) * rng.standard_normal(x.shape)
    x += draw(st.sampled_from([0, 1e3, -1e7, 1e12])) * rng.integers(
        draw(st.integers(0, 2)), 3, (rows, 1)
    )
    x *= draw(st.sampled_from([1, 0.1, 1e-20, 1e20]))
    return x.astype(draw(st.sampled_from([np.float32, np.float64])))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(awkward_rows(), st.data())
def test_generated_ties_copies_and_offsets(x, data):
    queries = data.draw(st.none() | st.integers(1, len(x) - 1), label="queries")
    k = data.draw(st.integers(1, min(len(x) - (queries or 1), 40)), label="k")
    layout = data.draw(st.sampled_from([np.asarray, np.asarray, scipy.sparse.csr_array]))
    assert_exact(layout(x[:queries]), queries and layout(x[queries:]), k)


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e300])
@pytest.mark.parametrize("features", [3, 20])
def test_squares_beyond_float64(scale, features):
    x = np.random.default_rng(0).standard_normal((400, features))
    assert_exact(x * scale, None, 3, scale)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, np.float16])
def test_other_types(dtype):
    assert_exact(np.random.default_rng(0).integers(0, 200, (400, 20)).astype(dtype), None, 3)


def test_integers_that_float32_would_round():
    x = np.random.default_rng(0).integers(0, 50, (400, 20)) + 2**40
    assert_exact(x, None, 3)


def test_mixed_types():
    x = np.random.default_rng(0).standard_normal((900, 20))
    assert_exact(x[:300].astype(np.float32), x[300:], 3)


@pytest.mark.parametrize("kind", ["gaussian", "ties", "unequal columns", "mostly copies"])
def test_sparse_rows(kind):
    rng = np.random.default_rng(0)
    x = AWKWARD[kind](rng.standard_normal((400, 300)), rng) * (rng.random((400, 300)) < 0.03)
    assert_exact(scipy.sparse.csr_array(x), None, 4)
    assert_exact(x[:50], scipy.sparse.csc_matrix(x), 4)


@pytest.mark.parametrize("features", [8, 100, 2000])
@pytest.mark.parametrize("kind", ["gaussian", "tight, distant clusters", "heavy tails", "tiny"])
def test_the_distance_bounds_hold(kind, features):
    rng = np.random.default_rng(0)
    x = AWKWARD[kind](np.abs(rng.standard_normal((300, features))), rng).astype(np.float32)
    bounded = bounds.DistanceBounds(torch.from_numpy(x))
    assert bounded.holds_for(bounded.rows)
    estimates = bounds.estimate(bounded.rows, bounded.rows)
    truth = torch.from_numpy(cdist(x, x, "sqeuclidean"))
    slack = bounded.slack(bounded.rows)
    assert (bounded.at_least(estimates, slack) <= truth).all()
    assert (bounded.at_most(estimates, slack) >= truth).all()


def test_reduced_precision_settings_do_not_change_the_result(device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1500, 64, generator=generator) + 20 * torch.arange(1500)[:, None].remainder(3)
    expected = knn(x.double())[1]
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            distances, indices = knn(x.to(device))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert distances.dtype == torch.float32
    assert torch.equal(indices.cpu(), expected)


def test_products_that_round_their_inputs_are_noticed(monkeypatch):
    full = bounds.estimate
    monkeypatch.setattr(bounds, "estimate", lambda *sides: full(*(s.half().float() for s in sides)))
    x = np.random.default_rng(0).standard_normal((600, 20)) + 30 * (np.arange(600) % 3)[:, None]
    assert_exact(x.astype(np.float32), None, 5)


def test_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert_exact(np.random.default_rng(0).standard_normal((600, 20), np.float32), None, 5)


def test_a_tree_is_chosen_by_the_dimensions_that_rows_span():
    generator = torch.Generator().manual_seed(0)
    cloud = torch.randn(8000, 14, generator=generator)
    sheet = cloud[:, :2] @ torch.randn(2, 14, generator=generator)
    assert exact.suits_tree(sheet, sheet, rival=5)
    assert not exact.suits_tree(cloud, cloud, rival=5)


def test_trailing_shapes_and_no_queries():
    images = torch.randn(40, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    assert torch.equal(knn(images)[1], knn(images.flatten(1))[1])
    assert knn(images[:0], images, 2)[1].shape == (0, 2)


def test_long_searches_show_progress_on_a_terminal(monkeypatch, capsys):
    x = torch.randn(600, 20)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    knn(x)
    assert not capsys.readouterr().err
    monkeypatch.setattr(memory, "_LONG_JOB", 1)
    knn(x)
    assert "Finding neighbours" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(5, 2), None, 5), ValueError, "k=5 is more than the 4 rows"),
        ((torch.zeros(5, 2), None, 0), ValueError, "k=0"),
        ((torch.zeros(5, 2), None, 1.5), TypeError, "k=1.5"),
        ((torch.zeros(5, 2), torch.zeros(9, 3), 1), ValueError, r"reference is \(9, 3\)"),
        ((torch.zeros(5, 0), None, 1), ValueError, r"query has shape \(5, 0\)"),
        (([[0.0]], [[1.0], [np.nan]], 1), ValueError, "reference has NaN or infinity in row 1"),
        ((scipy.sparse.csr_array([[0, 1], [0, 0], [np.inf, 0]]), None, 1), ValueError, "row 2"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        knn(*arguments)
