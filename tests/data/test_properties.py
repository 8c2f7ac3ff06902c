"""Splits, and tables that are written and read again, for generated cases."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from imbtrain.data.keys import key_of
from imbtrain.data.options import FileOptions
from imbtrain.data.reading.files import read_table
from imbtrain.data.values import Column
from imbtrain.training.splits import folds, hold_out

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)
ROWS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=80)
SHARES, SEEDS = st.floats(0.05, 0.95), st.integers(0, 99)


@seeded
@given(ROWS, SHARES, SEEDS)
def test_each_class_is_held_out_in_proportion(rows, share, seed):
    labels, _ = np.transpose(rows)
    kept, held = hold_out(labels, share, seed=seed)
    assert sorted([*kept, *held]) == list(range(len(rows)))
    sizes = np.bincount(labels, minlength=4)
    assert np.abs(np.bincount(labels[held], minlength=4) - share * sizes).max() <= 0.5 + 1e-9


@seeded
@given(ROWS, SHARES, st.integers(2, 6), SEEDS)
def test_no_group_or_moment_lies_on_both_sides(rows, share, count, seed):
    labels, marks = np.transpose(rows)
    by_group = folds(labels, count, groups=marks, seed=seed)
    assert sorted(np.concatenate([held for _, held in by_group])) == list(range(len(rows)))
    for kept, held in [*by_group, hold_out(labels, share, groups=marks, seed=seed)]:
        assert len(kept) + len(held) == len(rows)
        assert not np.isin(marks[held], marks[kept]).any()
    for kept, held in [*folds(labels, count, times=marks), hold_out(labels, share, times=marks)]:
        assert marks[kept].max(initial=-1) < marks[held].min(initial=99)


WORDS = st.text("abcé中,;\"'|\n ", max_size=6).map(lambda text: f"x{text}x")
CELLS = st.tuples(
    st.none() | st.floats(allow_nan=False, allow_infinity=False),
    st.none() | st.integers(-(2**53), 2**53),
    st.none() | WORDS,
    st.none() | st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)),
    st.sampled_from(["fine", "fraud"]),
)
WRITERS = {
    "commas.csv": lambda frame, path: frame.to_csv(path, index=False),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";"),
    "tabs.tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "typed.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
@settings(seeded, max_examples=25)
@given(rows=st.lists(CELLS, min_size=1, max_size=8))
@example(rows=[(1.234, None, "x,;,;,;x", None, "fine")])
def test_a_written_table_reads_back_the_same(name, rows, tmp_path_factory):
    real, whole, text, when, label = map(list, zip(*rows, strict=True))
    frame = pd.DataFrame({"real": pd.array(real, "Float64"), "whole": pd.array(whole, "Int64")})
    frame = frame.assign(text=pd.array(text, "string"), when=pd.to_datetime(when), label=label)
    WRITERS[name](frame, path := tmp_path_factory.getbasetemp() / name)
    table = read_table(path, FileOptions(), ["label"])
    for column, values in ("real", real), ("whole", whole):
        np.testing.assert_array_equal(table.numbers(column, ""), np.array(values, float))
    assert table.frame.text.fillna("").tolist() == [cell or "" for cell in text]
    days = [(t - datetime(1970, 1, 1)).total_seconds() / 86_400 if t else np.nan for t in when]
    np.testing.assert_allclose(table.column("when", "").days(None), days, rtol=0, atol=1e-9)
    assert table.frame.label.tolist() == label


@settings(seeded, max_examples=20)
@given(st.lists(st.text("01aE-_+.' é", max_size=4) | st.sampled_from(["Yes", "1e5"]), max_size=60))
def test_many_ids_get_the_keys_that_each_gets_alone(spellings):
    cells = pd.Series([*spellings, *(f"Id-{i}" for i in range(1000))])
    keys = Column("id", cells, FileOptions()).keys.astype(object).fillna("")
    assert keys.tolist() == list(map(key_of, cells))
