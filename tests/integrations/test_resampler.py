"""Resampler keeps what it is given, and imbalanced-learn accepts it as a sampler."""

import datetime
import inspect
import pickle
import runpy
import sys
from collections import Counter
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
import torch
from imblearn import under_sampling
from imblearn.pipeline import Pipeline
from imblearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    estimator_checks_generator,
)
from polars.testing import assert_frame_equal as assert_polars_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.preprocessing import OneHotEncoder

from imbtrain import Resampler
from imbtrain import functional as fn

METHODS = [getattr(fn, name) for name in fn.__all__ if name not in ("Resampled", "knn")]
DISTANCE_ONLY = [
    fn.enn,
    fn.tomek_links,
    fn.near_miss,
    fn.cluster_undersample,
    fn.distance_undersample,
]
N = 240
CODES = (np.arange(N) % 6 == 0).astype(int)
NAMES = np.array(["fine", "fraud"])[CODES]
X = np.random.default_rng(0).normal(size=(N, 3)) + CODES[:, None]

pytestmark = pytest.mark.filterwarnings("ignore:No row of classes")


def each(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.__name__)


def resample(method, x, y=NAMES, **options):
    return Resampler(method, **{"seed": 0, **options}).fit_resample(x, y)


def numbers(**more):
    return pd.DataFrame(X, columns=["a", "b", "c"]).assign(**more)


@pytest.fixture
def dirty():
    rng = np.random.default_rng(1)
    small, days = rng.integers(9, size=N), pd.to_timedelta(rng.integers(900, size=N), "D")
    start = pd.Timestamp("2020-01-01")
    frame = pd.DataFrame(
        {
            "score": X[:, 0] + CODES,
            "single": X[:, 1].astype("float32"),
            "small": small.astype("uint8"),
            "nullable": pd.array(small, "Int16"),
            "big": 2**63 - 1 - small,
            "flag": rng.random(N) < 0.5,
            "maybe": pd.array(rng.choice([True, False, None], N), "boolean"),
            "text": pd.array(rng.choice(["x", "y", None], N), "string"),
            "mixed": pd.Series(rng.choice(np.array(["x", 3, None], object), N), dtype=object),
            "size": pd.Categorical(rng.choice(["s", "l"], N), ["s", "m", "l"], ordered=True),
            "when": (start + days).tz_localize("UTC").tz_convert("Asia/Tokyo").as_unit("ns"),
            "day": (start + days).date,
            "wait": pd.to_timedelta(small, "s"),
            "price": [Decimal(int(cents)) / 100 for cents in small],
            "sparse": pd.arrays.SparseArray(np.where(small > 6, X[:, 2], 0), fill_value=0),
            "arrow": pd.array(small, "int32[pyarrow]"),
        }
    )
    return frame.set_axis([f"row {i}" for i in range(N)]).rename_axis(columns="field")


@each(METHODS)
def test_imbalanced_learns_checks(method):
    # No check is excused. Two of them assert only on imbalanced-learn's own base classes, so the
    # class sizes are tested below.
    sampler = Resampler(method, seed=0)
    checks = list(estimator_checks_generator(sampler))
    for estimator, check in checks:
        check(estimator)
    check_dataframe_column_names_consistency("Resampler", sampler)
    ran = {check.func.__name__.removeprefix("check_samplers_") for _, check in checks}
    assert {"pandas", "pandas_sparse", "string"} <= ran
    assert ("nan" in ran) == method.__name__.startswith("random")
    assert ("sparse" in ran) == (method not in (fn.near_miss, fn.distance_undersample))


