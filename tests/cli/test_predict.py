import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import imbtrain as it
from tests.support import payments

PRICED = "--network MLP --costs.fp 30 --costs.tp 30 --costs.fn amount"


def test_predict_and_evaluate_agree_with_the_formulas(imbtrain):
    imbtrain.fit(PRICED)
    new = pd.read_csv("new.csv")
    new.drop(columns="label").to_csv("unlabelled.csv", index=False)
    imbtrain("predict run unlabelled.csv --out scored.csv --carry REF")
    scored = pd.read_csv("scored.csv")
    assert list(scored) == ["ref", "p_fine", "p_fraud", "decision", "expected_cost"]
    assert scored.ref.equals(new.ref)
    flagged, fraud = scored.decision == "fraud", new.label == "fraud"
    assert flagged.equals(scored.p_fraud * new.amount > 30)
    np.testing.assert_allclose(
        scored.expected_cost, np.minimum(scored.p_fraud * new.amount, 30), 1e-5
    )

    assert "Savings" in imbtrain("evaluate run new.csv").out
    figures = json.loads(Path("run/evaluation-new/metrics.json").read_text())
    cost = np.where(flagged, 30, fraud * new.amount).mean()
    assert figures["ap"] == pytest.approx(metrics.average_precision_score(fraud, scored.p_fraud))
    assert figures["decisions"] == pytest.approx(
        {
            "recall": metrics.recall_score(fraud, flagged),
            "precision": metrics.precision_score(fraud, flagged),
            "cost": cost,
            "savings": 1 - cost / min(30, (fraud * new.amount).mean()),
        }
    )
    argmax = np.where(scored.p_fraud > 0.5, 30, fraud * new.amount).mean()
    assert figures["argmax"]["cost"] == pytest.approx(argmax)


def test_outputs_never_replace_a_file_unasked(imbtrain):
    imbtrain.fit(PRICED)
    Path("scored.csv").write_text("mine")
    payments(9).drop(columns="risk").to_csv("short.csv")
    assert "--overwrite" in imbtrain.fails("predict run new.csv --out scored.csv")
    assert "input file" in imbtrain.fails("predict run new.csv --out new.csv --overwrite")
    assert "'risk'" in imbtrain.fails("predict run short.csv --out scored.csv --overwrite")
    assert "--overwrite" in imbtrain.fails("evaluate run new.csv --out run")
    assert Path("scored.csv").read_text() == "mine"
    assert not list(Path().glob(".*"))


def test_a_budget_holds_in_each_group_across_chunks(imbtrain, monkeypatch):
    imbtrain.fit("--network MLP --decision '{use: Budget, action: fraud, limit: 2, per: shop}'")
    monkeypatch.setattr("imbtrain.data.reading.parquet.CHUNK_CELLS", 600)
    payments(400).to_parquet("new.parquet")
    output = imbtrain("predict run new.parquet --carry shop")
    scored = pd.read_csv(io.StringIO(output.out))
    top = scored.groupby("shop").p_fraud.rank(ascending=False) <= 2
    assert top.equals(scored.decision == "fraud")
    assert "No costs were given" in output.err


@pytest.mark.parametrize("loss", ["ExpectedCostLoss", "CostWeightedCrossEntropy"])
def test_a_loss_that_applies_the_costs_gives_no_probabilities(loss, imbtrain):
    figures = imbtrain.fit(f"{PRICED} --loss {loss} --data.keep [amount]")
    assert not figures["calibrated"]
    assert figures["decisions"]["savings"] > 0
    assert imbtrain("predict run new.csv").out.splitlines()[0] == '"decision"'


def test_text_that_a_spreadsheet_would_run_stays_text(imbtrain):
    table = payments(400).replace({"fraud": "=1+1", "fine": "-1"}).rename(columns={"ref": "@ref"})
    table.assign(**{"@ref": "+" + table["@ref"]}).to_csv("train.csv", index=False)
    imbtrain.fit()
    scored = pd.read_csv(io.StringIO(imbtrain("predict run train.csv --carry @ref").out))
    assert set(scored.decision) == {"'=1+1", "-1"}
    assert scored["'@ref"][0] == "'+P100000"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"network": {"use": "os.mkdir", "path": "ran"}}, "--trust"),
        ({"network": "os.mkdir"}, "--trust"),
        ({"network": {"use": "MLP", "hidden": [{"use": "os.mkdir", "path": "ran"}]}}, "--trust"),
        ({"network": {"use": "torch.hub.load"}}, "--trust"),
        ({"decision": {"use": "os:mkdir.__call__", "path": "ran"}}, "--trust"),
        ({"network": {"use": "MLP", "hidden": [3]}}, "damaged"),
    ],
)
def test_an_edited_run_runs_no_code(change, message, imbtrain):
    imbtrain.fit("--network MLP --trainer.max_steps 1")
    contents = json.loads(Path("run/run.json").read_text())
    contents["model"] |= change
    Path("run/run.json").write_text(json.dumps(contents))
    assert message in imbtrain.fails("predict run new.csv")
    assert not Path("ran").exists()


def test_a_newer_format_and_a_folder_that_is_no_run_are_named(imbtrain):
    assert "not a run" in imbtrain.fails("predict . new.csv")
    Path("run.json").write_text('{"format": 99}')
    assert "format 99" in imbtrain.fails("predict . new.csv")


@pytest.mark.parametrize("otherwise", [0, np.nan])
def test_a_realised_loss_gives_no_label_away(otherwise, imbtrain):
    table = payments(800)
    table["loss"] = table.amount.where(table.label == "fraud", otherwise)
    table[["amount", "shop", "loss", "label"]].to_csv("train.csv", index=False)
    figures = imbtrain.fit("--network MLP --costs.fp 10 --costs.tp 10 --costs.fn loss")
    assert figures["decisions"]["precision"] < 0.3
    assert any("only once the outcome is known" in note for note in figures["notes"])
    assert len(imbtrain("predict run new.csv").out.splitlines()) == 401


