"""A table as people save it must give the same rows as the clean one."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import dump_svmlight_file

import imbtrain as it
from imbtrain.data import CostOptions
from tests.support import payments, quiet_trainer, shared_file

TABLE = payments(120)
CLEAN = TABLE.to_csv(index=False)


def load(path, content=None, target="label", **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return it.TableDataModule(path, target, **options)


def respelled(**columns):
    return TABLE.assign(**{name: TABLE[name].map(f, "ignore") for name, f in columns.items()})


def assert_same_rows(found, expected):
    for part in ("train", "val", "test"):
        torch.testing.assert_close(getattr(found, part).x, getattr(expected, part).x)
        assert getattr(found, part).y.equal(getattr(expected, part).y)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(tmp_path_factory.mktemp("clean") / "clean.csv", CLEAN)


SAVED = {
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Payments\nMay, all shops\n\n" + CLEAN,
    "title in a spreadsheet": "Label,,,,,\n,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n", 3) + ",,,,,\n",
    "metadata": "Exported,today\nBy,finance\n" + CLEAN,
    "a line of spaces": CLEAN.replace("\n", "\n   \n", 2),
    "question marks": TABLE.to_csv(index=False, na_rep="?"),
    "NA": TABLE.to_csv(index=False, na_rep="NA"),
    "stray spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "mixed case": CLEAN.replace("fraud", "Fraud ", 3).replace("web", "WEB", 9),
    "other order": TABLE.iloc[:, ::-1].to_csv(index=False),
    "row numbers": TABLE.to_csv(),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "currency": respelled(amount="${:,.2f}".format).to_csv(index=False),
    "day first": respelled(day=lambda day: "/".join(day.split("-")[::-1])).to_csv(index=False),
    "month names": respelled(day=lambda d: f"{pd.Timestamp(d):%d %b %Y}").to_csv(index=False),
}


@pytest.mark.filterwarnings("ignore:.*empty rows")
@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(form, clean, tmp_path):
    assert_same_rows(load(tmp_path / "saved [1].csv", SAVED[form]), clean)


def test_other_formats(clean, tmp_path):
    typed = TABLE.assign(day=pd.to_datetime(TABLE.day), shop=TABLE.shop.astype("category"))
    typed.to_parquet(tmp_path / "t.parquet")
    typed.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    for path in tmp_path.iterdir():
        assert_same_rows(load(path), clean)
    assert_same_rows(load(tmp_path / "u.csv", CLEAN.encode("utf-16"), encoding="utf-16"), clean)


def test_roles_of_columns(clean, tmp_path):
    kinds = {feature.name: feature.kind for feature in clean.schema.encoder.features}
    assert kinds == {"amount": "number", "day": "date", "risk": "number", "shop": "category"}
    assert clean.classes == ["fine", "fraud"]
    assert "'ref'" in clean.notes[0]
    priced = load(tmp_path / "t.csv", CLEAN, costs=CostOptions(fp=1, fn="amount"))
    assert "amount" not in [feature.name for feature in priced.schema.encoder.features]
    assert "could leak" in priced.notes[0]
    paid = torch.cat(
        [rows.costs.by_action[:, 0, 1] for rows in (priced.train, priced.val, priced.test)]
    )
    assert sorted(paid.tolist()) == sorted(TABLE.amount)


def test_held_out_rows_shape_no_preprocessing(tmp_path):
    options = {"time": "day", "test_size": 0.3}
    changed = TABLE.assign(risk=TABLE.risk.where(TABLE.day < TABLE.day.sort_values().iloc[70], 1e6))
    first = load(tmp_path / "a.csv", CLEAN, **options)
    second = load(tmp_path / "b.csv", changed.to_csv(index=False), **options)
    assert first.schema.encoder == second.schema.encoder
    assert not first.test.x.equal(second.test.x)


def test_a_new_file_may_hold_unseen_categories_and_gaps(clean, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text(
        "SHOP,risk,amount,day\nmoon,1,5,2024-03-01\nweb,1,5,2024-03-01\n,,,2024-03-01\n"
    )
    x = clean.encode(path)
    assert x.isfinite().all()
    assert (x[1] - x[0]).tolist().count(0) == clean.in_features - 1


def test_a_true_rate_becomes_row_weights(tmp_path):
    test = load(tmp_path / "t.csv", CLEAN, true_rate=0.001).test
    assert (test.weights @ test.y.double() / test.weights.sum()).item() == pytest.approx(0.001)


def test_arrays_and_sparse_files(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.poisson(0.3, (100, 30)).astype(float), np.arange(100) % 5 == 0
    np.savez(tmp_path / "t.npz", x=x, y=y)
    np.savez(tmp_path / "wider.npz", x=np.hstack([x, x]))
    dump_svmlight_file(x, np.where(y, 1, -1), str(tmp_path / "t.svm"), zero_based=False)
    (tmp_path / "new.svm").write_text("0 3:1 999:4\n")
    arrays, sparse = load(tmp_path / "t.npz", target="y"), load(tmp_path / "t.svm", target="target")
    assert arrays.in_features == sparse.in_features == 30
    assert sparse.classes == ["-1", "1"]
    assert sparse.encode(tmp_path / "new.svm").toarray().nonzero()[1].tolist() == [2]
    assert next(iter(sparse.train_dataloader()))[0].shape == (64, 30)
    with pytest.raises(ValueError, match="60 unnamed columns"):
        arrays.encode(tmp_path / "wider.npz")


def test_a_file_with_no_header_goes_by_position(tmp_path):
    table = TABLE[["label", "amount", "risk"]]
    data = load(tmp_path / "t.csv", table.to_csv(index=False, header=False), target="column1")
    table.iloc[:, 1:].to_csv(tmp_path / "new.csv", index=False, header=False)
    assert len(data.encode(tmp_path / "t.csv")) == len(TABLE)
    assert data.encode(tmp_path / "new.csv").equal(data.encode(tmp_path / "t.csv"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "--data.encoding"),
        ("", "no data rows"),
        (CLEAN.splitlines()[0], "no data rows"),
        (CLEAN.replace("risk", "amount"), "two columns named 'amount'"),
        (CLEAN.replace("label", "lable"), "Did you mean 'lable'"),
        (TABLE.assign(risk=[*range(119), "12 kg"]).iloc[::-1].to_csv(), "'12 kg' in data row 1"),
        (TABLE[["label"]].assign(n=[f"1,{i}00"[:5] for i in range(120)]).to_csv(), "data.decimal"),
        (respelled(day=lambda _: "01/02/2024").to_csv(), "data.day_first"),
        (TABLE.assign(label=range(120)).to_csv(), "do not look like classes"),
        (",".join(map(str, range(30_000))), "over the limit"),
        (CLEAN.replace("\nP100050,", "\nP100050,x,"), "'P100050'.* 7 fields"),
        (CLEAN.replace("\nP100050,", "\n"), " 5 fields"),
        (CLEAN.replace("fine", "fien", 1), "stray label, 'fien'"),
    ],
    ids=lambda value: value if len(value) < 35 else "",
)
def test_ambiguous_or_broken_files_name_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "t.csv", content)


@pytest.mark.parametrize(
    ("name", "target", "rows", "positive"),
    [
        ("bank.csv", "y", 3953, 116),
        ("hypothyroid.data", "column1", 3163, 151),
        ("mammography.csv", "column7", 5401, 104),
    ],
)
def test_published_files(name, target, rows, positive):
    data = load(shared_file(f"raw/{name}"), target=target)
    labels = torch.cat([data.train.y, data.val.y, data.test.y])
    assert (len(labels), labels.sum()) == (rows, positive)


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_saved_index_that_follows_the_class_is_no_feature(ending, tmp_path):
    table = TABLE.sort_values("label", ignore_index=True).rename(index=lambda i: 50 * i)
    table = table.sample(frac=1, random_state=0).rename(columns={"label": "fraud"})
    getattr(table, f"to_{ending}")(tmp_path / f"t.{ending}")
    data = load(tmp_path / f"t.{ending}", target="fraud")  # a name that the labels hold too
    assert [f.name for f in data.schema.encoder.features] == ["amount", "day", "risk", "shop"]
    assert len(data.train) + len(data.val) + len(data.test) == len(TABLE)


def test_the_positive_class_is_the_rarer_in_real_life(tmp_path):
    log = TABLE.assign(label=["fraud", "legit"] * 60, w=[1, 50] * 60).to_csv(index=False)
    for options in ({"weight": "w"}, {"true_rate": {"legit": 0.99}}, {"positive": "fraud"}):
        assert load(tmp_path / "t.csv", log, drop="w", **options).classes == ["legit", "fraud"]
    with pytest.raises(ValueError, match=r"data\.positive"):
        load(tmp_path / "t.csv", log, drop="w", true_rate=0.01)


def test_numbered_classes_are_in_numeric_order(tmp_path):
    table = TABLE.assign(label=np.arange(120) % 12)
    assert load(tmp_path / "t.csv", table.to_csv()).classes == list(map(str, range(12)))


def test_a_new_file_with_no_clue_is_read_like_the_training_file(tmp_path):
    table = respelled(day=lambda day: "/".join(day.split("-")[::-1]))
    data = load(tmp_path / "t.csv", table.to_csv(sep=";", decimal=","))
    (tmp_path / "a.csv").write_text("day;amount;risk;shop\n05/02/2024;8.000;1;web")
    (tmp_path / "b.csv").write_text("day,amount,risk,shop\n2024-02-05,8000.0,1,web")
    assert data.encode(tmp_path / "a.csv").equal(data.encode(tmp_path / "b.csv"))


def test_decimal_commas_in_every_column(tmp_path):
    table = TABLE[["amount", "risk", "label"]].dropna()
    data = load(tmp_path / "t.csv", table.to_csv(index=False))
    table.iloc[:, :2].to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    assert data.encode(tmp_path / "new.csv").equal(data.encode(tmp_path / "t.csv"))


def test_a_first_quote_far_down_the_file(clean, tmp_path):
    rows = "amount,risk,day,shop\n" + "1,2,2024-01-01,web\n" * 25_000 + '1,2,2024-01-01,"a, b"\n'
    (tmp_path / "t.csv").write_text(rows)
    assert len(clean.encode(tmp_path / "t.csv")) == 25_001


def test_columns_that_only_resemble_numbers_or_dates(tmp_path):
    rng = np.random.default_rng(0)
    table = TABLE.assign(
        ticket=[f"PC {i}" if i % 4 == 0 else str(7 * i) for i in range(120)],
        version=rng.choice(["1.2.10", "2.1.11"], 120),
        children=rng.integers(4, size=120),
        key=[rng.bytes(16) for _ in range(120)],
        vector=list(rng.normal(size=(120, 2))),
        month=TABLE.day.str[:7],
    )
    table.to_parquet(tmp_path / "t.parquet.gzip")
    data = load(tmp_path / "t.parquet.gzip", time="month", drop="day")
    kinds = {feature.name: feature.kind for feature in data.schema.encoder.features}
    assert (kinds["version"], kinds["vector[1]"]) == ("category", "number")
    assert not {"ticket", "key", "day"} & set(kinds)
    table.assign(children="4+").to_parquet(tmp_path / "new.parquet")
    with pytest.warns(UserWarning, match=r"'4\+'"):
        assert data.encode(tmp_path / "new.parquet").isfinite().all()


def test_calibrate_and_the_classifier_follow_the_datamodules_true_rate(tmp_path):
    data = load(tmp_path / "t.csv", CLEAN, true_rate=0.001)
    model, calibrate = it.Classifier(it.MLP(data.in_features, 2)), it.Calibrate()
    trainer = quiet_trainer(max_epochs=2, callbacks=[calibrate])
    trainer.fit(model, data)
    assert calibrate.calibrator.prior[1].item() == pytest.approx(0.001, rel=1e-3)
    (tested,) = trainer.test(model, data, verbose=False)
    losses = torch.nn.functional.cross_entropy(model(data.test.x), data.test.y, reduction="none")
    assert tested["test/loss"] == pytest.approx((losses * data.test.weights).mean().item(), 1e-4)