def test_the_parameters_are_those_of_all_the_functions():
    keywords = {
        name
        for method in METHODS
        for name, parameter in inspect.signature(method).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    parameters = Resampler(fn.smote).get_params()
    assert parameters.keys() - {"method", "seed"} == keywords - {"generator"}
    assert [name for name in parameters if f" {name}: " not in Resampler.__doc__] == []
    distinct = {name: object() for name in parameters}
    assert Resampler(**distinct).get_params() == distinct


@each(METHODS)
def test_a_float_array_gives_what_the_function_gives(method):
    x, is_random = X.astype("float32"), method not in (fn.enn, fn.tomek_links, fn.near_miss)
    expected = method(
        x, CODES, **{"generator": torch.Generator().manual_seed(3)} if is_random else {}
    )
    sampler = Resampler(method, seed=3)
    rows, labels = sampler.fit_resample(x, NAMES)
    np.testing.assert_array_equal(rows, expected.x.numpy(), strict=True)
    np.testing.assert_array_equal(labels == "fraud", expected.y)
    np.testing.assert_array_equal(sampler.sample_indices_, expected.source)
    assert sampler.sampling_strategy_ == Counter(labels)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Resampler(fn.tomek_links), under_sampling.TomekLinks()),
        (Resampler(fn.enn, vote="all", max_removed=1), under_sampling.EditedNearestNeighbours()),
        (Resampler(fn.near_miss, version=2), under_sampling.NearMiss(version=2)),
        (
            Resampler(fn.near_miss, counts={"fine": 70}),
            under_sampling.NearMiss(sampling_strategy={"fine": 70}),
        ),
        (
            Resampler(fn.tomek_links, classes=["fraud"]),
            under_sampling.TomekLinks(sampling_strategy=["fraud"]),
        ),
    ],
)
def test_it_keeps_the_rows_that_imbalanced_learn_keeps(ours, theirs):
    rows, _ = ours.fit_resample(numbers(), NAMES)
    theirs.fit_resample(numbers(), NAMES)
    assert len(rows) < N
    assert rows.index.tolist() == sorted(theirs.sample_indices_)


@each(METHODS)
def test_a_frame_keeps_its_types_and_real_rows(method, dirty):
    y, before = pd.Series(NAMES, dirty.index, "category", "verdict"), dirty.copy()
    sampler = Resampler(method, seed=0)
    rows, labels = sampler.fit_resample(dirty, y)
    pd.testing.assert_frame_equal(dirty, before)
    source = sampler.sample_indices_
    expected, expected_labels = dirty.iloc[source], y.iloc[source]
    if len(source) > len(set(source)):
        expected = expected.reset_index(drop=True)
        expected_labels = expected_labels.reset_index(drop=True)
    real = np.append(np.diff(source) > 0, False).argmin() + 1
    pd.testing.assert_frame_equal(rows[:real], expected[:real], check_exact=True)
    pd.testing.assert_series_equal(labels, expected_labels)


@pytest.mark.parametrize(
    "sampler",
    [
        Resampler(fn.smote, seed=0),
        Resampler(fn.smote, gap="feature", seed=0),
        Resampler(fn.random_oversample, noise=3.0, seed=0),
    ],
)
def test_new_rows_hold_valid_values(sampler, dirty):
    new = sampler.fit_resample(dirty, NAMES)[0][N:]
    for name in ["flag", "maybe", "text", "mixed", "size"]:
        assert set(map(repr, new[name])) == set(map(repr, dirty[name]))
    for name in ["small", "nullable", "big", "when", "day", "wait", "price", "arrow"]:
        assert new[name].between(dirty[name].min(), dirty[name].max()).all(), name
    for name in ["score", "when", "day"]:
        assert not new[name].isin(dirty[name]).all()
    assert (new["when"].dt.hour == 9).all()
    assert {type(day) for day in new["day"]} == {datetime.date}
    assert {type(price) for price in new["price"]} == {Decimal}


def test_new_rows_in_a_frame_are_the_functions():
    codes, whole = np.arange(N) % 5, np.arange(N) % 7
    frame = numbers(whole=whole, shop=np.array(list("edcba"))[codes])
    generator = torch.Generator().manual_seed(0)
    expected = fn.smote(np.c_[X, whole, codes], CODES, categorical=[4], generator=generator).x
    rows, _ = resample(fn.smote, frame)
    np.testing.assert_array_equal(rows[["a", "b", "c"]], expected[:, :3])
    np.testing.assert_array_equal(rows["whole"], expected[:, 3].round())
    assert rows["shop"].tolist() == ["edcba"[int(code)] for code in expected[:, 4]]


def test_times_are_blended_and_weigh_as_one_column_in_any_unit():
    days = np.random.default_rng(0).integers(-90_000, 90_000, size=N)
    scale = np.median(X.std(0)) / days.std()
    expected, _ = resample(fn.smote, np.c_[X, days * scale])
    for unit in ["s", "ns"]:
        rows, _ = resample(fn.smote, numbers(when=pd.to_datetime(days, unit="D").as_unit(unit)))
        np.testing.assert_allclose(rows[["a", "b", "c"]], expected[:, :3])
        new_days = (rows["when"] - pd.Timestamp(0)).dt.days
        np.testing.assert_allclose(new_days, expected[:, 3] / scale, atol=0.5)