def test_output_lines_up_with_input(imbtrain):
    imbtrain.fit("--network MLP --data.drop [day,shop]")

    def scored(text, run="run"):
        Path("t.csv").write_text(text)
        return pd.read_csv(io.StringIO(imbtrain(f"predict {run} t.csv").out)).p_fraud.notna()

    assert scored("amount,risk\n1,2\n,\n\n3,4\n,\n").tolist() == [True] * 4
    with pytest.warns(UserWarning, match="empty rows"):
        assert scored("id,amount,risk\na,1,2\n,,\nb,3,4\n,,\n").tolist() == [True, False, True]
    imbtrain.fit("--network MLP --data.drop [day,shop,amount]", "lone")
    assert scored("risk\n1\n\n2\n\n", "lone").tolist() == [True] * 3


@pytest.mark.parametrize("change", [{"risk": np.nan}, {"shop": "WEB-01"}])
def test_a_feature_that_has_turned_empty_or_unseen_stops(change, imbtrain, monkeypatch):
    imbtrain.fit()
    new = payments(400, seed=1)
    new.assign(**change).to_csv("t.csv")
    error = imbtrain.fails("predict run t.csv --out scored.csv")
    assert f"{next(iter(change))!r} is empty or holds unseen values in 100% of 400 rows" in error
    assert not Path("scored.csv").exists()
    assert len(imbtrain("predict run t.csv --allow_drift").out.splitlines()) == 401
    assert "100% of 400 rows" in imbtrain("evaluate run t.csv").out
    assert len(it.load_run("run").predict(new.assign(**change).head(20))) == 20
    # A sorted file is judged whole, not by its first chunk.
    monkeypatch.setattr("imbtrain.data.encoding.CHUNK_CELLS", 300)
    assert len(it.load_run("run").predict(pd.concat([new.assign(**change)[:70], new]))) == 470


@pytest.mark.parametrize("copies", [1, 3])
def test_evaluate_stops_on_training_rows(copies, imbtrain):
    pd.concat([payments(800)] * copies).to_csv("train.csv", index=False)
    imbtrain.fit()
    some = pd.concat([payments(800).head(40), payments(400, seed=1)])
    some.assign(day=pd.to_datetime(some.day), ref=0).to_parquet("t.parquet")
    assert "--allow_seen" in imbtrain.fails("evaluate run t.parquet")
    assert "too good" in imbtrain("evaluate run t.parquet --allow_seen").out
    assert "too good" not in imbtrain("evaluate run new.csv").out


def test_evaluate_takes_rows_that_equal_training_rows_by_chance(imbtrain):
    for name, seed in ("train.csv", 0), ("new.csv", 1):
        table = payments(800, seed).round({"risk": 1, "amount": -2})
        table.drop(columns="day").to_csv(name, index=False)
    imbtrain.fit()
    imbtrain("evaluate run new.csv")
    assert "--allow_seen" in imbtrain.fails("evaluate run train.csv")


@pytest.mark.parametrize("damage", ["zeroed", "swapped"])
def test_weights_that_are_not_the_runs_own_stop(damage, imbtrain):
    imbtrain.fit()
    imbtrain.fit("--network MLP --seed 1", "other")
    own, other = (Path(name, "weights.safetensors").read_bytes() for name in ("run", "other"))
    broken = other if damage == "swapped" else own[:-2000] + bytes(1000) + own[-1000:]
    Path("run/weights.safetensors").write_bytes(broken)
    assert "not the file that was saved" in imbtrain.fails("predict run new.csv")


def test_a_budget_by_timestamp_goes_by_the_local_day(imbtrain):
    table = payments(800)
    table["when"] = pd.date_range("2024-01-01", periods=800, freq="18min", tz="Asia/Tokyo")
    table.assign(second=range(800)).to_csv("train.csv", index=False)
    budget = "--network MLP --data.drop [when] --decision '{use: Budget, limit: 2, per: %s}'"
    assert "hold nothing back" in imbtrain.fails(f"fit {imbtrain.quick} {budget % 'second'}")
    imbtrain.fit(budget % "when")
    alerts = it.load_run("run").predict("train.csv").decision == "fraud"
    assert alerts.groupby(table.when.dt.date).sum().tolist() == [2] * 10


def test_new_costs_a_new_rate_and_reasons_for_one_call_or_as_a_new_run(imbtrain):
    imbtrain.fit(PRICED)
    table = payments(4000, seed=2)
    table[(table.label == "fraud") | (table.index % 3 == 0)].to_csv("t.csv", index=False)
    changes = "--costs.fn 200 --data.true_rate estimate"
    output = imbtrain(f"predict run t.csv {changes} --explain 2")
    scored = pd.read_csv(io.StringIO(output.out))
    assert scored.p_fraud.mean() == pytest.approx(0.3, abs=0.07)
    assert (scored.decision == "fraud").equals(scored.p_fraud * 200 > 30)
    assert scored.reason_1.str.split(" ").str[0].mode()[0] == "risk"
    assert "(was 12.5%)" in output.err
    imbtrain(f"revise run t.csv {changes} --out later")
    assert imbtrain("predict later t.csv --explain 2").out == output.out
    assert (
        "20 alerts" in imbtrain("evaluate later new.csv --decision Budget --decision.limit 20").out
    )
    assert "Nothing would change" in imbtrain.fails("revise run --out same")
    table.assign(loss=table.amount * (table.label == "fraud")).to_csv("t.csv")
    assert "only once the outcome is known" in imbtrain.fails("evaluate run t.csv --costs.fn loss")
