"""What every resampler promises."""

import inspect
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch

from imbtrain import functional as fn
from tests.support import blobs

pytestmark = pytest.mark.filterwarnings("ignore:With m=3, the shortlist")

EXPORTED = {name: getattr(fn, name) for name in fn.__all__ if name not in ("Resampled", "knn")}
RESAMPLERS = EXPORTED | {
    "noisy copies": partial(fn.random_oversample, noise=0.1),
    "smote by feature": partial(fn.smote, gap="feature"),
    "borderline 2": partial(fn.borderline_smote, kind=2),
    "borderline by distance": partial(fn.borderline_smote, max_distance=500.0),
    "near miss 2": partial(fn.near_miss, version=2),
    "near miss 3": partial(fn.near_miss, version=3),
    "farthest clusters": partial(
        fn.distance_undersample, keep="farthest", by="cluster", to="cluster"
    ),
    "repeated enn": partial(fn.enn, repeat=True, drop_neighbours=True, vote="all"),
}
CLEANERS = {"enn", "repeated enn", "tomek_links", "smote_enn", "smote_tomek"}
GROWERS = {"random_oversample", "smote", "borderline_smote", "adasyn", "noisy copies"}
GROWERS |= {"smote by feature", "borderline 2", "borderline by distance"}
SHRINKERS = RESAMPLERS.keys() - CLEANERS - GROWERS
SPARSE = CLEANERS | GROWERS | {"random_undersample", "cluster_undersample"}
SPARSE -= {"noisy copies", "smote by feature"}

every_resampler = pytest.mark.parametrize("name", RESAMPLERS)


def run(name, x, y, seed=0, **options):
    parameters = inspect.signature(RESAMPLERS[name]).parameters
    if seed is not None and "generator" in parameters:
        options["generator"] = torch.Generator().manual_seed(seed)
    return RESAMPLERS[name](x, y, **options)


def assert_traceable(name, result, x, y):
    real = result.partner < 0
    assert len({len(field) for field in result}) == 1
    assert real[: real.sum()].all()
    assert (result.source[real].diff() > 0).all()
    assert torch.equal(result.y, y[result.source])
    assert torch.equal(result.x[real], x[result.source[real]])
    assert not result.gap[real].any()
    assert ((result.gap >= 0) & (result.gap < 1)).all()
    if name != "noisy copies":
        gap = result.gap.reshape(result.gap.shape + (1,) * (x.ndim - result.gap.ndim))
        start, end = x[result.source].double(), x[result.partner].double()
        slack = 1e-5 if x.dtype in (torch.float32, torch.float64) else 0.501
        assert (result.x.double() - start - gap * (end - start)).abs().max() <= slack


@every_resampler
@pytest.mark.parametrize("sizes", [(300, 30), (25, 900), (200, 0, 20, 60)])
def test_rows_trace_back_to_the_input(name, sizes, device):
    x, y = (part.to(device) for part in blobs(sizes, spread=0.5))
    before = x.clone(), y.clone()
    result = run(name, x, y)
    assert_traceable(name, fn.Resampled(*(field.cpu() for field in result)), x.cpu(), y.cpu())
    assert all(field.device == x.device for field in result)
    assert not torch.equal(result.source.cpu(), torch.arange(len(x)))
    assert torch.equal(x, before[0])
    assert torch.equal(y, before[1])


@every_resampler
@pytest.mark.parametrize("shape", [(), (2, 3, 2)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8, torch.int64])
def test_type_and_trailing_shape_are_kept(name, shape, dtype):
    x, y = blobs((150, 20), features=int(np.prod(shape)), spread=0.3)
    x = (x * 10 + 60).to(dtype).view(-1, *shape)
    result = run(name, x, y)
    assert (result.x.dtype, result.x.shape[1:]) == (dtype, shape)
    assert_traceable(name, result, x, y)


@every_resampler
def test_arrays_lists_and_views_give_the_same_result(name):
    x, y = blobs((150, 20), spread=0.5)
    expected = run(name, x, y)
    frozen = np.asfortranarray(x.numpy())
    frozen.flags.writeable = False
    for other in [(frozen, y.tolist()), (x.repeat_interleave(2, 1)[:, ::2], y.bool().numpy())]:
        assert all(map(torch.equal, run(name, *other), expected))


@every_resampler
def test_a_generator_of_its_own_leaves_the_global_ones_alone(name):
    x, y = blobs((900, 30), spread=0.5)
    before = torch.get_rng_state(), np.random.get_state()[1:3]  # noqa: NPY002
    run(name, x, y)
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state()[1:3], before[1])  # noqa: NPY002


@pytest.mark.parametrize("name", sorted(GROWERS | {"random_undersample", "cluster_undersample"}))
def test_another_seed_gives_another_draw(name):
    x, y = blobs((150, 20), spread=0.5)
    assert not torch.equal(run(name, x, y, seed=0).x, run(name, x, y, seed=1).x)
    torch.manual_seed(0)
    first, second = (run(name, x, y, seed=None).x for _ in range(2))
    torch.manual_seed(0)
    assert run(name, x, y, seed=None).x.equal(first)
    assert not first.equal(second)


@pytest.mark.parametrize("name", sorted(GROWERS))
@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        ({}, [300, 300, 300]),
        ({"ratio": 0.07}, [300, 21, 50]),
        ({"ratio": 0.01}, [300, 20, 50]),
        ({"percent": 30}, [300, 26, 65]),
        ({"percent": 200}, [300, 60, 150]),
        ({"counts": {0: 301, 1: 77}}, [301, 77, 50]),
    ],
)
def test_oversampled_totals_are_exact(name, amount, expected):
    assert run(name, *blobs((300, 20, 50), spread=0.5), **amount).y.bincount().tolist() == expected