@each([fn.smote, fn.enn, fn.random_oversample])
def test_polars(method, dirty):
    frame = pl.from_pandas(dirty.drop(columns=["mixed", "sparse"])).with_columns(
        pl.col("size").cast(pl.String).cast(pl.Enum(["s", "m", "l"])),
        shop=pl.col("text").cast(pl.Categorical),
        clock=pl.time(pl.col("small")),
    )
    sampler = Resampler(method, seed=0)
    rows, labels = sampler.fit_resample(frame, pl.Series("verdict", NAMES))
    assert rows.schema == frame.schema
    assert len(rows) != N
    assert_polars_equal(rows[:N], frame[sampler.sample_indices_[:N]], check_exact=True)
    assert (labels.name, labels.to_list()) == ("verdict", NAMES[sampler.sample_indices_].tolist())


@pytest.mark.parametrize("as_list", [False, True])
def test_objects_are_read_column_by_column(as_list):
    x = numbers(whole=np.arange(N) + 2**60, shop=["x", "y"] * (N // 2)).to_numpy(object)
    x[0, -1] = None
    rows, _ = resample(fn.smote, x.tolist() if as_list else x)
    assert isinstance(rows, list if as_list else np.ndarray)
    rows = np.array(rows, object)
    assert rows[:N].tolist() == x.tolist()
    assert {tuple(map(type, row)) for row in rows[N:]} == {(float, float, float, int, str)}
    assert not set(rows[N:, 0]) & set(x[:, 0])


@pytest.mark.parametrize("kind", [scipy.sparse.csc_matrix, scipy.sparse.coo_array])
@each([fn.smote, fn.random_undersample])
def test_sparse_rows_keep_their_class_and_type(kind, method):
    x = ((X + 1) * 3000).clip(0).astype("uint16")  # fine enough that no distances tie
    rows, _ = resample(method, kind(x))
    assert type(rows) is kind
    np.testing.assert_array_equal(rows.toarray(), resample(method, x)[0], strict=True)


@pytest.mark.parametrize("dtype", [bool, int, float])
@pytest.mark.parametrize("gap", ["row", "feature"])
def test_dummies_stay_one_hot(dtype, gap):
    rng = np.random.default_rng(0)
    frame = numbers(p=rng.choice(list("wxyz"), N), q=rng.choice(list("xyz"), N))
    rows, _ = resample(fn.smote, pd.get_dummies(frame, dtype=dtype), gap=gap)
    for prefix in ["p_", "q_"]:
        group = rows.filter(like=prefix)
        assert (group.sum(axis=1) == 1).all()
        assert (group.max(axis=1) == 1).all()


@pytest.mark.parametrize("categorical", [["zip"], [3], [-2], np.arange(5) == 3])
def test_columns_go_by_name_position_or_mask(categorical):
    frame = numbers(zip=np.arange(N) % 5 * 100, visits=np.arange(N) % 7 * 1.0)
    rows, _ = resample(fn.smote, frame, categorical=categorical, count_columns=["visits"], k=30)
    assert set(rows["zip"]) == set(frame["zip"])
    assert set(rows["visits"]) == set(frame["visits"])


def test_a_gap_in_an_arrays_category_is_a_level():
    rows, _ = resample(fn.smote, np.c_[X, np.where(CODES, np.nan, 4)], categorical=[3])
    assert np.isnan(rows[N:, 3]).all()


@each(DISTANCE_ONLY)
def test_levels_are_equally_far_apart(method):
    codes = np.random.default_rng(0).integers(5, size=N)
    spread = np.median([X[label == CODES].std(0) for label in (0, 1)])
    expected = Resampler(method, seed=0).fit(np.c_[X, np.eye(5)[codes] * spread / 2**0.5], NAMES)
    rows, _ = resample(method, numbers(shop=codes.astype(str)))
    assert rows.index.tolist() == expected.sample_indices_.tolist()
    declared = Resampler(method, categorical=[3], seed=0).fit(np.c_[X, codes], NAMES)
    assert declared.sample_indices_.tolist() == expected.sample_indices_.tolist()


@each([*DISTANCE_ONLY, fn.smote])
def test_an_id_column_changes_nothing(method):
    frame, y = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 2))), np.arange(900) < 300
    with_ids = frame.join(pd.Series([f"id {i}" for i in range(900)], name=2))
    rows, expected = resample(method, with_ids, y)[0], resample(method, frame, y)[0]
    np.testing.assert_allclose(rows[[0, 1]], expected)


