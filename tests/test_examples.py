"""Each example runs, and what it prints shows what it sets out to show."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def figures_in(output):
    lines = re.findall(r"^(\w.*): (-?[\d.]+)$", output, re.MULTILINE)
    return {name: float(value) for name, value in lines}


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    yield
    # The examples' seed_everything would otherwise seed the samplers of later tests.
    os.environ.pop("PL_GLOBAL_SEED", None)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return figures_in(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_every_example_is_tested_and_listed(path):
    assert f"test_{path.stem}" in globals()
    assert path.name in (ROOT / "docs" / "examples.md").read_text("utf-8")


def test_add_callbacks(run):
    shown = run("add_callbacks")
    assert shown["Mean probability"] == pytest.approx(shown["Rate of eights"], rel=0.3)
    assert shown["Cost a row by least cost"] < shown["Cost a row by argmax"]


def test_swap_loss(run):
    shown = run("swap_loss")
    plain = shown.pop("Cost a row with CrossEntropyLoss")
    assert len(shown) == 3
    assert max(shown.values()) < 0.7 * plain


def test_fraud_review(run):
    shown = run("fraud_review")
    policies = ["least cost", "least cost, 500 reviews", "blocking above 0.5", "approving all"]
    costs = [shown[f"Cost a payment by {policy}"] for policy in policies]
    assert (np.diff(costs) > 0).all()
    assert shown["Reviews by least cost"] > shown["Reviews by least cost, 500 reviews"] == 500


def test_long_tail_images(run):
    shown = run("long_tail_images")
    for figure in ("Accuracy", "Accuracy on the three rarest"):
        assert shown[f"{figure}, EmbeddingMixup"] > shown[f"{figure}, plain"]


def test_fine_tune_text(run):
    # Only this test should pay for the import.
    from transformers import BertConfig, BertModel, BertTokenizerFast

    words = ["see", "you", "at", "home", "soon"]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "prize", *words]
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    config = BertConfig(vocab_size=11, num_hidden_layers=1, num_attention_heads=1, **sizes)
    BertModel(config).save_pretrained("tiny")
    Path("tiny/vocab.txt").write_text("\n".join(vocabulary))
    BertTokenizerFast.from_pretrained("tiny", model_max_length=32).save_pretrained("tiny")

    rng, labels = np.random.default_rng(0), (np.arange(500) % 10 == 0).astype(int)
    texts = [" ".join(rng.choice(words, rng.integers(2, 6))) + " prize" * spam for spam in labels]
    pd.DataFrame({"text": texts, "label": labels}).to_csv("messages.csv", index=False)

    shown = run("fine_tune_text", "messages.csv", "--model=tiny", "--steps=60", "--lr=0.01")
    assert shown["Average precision"] > 0.9
    assert shown["Mean probability"] == pytest.approx(shown["Rate of class 1"], rel=0.3)


def test_stream_ddp():
    command, env = (
        [sys.executable, EXAMPLES / "stream_ddp.py"],
        os.environ | {"OMP_NUM_THREADS": "1"},
    )
    shown = figures_in(subprocess.check_output(command, env=env, text=True, timeout=300))
    assert shown["Average precision"] > 0.7
    assert shown["Rare events expected"] == pytest.approx(shown["Rare events"], rel=0.5)


def test_plain_loop(run):
    shown = run("plain_loop")
    assert shown["Mean score before calibration"] > 2 * shown["Rate of class 1"]
    assert shown["Mean probability"] == pytest.approx(shown["Rate of class 1"], rel=0.3)
    assert shown["Savings over the best constant action"] > 0.3


def test_export_model(run):
    assert run("export_model")["Rows flagged"] > 0
    # The example's true log odds are 2 * x[0] - 6, and its costs act above a chance of 1 in 21.
    server = """
import sys, torch
sys.modules["imbtrain"] = None
x = torch.zeros(2, 8)
x[1, 0] = 2.5
print("Actions:", *torch.export.load("model.pt2").module()(x)["actions"].tolist(), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", server], text=True) == "Actions: 0 1"


def test_make_tables(run):
    run("make_tables")
    assert pd.read_csv("data/diabetes.csv").progression.value_counts(normalize=True).min() < 0.11
    assert pd.read_csv("data/digits.csv").digit.nunique() == 3


def test_route_tickets(run):
    run("make_tables")
    shown = run("route_tickets")
    assert shown["Chance of fraud for the thief"] > 5 * shown["Chance of fraud for the courier"]


def test_sort_photos(run):
    run("make_tables")
    assert run("sort_photos")["Balanced accuracy"] > 0.8