@pytest.mark.parametrize("name", sorted(SHRINKERS))
@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        ({}, [20, 20, 20]),
        ({"ratio": 0.07}, [285, 20, 50]),
        ({"ratio": 0.01}, [300, 20, 50]),
        ({"counts": {0: 299, 1: 19, 2: 0}}, [299, 19, 0]),
    ],
)
def test_undersampled_totals_are_exact(name, amount, expected):
    result = run(name, *blobs((300, 20, 50), spread=0.5), **amount)
    assert result.y.bincount(minlength=3).tolist() == expected


@every_resampler
@pytest.mark.parametrize("sizes", [(60, 1), (60, 2), (60, 5, 1), (2, 1)])
def test_tiny_classes_work(name, sizes):
    x, y = blobs(sizes, spread=0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_traceable(name, run(name, x, y), x, y)
    small = [warning for warning in caught if "of a class" in str(warning.message)]
    assert len(small) == ("smote" in name or "borderline" in name or name == "adasyn")


@every_resampler
@pytest.mark.filterwarnings("ignore")
def test_identical_rows_work(name):
    y = blobs((900, 30))[1]
    x = torch.ones(len(y), 20)
    assert_traceable(name, run(name, x, y), x, y)


@every_resampler
def test_gradients_reach_both_parents(name):
    x, y = blobs((150, 20), spread=0.5)
    result = run(name, x.requires_grad_(), y)
    result.x.sum().backward()
    gap = result.gap.view(len(result.x), -1).expand_as(result.x)
    expected = torch.zeros_like(x).index_add(0, result.source, 1 - gap)
    torch.testing.assert_close(x.grad, expected.index_add(0, result.partner.clamp(min=0), gap))


@every_resampler
def test_sparse_input_matches_dense_or_is_refused(name):
    x, y = blobs((150, 20), features=40, spread=0.3)
    x = x.relu()
    for table in (scipy.sparse.csr_matrix(x.numpy()), x.to_sparse()):
        if name not in SPARSE:
            with pytest.raises(TypeError, match="sparse"):
                run(name, table, y)
            continue
        result, expected = run(name, table, y), run(name, x, y)
        assert result.x.is_sparse
        torch.testing.assert_close(result._replace(x=result.x.to_dense()), expected)


def test_gradients_flow_through_sparse_rows():
    x, y = blobs((150, 20))
    run("smote", x.requires_grad_().to_sparse(), y).x.sum().backward()
    expected = torch.autograd.grad(run("smote", x, y).x.sum(), x)[0]
    torch.testing.assert_close(x.grad, expected)


def test_a_large_result_can_be_saved_and_shared(tmp_path):
    result = run("smote", *blobs((5000, 20), features=128))
    torch.save(tuple(result), tmp_path / "rows.pt")
    assert torch.equal(torch.load(tmp_path / "rows.pt")[0], result.x.share_memory_())


@every_resampler
def test_bad_data_is_refused(name):
    x, y = blobs((50, 10))
    for value in (torch.nan, torch.inf):
        with pytest.raises(ValueError, match="x has NaN or infinity in row 7"):
            run(name, x.index_fill(0, torch.tensor([7]), value), y)
    with pytest.raises(ValueError, match="y has 59 entries for 60 rows"):
        run(name, x, y[1:])
    with pytest.raises(ValueError, match="only class 0"):
        run(name, x, y * 0)
    with pytest.raises(ValueError, match="no rows"):
        run(name, x[:0], y[:0])
    with pytest.raises(TypeError, match="y holds values"):
        run(name, x, ["a", "b"] * 30)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smote", {"k": 0}),
        ("smote", {"gap": "column"}),
        ("smote", {"ratio": 2}),
        ("smote", {"categorical": [6]}),
        ("smote", {"count_columns": ["age"]}),
        ("adasyn", {"k": 2.5}),
        ("random_oversample", {"noise": -1}),
        ("random_oversample", {"noise": None}),
        ("borderline_smote", {"kind": 3}),
        ("borderline_smote", {"m": 0}),
        ("borderline_smote", {"max_distance": 0}),
        ("near_miss", {"version": 4}),
        ("cluster_undersample", {"clusters": 0}),
        ("distance_undersample", {"keep": "middle"}),
        ("distance_undersample", {"by": "column"}),
        ("enn", {"vote": "mode"}),
        ("enn", {"max_removed": 50}),
        ("enn", {"max_removed": None}),
        ("enn", {"classes": "majority"}),
        ("tomek_links", {"classes": 1}),
        ("smote_enn", {"enn_k": 0}),
    ],
)
def test_bad_options_are_named_with_their_value(name, options):
    ((key, value),) = options.items()
    with pytest.raises((TypeError, ValueError)) as caught:
        run(name, *blobs((50, 10)), **options)
    assert f"{key}={value!r}" in str(caught.value)


@pytest.mark.parametrize("second", sorted(GROWERS))
@pytest.mark.parametrize("first", [*sorted(SHRINKERS), "enn", "tomek_links"])
@pytest.mark.filterwarnings("ignore:No row of classes")
def test_chains_point_into_the_first_input(first, second):
    x, y = blobs((200, 20), spread=0.5)
    cut = run(first, x, y, **({"ratio": 0.25} if first in SHRINKERS else {}))
    result = cut.then(partial(run, second))
    assert_traceable(second, result, x, y)
    assert result.y.bincount().tolist() == [int((cut.y == 0).sum())] * 2


def test_oversampling_twice_is_refused():
    with pytest.raises(ValueError, match="Oversample once"):
        fn.smote(*blobs((50, 10)), ratio=0.5).then(fn.smote)
