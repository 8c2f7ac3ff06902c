"""Values and formats that a file can write in several ways."""

import lzma
import zipfile
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import imbtrain as it
from imbtrain.data.options import FileOptions
from imbtrain.data.reading.files import read_chunks, read_table
from imbtrain.data.streaming import should_stream
from tests.support import payments, shared_file

TABLE = payments(200)
RNG = np.random.default_rng(0)


def module(frame, **options):
    return it.TableDataModule(frame, "label", **options)


def saved(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def test_categories_match_by_value(tmp_path):
    table = TABLE.assign(
        plan=RNG.choice([0.1, 2.5, 3], 200),
        new=RNG.random(200) < 0.5,
        paid=RNG.integers(2, size=200),
    )
    data = module(table, categorical="plan")
    other = table.assign(
        plan=table.plan.astype("f4").map("{:.9f}".format),
        new=np.where(table.new, "t", "f"),
        paid=np.where(table.paid, "Y", "N"),
    )
    assert data.encode(saved(other, tmp_path / "t.csv")).equal(data.encode(table))
    assert module(other).encode(table).sum(1).equal(module(other).encode(other).sum(1))


TIMES = pd.Series(pd.date_range("2024-01-01", periods=200, freq="277min", tz="Asia/Tokyo"))


@pytest.mark.parametrize("as_text", [False, True])
def test_a_zone_on_one_side_only_stops_until_it_is_named(as_text):
    forms = TIMES, TIMES.dt.tz_localize(None)
    zoned, bare = (TABLE.assign(day=form.astype(str) if as_text else form) for form in forms)
    for train, new in (zoned, bare), (bare, zoned):
        data = module(train)
        with pytest.raises(ValueError, match=r"data\.timezone"):
            data.encode(new)
        table = data.schema.read_table(new, FileOptions(timezone="Asia/Tokyo"))
        assert data.schema.encoder.encode(table).equal(data.encode(train))
    in_utc = TABLE.assign(day=TIMES.dt.tz_convert("UTC").dt.strftime("%Y-%m-%d %H:%M:%S UTC"))
    assert module(zoned).encode(in_utc).equal(module(zoned).encode(zoned))


def test_an_unused_column_has_no_say_in_the_decimal_mark(tmp_path):
    data, new = module(TABLE), TABLE.head(3).assign(amount=1.234, risk=2)
    for note in ("192.168.10.200", "12,5"):
        assert data.encode(saved(new.assign(note=note), tmp_path / "t.csv")).equal(data.encode(new))
    path = saved(new.assign(ip="192.168.110.200"), tmp_path / "t.csv")
    assert read_table(path, FileOptions(), ["label"]).numbers("amount", "")[0] == 1.234


@pytest.mark.parametrize("last", [("13/02/2024", "1,5"), ("02/13/2024", "1.5")])
def test_the_last_row_settles_how_the_first_is_read(last, tmp_path, monkeypatch):
    monkeypatch.setattr("imbtrain.data.reading.grids.CHUNK_CELLS", 4096)
    path = tmp_path / "t.csv"
    path.write_text("day;n\n" + "01/02/2024;1.234\n" * 9000 + ";".join(last))
    expected = ("2024-02-01", 1234) if last[1] == "1,5" else ("2024-01-02", 1.234)
    first, *rest = read_chunks(path, FileOptions(), ["day"])
    assert rest
    for table in first, read_table(path, FileOptions(), ["day"]):
        day = table.column("day", "").days(table.notation.day_first)[0]
        assert (str(np.datetime64(int(day), "D")), table.numbers("n", "")[0]) == expected


def test_infinity_lies_beyond_the_other_values():
    table = TABLE[["amount", "label"]].copy()
    table.loc[:1, "amount"] = np.inf, -np.inf
    x = module(table).encode(table)[:, 0]
    assert x.isfinite().all()
    assert x[1] < x[2:].min() < x[2:].max() < x[0]


@pytest.mark.parametrize(
    "codes", [("a", "A"), ("250", "250.0"), ("038", "38"), ("NA", "EU"), ("Aaa", "AAA")]
)
def test_distinct_codes_stay_distinct_or_stop(codes, tmp_path):
    TABLE.assign(label=[*codes, "XY", "XY"] * 50).to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"data\.exact_labels"):
        module(path)
    exact = module(path, exact_labels=True)
    assert sorted(exact.classes) == sorted([*codes, "XY"])
    assert exact.train.counts().sort().values.tolist() == [32, 32, 64]
    assert len(module(path, exact_labels=False, positive="XY").classes) == 2


@pytest.mark.parametrize("alike", [("Fraud", "fraud "), ("1", "1.0"), ("OK", "ok")])
def test_spellings_of_one_class_merge(alike, tmp_path):
    TABLE.assign(label=[*alike, *["0"] * 6] * 25).to_parquet(path := tmp_path / "t.parquet")
    assert len(module(path).classes) == 2


@pytest.mark.skipif(pd.__version__ < "3", reason="earlier pandas reads no year beyond 2262")
def test_far_dates(tmp_path):
    stamps = [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2024, 1, 1, 10)]
    table = pa.table({"day": pa.array(stamps), "label": [0, 1, 0]})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    (tmp_path / "t.csv").write_text("day\n9999-12-31\n0001-01-01\n2024-01-01T10:00:00.000000000Z")
    expected = [(stamp - datetime(1970, 1, 1)).total_seconds() / 86_400 for stamp in stamps]
    for path in tmp_path.iterdir():
        days = read_table(path, FileOptions(), ["day"]).column("day", "").days(None)
        assert days.tolist() == pytest.approx(expected)


