"""Quotas against their definitions in whole numbers, on generated class sizes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from imbtrain.quotas import oversampled_counts, undersampled_counts

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

SIZE = st.integers(0, 12) | st.sampled_from([100, 1000, 10**6]) | st.integers(0, 10**12)
SIZES = st.lists(SIZE, min_size=2, max_size=6).filter(lambda sizes: sum(map(bool, sizes)) > 1)
# A ratio as someone would write it: 0.07, or 1 / 3.
BOTTOM = st.sampled_from([100, 1000, 10**6]) | st.integers(1, 1000)
RATIO = BOTTOM.flatmap(lambda bottom: st.tuples(st.integers(1, bottom), st.just(bottom)))


def after(quota, sizes, **amount):
    return quota(torch.tensor(sizes), **amount).tolist()


@seeded
@given(SIZES, RATIO)
def test_oversampling_adds_the_fewest_rows_that_reach_the_ratio(sizes, ratio):
    top, bottom = ratio
    for old, new in zip(sizes, after(oversampled_counts, sizes, ratio=top / bottom), strict=True):
        if old == 0 or old * bottom >= top * max(sizes):
            assert new == old
        else:
            assert (new - 1) * bottom < top * max(sizes) <= new * bottom


@seeded
@given(SIZES, RATIO)
def test_undersampling_removes_the_fewest_rows_that_reach_the_ratio(sizes, ratio):
    (top, bottom), smallest = ratio, min(filter(None, sizes))
    for old, new in zip(sizes, after(undersampled_counts, sizes, ratio=top / bottom), strict=True):
        if old * top <= smallest * bottom:
            assert new == old
        else:
            assert new * top <= smallest * bottom < (new + 1) * top


@seeded
@given(SIZES, st.floats(0, 1, exclude_min=True))
def test_any_ratio_is_met_and_then_changes_nothing(sizes, ratio):
    for quota in (oversampled_counts, undersampled_counts):
        new = after(quota, sizes, ratio=ratio)
        assert min(filter(None, new)) / max(new) >= ratio * (1 - 1e-8)
        assert after(quota, new, ratio=ratio) == new


@seeded
@given(SIZES, st.integers(0, 50_000))
def test_percent_adds_the_nearest_whole_number_of_rows(sizes, tenths):
    for old, new in zip(sizes, after(oversampled_counts, sizes, percent=tenths / 10), strict=True):
        wanted = 0 if old == max(sizes) else old * tenths
        assert abs(1000 * (new - old) - wanted) <= 500


@seeded
@given(SIZES, st.dictionaries(st.integers(0, 6), SIZE, max_size=2))
def test_counts_are_met_exactly_or_refused(sizes, counts):
    now = dict(enumerate(sizes))
    for quota, sign in ((oversampled_counts, 1), (undersampled_counts, -1)):
        if all(now.get(label) and sign * (n - now[label]) >= 0 for label, n in counts.items()):
            assert after(quota, sizes, counts=counts) == list((now | counts).values())
        else:
            with pytest.raises(ValueError, match=r"counts (names|asks)"):
                after(quota, sizes, counts=counts)