def test_the_width_does_not_grow_with_the_levels():
    def spy(x, y):
        assert x.shape == (2000, 2 + 100)
        return fn.random_undersample(x, y)

    resample(
        spy, pd.DataFrame({"customer": [f"c{i // 2}" for i in range(2000)]}), np.arange(2000) < 9
    )


@each([fn.random_oversample, fn.random_undersample])
@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_the_random_methods_take_any_column(method, kind):
    frame = kind(
        {"tags": [[i] * (i % 3) for i in range(N)], "gaps": [1.0, None, np.inf] * (N // 3)}
    )
    sampler = Resampler(partial(method, ratio=0.5))
    rows, labels = sampler.fit_resample(frame, NAMES)
    assert rows["tags"].to_list() == [[i] * (i % 3) for i in sampler.sample_indices_]
    assert (labels == "fine").sum() == 2 * (labels == "fraud").sum()


@pytest.mark.parametrize(
    ("y", "rare"),
    [
        (NAMES.tolist(), "fraud"),
        (CODES.astype(bool), True),
        (CODES * 2.0 - 1, 1),
        (CODES[:, None] * -(2**60), -(2**60)),
        (pd.Series(CODES + 7, dtype="Int8", name="y"), 8),
        (pd.Series(pd.Categorical(NAMES, ["fraud", "unused", "fine"])), "fraud"),
        (pd.DataFrame({"y": NAMES}), "fraud"),
        (pd.get_dummies(NAMES), "fraud"),
        (np.eye(2, dtype="float32")[CODES], 1),
        (pl.DataFrame({"y": NAMES}), "fraud"),
    ],
)
def test_labels_keep_their_container_and_names(y, rare):
    _, labels = resample(fn.smote, X, y, counts={rare: 50})
    assert type(labels) is type(y)
    assert repr(getattr(labels, "dtypes", None)) == repr(getattr(y, "dtypes", None))
    expected = np.asarray(y)[[*range(N), *[0] * 10]]
    np.testing.assert_array_equal(np.asarray(labels), expected, strict=True)


def halve_then_smote(x, y, *, k=5):
    return fn.random_undersample(x, y, ratio=0.4).then(fn.smote, k=k)


def test_your_own_function_is_seeded_and_its_new_rows_take_their_sources_categories():
    frame, state = numbers(shop=list("vwxyz") * (N // 5)), torch.get_rng_state()
    sampler = Resampler(halve_then_smote, k=2, seed=0)
    rows, labels = sampler.fit_resample(frame, NAMES)
    assert Counter(labels) == {"fine": 100, "fraud": 100}
    assert rows["shop"].tolist() == frame["shop"][sampler.sample_indices_].tolist()
    assert (~rows["a"].isin(frame["a"])).sum() == 60
    assert rows.equals(sampler.fit_resample(frame, NAMES)[0])
    assert torch.equal(state, torch.get_rng_state())


def test_a_partials_keywords_go_by_name_and_give_way():
    method = partial(fn.smote, counts={"fraud": 50}, k=1)
    expected, _ = resample(fn.smote, X, counts={"fraud": 50}, k=3)
    np.testing.assert_array_equal(resample(method, X, k=3)[0], expected)


def test_without_a_seed_torch_decides():
    torch.manual_seed(0)
    first, second = (resample(fn.smote, X, seed=None)[0] for _ in range(2))
    torch.manual_seed(0)
    assert np.array_equal(first, resample(fn.smote, X, seed=None)[0])
    assert not np.array_equal(first, second)


def test_clones_and_pickles_draw_the_same():
    sampler = Resampler(partial(fn.adasyn, k=3), ratio=0.5, seed=1)
    expected, _ = sampler.fit_resample(X, NAMES)
    for copy in [clone(sampler), pickle.loads(pickle.dumps(sampler))]:
        np.testing.assert_array_equal(copy.fit_resample(X, NAMES)[0], expected)


@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_is_cross_validated_and_searched(dirty, routing):
    encode = make_column_transformer(
        (OneHotEncoder(), ["size", "flag"]), ("passthrough", ["single"])
    )
    steps = [("resampler", Resampler(fn.smote, seed=0)), ("encode", encode)]
    pipeline, y = Pipeline([*steps, ("model", LogisticRegression())]), pd.Series(NAMES, dirty.index)
    grid = [
        {"resampler__ratio": [0.2, 1.0], "resampler__k": [3]},
        {"resampler__method": [fn.random_undersample, fn.tomek_links]},
    ]
    options = {"scoring": "balanced_accuracy", "cv": 2, "error_score": "raise"}
    with sklearn.config_context(enable_metadata_routing=routing):
        score = cross_val_score(pipeline, dirty, y, **options).mean()
        search = GridSearchCV(pipeline, grid, **options).fit(dirty, y)
    untouched, balanced, cut, _ = search.cv_results_["mean_test_score"]
    assert min(score, balanced, cut) > untouched + 0.03
    assert set(search.predict(dirty)) == {"fine", "fraud"}


def test_it_does_not_import_imbalanced_learn(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "imblearn"]:
        monkeypatch.setitem(sys.modules, name, None)
    sampler = runpy.run_path(inspect.getfile(Resampler))["Resampler"](fn.smote).fit(X, NAMES)
    assert sklearn.utils.get_tags(sampler).estimator_type == "sampler"


def gap_in(values):
    return pd.Series(values).mask(np.arange(N) == 7)


def blends_codes(x, y, categorical):
    return fn.smote(x, y)


@pytest.mark.parametrize(
    ("method", "x", "options", "message"),
    [
        (fn.smote, numbers(z=gap_in(X[:, 0])), {}, "'z' is missing .* row 7.*SimpleImputer"),
        (fn.enn, numbers(z=gap_in(pd.array(CODES, "Int64"))), {}, "'z' is missing .* row 7"),
        (fn.enn, numbers(z=gap_in(pd.to_datetime(CODES))), {}, "'z' is missing .* row 7"),
        (fn.random_oversample, np.c_[X, gap_in(CODES)], {"noise": 1}, "Column 3 .* row 7"),
        (fn.smote, scipy.sparse.csc_array(np.c_[X, gap_in(CODES)]), {}, "Column 3 .* row 7"),
        (fn.smote, numbers(z=[[1]] * N), {}, "'z' holds .* lists"),
        (fn.smote, pl.DataFrame({"z": [[1]] * N}), {}, "'z' holds .* lists"),
        (fn.smote, X[:, 0], {}, r"shape \(240,\)"),
        (fn.smote, [[1, 2], [3]], {}, "equal length"),
        (fn.smote, numbers()[:0], {}, r"shape \(0, 3\)"),
        (fn.smote, X[1:], {}, "240 entries for 239 rows"),
        (fn.smote, X, {"y": gap_in(NAMES)}, "no class in row 7"),
        (fn.smote, X, {"y": X[:, 0]}, "which is no class"),
        (fn.smote, X, {"y": np.ones((N, 2))}, "not one-hot"),
        (fn.smote, X, {"counts": {1: 50}}, r"names 1, .* \['fine', 'fraud'\]"),
        (fn.smote, X, {"counts": {"fraud": 5}}, "class 1, which has 40.*1: 'fraud'"),
        (fn.smote, numbers(), {"categorical": ["z"]}, r"names 'z', .* \['a', 'b', 'c'\]"),
        (fn.smote, numbers(), {"categorical": "a"}, r"Pass \['a'\]"),
        (fn.smote, numbers(), {"categorical": [True]}, "Mask all 3"),
        (fn.smote, numbers(z="x"), {"count_columns": ["z"]}, "count_columns names 'z'"),
        (fn.smote, X, {"version": 2}, "version=2 is set, but smote does not take"),
        (fn.random_undersample, X, {"categorical": [0]}, "does not take"),
        (fn.enn, X, {"seed": -1}, "seed=-1"),
        ("smote", X, {}, "not a function"),
        (lambda x, y: (x, y), X, {}, "returned a tuple"),
        (blends_codes, numbers(z=list("vwxyz") * (N // 5)), {}, "blended category codes"),
    ],
)
def test_errors_name_the_cause(method, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        resample(method, x, **options)