def test_missing_vectors(tmp_path):
    vectors = [
        None if i == 5 or 50 <= i < 100 else row for i, row in enumerate(RNG.random((200, 3)))
    ]
    table = TABLE[["amount", "label"]].assign(v=vectors)
    table.to_parquet(path := tmp_path / "t.parquet", row_group_size=50)
    data = module(path)
    x = data.encode(path)
    assert x[:, -1].nonzero()[:, 0].tolist() == [5, *range(50, 100)]
    assert x.equal(data.encode(table))
    assert x[5:6].equal(data.encode(table[5:6]))
    assert module(path, drop="v").in_features == 1


def test_wide_vectors_count_towards_streaming(tmp_path, monkeypatch):
    monkeypatch.setattr("imbtrain.data.streaming.LOADED_CELLS", 10_000)
    TABLE.assign(v=list(RNG.random((200, 100)))).to_parquet(path := tmp_path / "t.parquet")
    assert should_stream(it.data.DataOptions(path=str(path)))


def test_archives_and_folders(tmp_path):
    clean, text = module(TABLE), TABLE.to_csv(index=False)
    with zipfile.ZipFile(path := tmp_path / "t.zip", "w") as archive:
        for name, content in {"d/": "", "__MACOSX/d/._t.csv": "x", "d/t.csv": text}.items():
            archive.writestr(name, content)
    assert clean.encode(path).equal(clean.encode(TABLE))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.csv", text)
    with pytest.raises(ValueError, match=r"other\.csv.*name one"):
        clean.encode(path)
    TABLE.to_parquet(tmp_path / "parts", partition_cols=["shop"])
    (tmp_path / "parts/_SUCCESS").touch()
    in_order = TABLE.sort_values("shop", kind="stable")
    assert clean.encode(tmp_path / "parts").equal(clean.encode(in_order))


def test_arff_compressed_svmlight_and_byte_labels(tmp_path):
    (tmp_path / "t.arff").write_text(
        "% note\n@RELATION r\n@attribute 'a b' numeric\n@attribute s string\n@attribute c {1,2}\n"
        "@data\n% note\n1.5, 'x, 5% \\'y', 2\n?,z,1\n"
    )
    table = read_table(tmp_path / "t.arff", FileOptions(), ["c"])
    assert table.frame.s.tolist() == ["x, 5% 'y", "z"]
    np.testing.assert_array_equal(table.numbers("a b", ""), [1.5, np.nan])
    (tmp_path / "t.svm.xz").write_bytes(lzma.compress(b"1 2:0.5\n0 1:1\n"))
    assert read_table(tmp_path / "t.svm.xz", FileOptions(), []).sparse[0, 2] == 0.5
    np.savez(tmp_path / "t.npz", x=RNG.random((200, 2)), label=TABLE.label.to_numpy("S"))
    assert module(tmp_path / "t.npz").classes == ["fine", "fraud"]


@pytest.mark.parametrize(
    ("name", "target", "counts"),
    [("yeast4.dat", "Class", [1433, 51]), ("PC1.arff", "Defective", [624, 55])],
)
def test_published_arff_and_keel_files(name, target, counts):
    data = it.TableDataModule(shared_file(f"raw/{name}"), target)
    assert torch.cat([data.train.y, data.val.y, data.test.y]).bincount().tolist() == counts


def test_two_stray_quotes_stop_but_a_cell_of_several_lines_does_not(tmp_path):
    lines = TABLE.to_csv(index=False).splitlines()
    lines[10], lines[50] = '"' + lines[10], lines[50].replace(",", '",', 1)
    (path := tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match="closed only 40 rows later"):
        module(path)
    assert module(saved(TABLE.assign(note="Dear all,\nhello, again\nbye"), path)).in_features


@pytest.mark.parametrize("caption", ["Total", "", "Alle Zeilen"])
def test_a_row_of_totals_is_left_out(caption, tmp_path):
    totals = pd.DataFrame({"ref": [caption], "amount": [round(TABLE.amount.sum(), 2)]})
    path = saved(pd.concat([TABLE, totals]), tmp_path / "t.csv", sep=";", decimal=",")
    with pytest.warns(UserWarning, match="totals"):
        assert len(module(TABLE).encode(path)) == 200
    last = TABLE.tail(1).assign(shop="Total", amount=1e6)
    assert len(module(TABLE).encode(saved(pd.concat([TABLE, last]), path))) == 201


def test_letters_are_booleans_only_among_booleans():
    data = module(TABLE.assign(sex=RNG.choice(["F", "M"], 200)))
    unseen, unknown = (data.encode(TABLE.assign(sex=sex)) for sex in ("N", "X"))
    assert unseen.equal(unknown)


def test_times_that_lose_utc_or_their_hours():
    frame = TABLE.assign(day=TIMES.dt.tz_convert("UTC")).drop(columns="ref")
    model = it.ImbalancedClassifier(
        network="MLP", trainer={"max_steps": 1}, data={"target": "label"}
    )
    with pytest.raises(ValueError, match=r"data\.timezone"):
        model.fit(frame).predict(frame.assign(day=TIMES.dt.tz_localize(None)))
    with pytest.raises(ValueError, match="allow_drift"):
        model.predict(frame.assign(day=frame.day.dt.floor("D")))
    assert len(
        model.set_params(allow_drift=True).predict(frame.assign(day=frame.day.dt.floor("D")))
    )


@pytest.mark.parametrize("june", ["2 Jun 2024", "2 June 2024"])
def test_month_names_that_start_in_may(june):
    table = read_table(pd.DataFrame({"day": ["31 May 2024", june]}), FileOptions(), [])
    assert np.diff(table.column("day", "").days(None)).tolist() == [2]
