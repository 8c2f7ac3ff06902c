"""What fit measures, what it then saves, and what it says of both."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import imbtrain as it
from benchmarks.intervals import KINDS, events
from imbtrain.cli.formats import number, percent
from tests.support import payments, shared_file

SMALL = "--ensemble.folds 4"


def test_the_saved_ensemble_has_learnt_from_every_row(imbtrain):
    figures, new = imbtrain.fit(SMALL), payments(100, seed=1)
    kept = imbtrain.fit(f"{SMALL} --refit false", "kept")
    imbtrain(f"fit {imbtrain.quick} {SMALL} --data.test_size 0 --out whole")
    saved, measured, whole = (it.load_run(name) for name in ("run", "kept", "whole"))
    assert saved.predict(new).equals(whole.predict(new))
    assert (sum(saved.schema.counts), sum(measured.schema.counts)) == (800, 640)
    assert figures["decisions"] == kept["decisions"]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ("--network MLP", 512),
        ("--network MLP --refit true", 640),
        (f"{SMALL} --data.test_path new.csv", 800),
    ],
)
def test_which_rows_train(options, rows, imbtrain):
    imbtrain.fit(options)
    assert sum(it.load_run("run").schema.counts) == rows


def timed(rows, seed, late):
    rng = np.random.default_rng(seed)
    when = pd.Series(
        pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(rng.random(rows)) * 60, "D")
    )
    x = rng.normal(size=rows)
    risky = (x > 1) & (np.arange(rows) >= late * rows) | (when.dt.hour == 3)
    return pd.DataFrame({"when": when, "x": x, "label": rng.random(rows) < 0.02 + 0.5 * risky})


def test_a_split_by_time_keeps_the_hour_and_learns_the_newest_rows(imbtrain):
    timed(3000, 0, late=0.8).to_csv("train.csv", index=False)
    setup = imbtrain.fit(f"{SMALL} --data.time when --trainer.max_steps 200")["setup"]
    assert "(2024-02-18 to 2024-02-29)" in setup["Test rows"]
    new = timed(3000, 1, late=0)
    scores = it.load_run("run").predict(new.assign(when=new.when + pd.Timedelta(days=63))).p_True
    at_three, high = new.when.dt.hour == 3, new.x > 1
    usual = scores[~at_three & ~high].mean()
    assert min(scores[at_three].mean(), scores[high].mean()) > 3 * usual


def test_a_daily_budget_gives_the_recall_of_whole_days_in_fit_and_compare(imbtrain):
    kind, rng = KINDS["budgeted"], np.random.default_rng(0)
    events(kind, 60, rng).to_csv("train.csv", index=False)
    events(kind, 200, rng).to_csv("new.csv", index=False)
    options = (
        "--network MLP --data.drop [when,customer] --costs.fp 1 --costs.fn 100 "
        "--decision '{use: Budget, limit: 3, per: when}'"
    )
    fitted = imbtrain.fit(options)
    imbtrain("evaluate run new.csv --out fresh")
    imbtrain(f"compare {imbtrain.quick} {options} --methods [plain] --folds 2 --out folds")
    fresh, pooled = (json.loads(Path(f, "metrics.json").read_text()) for f in ("fresh", "folds"))
    assert (fresh["totals"]["alerts"], pooled["totals"]["alerts"]) == (3 * 200, 3 * 60)
    for figures in fitted, pooled:
        low, high = figures["intervals"]["decisions"]["recall"]
        assert low < fresh["decisions"]["recall"] < high < 0.5
        # Flagging every row would be cheaper than doing nothing, but the budget forbids it.
        totals = figures["totals"]
        assert figures["decisions"]["savings"] == pytest.approx(
            totals["saved"] / totals["cost_of_nothing"]
        )


def test_the_printed_result_opens_with_totals_and_states_the_set_up(imbtrain):
    costs = "--costs.fp 30 --costs.tp 30 --costs.fn amount"
    printed = imbtrain(
        f"fit {imbtrain.quick} --network MLP {costs} --data.test_path new.csv --out run"
    )
    new = pd.read_csv("new.csv")
    alerts, fraud = it.load_run("run").predict(new).decision == "fraud", new.label == "fraud"
    saved = new.amount[alerts & fraud].sum() - 30 * alerts.sum()
    first = printed.out.splitlines()[0]
    assert f"{alerts.sum()} alerts catch {(alerts & fraud).sum()} of 50 cases of 'fraud'" in first
    assert first.endswith(f"saves {saved:,.0f}.")
    for words in (
        "a missed case costs the row's amount",
        "3: day, risk, shop",
        "ref (an identifier",
    ):
        assert words in printed.out
    assert next(iter(json.loads(Path("run/metrics.json").read_text())["importance"])) == "risk"


def test_the_leak_in_the_bank_file_leads_the_columns(imbtrain):
    figures = imbtrain.fit(
        f"--network MLP --data.path {shared_file('raw/bank.csv')} --data.target y"
    )
    assert next(iter(figures["importance"])) == "duration"


def test_numbers_keep_their_meaning_at_one_in_ten_thousand():
    assert list(map(percent, (1e-4, 0.99991, 0.5, 0, 1))) == [
        "0.0100%",
        "99.991%",
        "50.0%",
        "0%",
        "100%",
    ]
    assert list(map(number, (2.5e-5, 0.9996, 45_400.2))) == ["0.0000250", "1.00", "45,400"]


@pytest.mark.parametrize("sign", [1, -1])
def test_compare_ranks_the_users_own_scores(sign, imbtrain):
    table = payments(800)
    fraud = table.label == "fraud"
    today = 500 + 100 * (np.random.default_rng(1).normal(size=800) + 3 * fraud)
    table.assign(today=sign * today).to_csv("train.csv", index=False)
    imbtrain(f"compare {imbtrain.quick} --methods [plain] --folds 2 --baseline today --out out")
    figures = json.loads(Path("out/metrics.json").read_text())
    assert figures["methods"][0]["ap"][0] == pytest.approx(average_precision_score(fraud, today))
    assert "costs more than your scores" in figures["summary"]
    assert "today" not in imbtrain.fit("--config out/best.yaml")["setup"]["Columns used"]


@pytest.mark.parametrize("method", ["--network MLP", SMALL])
def test_a_checkpoint_that_a_full_disk_cut_short_is_discarded(method, imbtrain, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("imbtrain.cli.fit.write_run", full_disk)
        assert "No space" in imbtrain.fails(f"fit {imbtrain.quick} {method} --out run")
    checkpoints = list(Path().glob(".run.partial/**/*.ckpt"))
    assert checkpoints
    for file in checkpoints:
        file.write_bytes(file.read_bytes()[:5000])
    assert imbtrain.fit(method) == imbtrain.fit(method, "again")


def test_a_place_of_a_vector_can_be_dropped(imbtrain):
    np.savez("t.npz", x=np.random.default_rng(0).random((200, 3)), label=np.arange(200) % 5 == 0)
    for index, (names, used) in enumerate([("x[0]", 2), ("[x[0], x[2]]", 1)]):
        imbtrain.fit(f"--network MLP --data.path t.npz --data.drop '{names}'", f"run{index}")
        assert it.load_run(f"run{index}").schema.encoder.width == used


def test_a_config_is_utf8_whatever_the_systems_encoding(tmp_path):
    (tmp_path / "c.yaml").write_text("data: {target: Rückgabe}", "utf-8-sig")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "imbtrain",
            "fit",
            "--config",
            tmp_path / "c.yaml",
            "--print_config",
        ],
        env=os.environ | ascii_locale | {"PYTHONIOENCODING": "utf-8"},
    )
    assert "Rückgabe" in printed.decode()
