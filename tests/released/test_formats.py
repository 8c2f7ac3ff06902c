"""What released versions stored still opens, scores alike and resumes. Never rewrite the files."""

import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import imbtrain as it
from imbtrain import cli
from tests.released.cases import ENSEMBLES, FITS, RUNS, Module, X, fit


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def stored(request):
    return request.param


@pytest.fixture
def expected(stored):
    return torch.load(stored / "expected.pt")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_scores_and_decisions_that_it_gave(stored, name, tmp_path):
    out = tmp_path / "scores.csv"
    cli.run(["predict", str(stored / f"{name}-run"), str(stored / "new.csv"), "--out", str(out)])
    before = pd.read_csv(stored / f"{name}-scores.csv")
    pd.testing.assert_frame_equal(pd.read_csv(out), before, rtol=1e-4)
    scored = it.load_run(stored / f"{name}-run").predict(stored / "new.csv")
    assert scored.decision.tolist() == before.decision.tolist()


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_config_trains_again(stored, name, tmp_path, monkeypatch):
    monkeypatch.setattr("imbtrain.cli.report._charts", lambda outcome: {})
    monkeypatch.chdir(tmp_path)
    shutil.copy(stored / f"{name}-run/config.yaml", tmp_path)
    cli.run(["fit", "--config=config.yaml", f"--data.path={stored / 'train.csv'}", "--out=again"])
    scored = it.load_run("again").predict(stored / "new.csv")
    assert scored.columns.equals(pd.read_csv(stored / f"{name}-scores.csv").columns)


@pytest.mark.parametrize("name", ENSEMBLES)
def test_an_ensembles_state_gives_the_scores_that_it_gave(stored, expected, name):
    model = ENSEMBLES[name]()
    model.load_state_dict(torch.load(stored / f"{name}.pt"))
    torch.testing.assert_close(model.predict_proba(X[:40]), expected[name])


def test_a_checkpoint_gives_its_probabilities_and_costs(stored, expected):
    logits = Module.load_from_checkpoint(stored / "oversampled.ckpt")(X).detach()
    calibrate = it.Calibrate.from_checkpoint(stored / "oversampled.ckpt")
    torch.testing.assert_close(calibrate.probabilities(logits), expected["probabilities"])
    assert calibrate.costs == it.CostMatrix.binary(fp=1, fn=20)


def test_a_checkpoint_resumes_as_the_unbroken_run_went_on(stored, expected):
    module = fit(*FITS["refreshed"](), resume=stored / "refreshed.ckpt")
    torch.testing.assert_close(module.batches, expected["refreshed"]["batches"])
    torch.testing.assert_close(module(X), expected["refreshed"]["logits"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", ["head", None])
def test_oversampling_resumes_with_its_bank_and_counts(stored, expected, head, tmp_path):
    """The method has changed since format 1, so the weights go another way from there."""
    checkpoint = torch.load(stored / "oversampled.ckpt")
    state = checkpoint["callbacks"].pop("EmbeddingSMOTE('head')")
    checkpoint["callbacks"][f"EmbeddingSMOTE({head!r})"] = state
    torch.save(checkpoint, tmp_path / "resumed.ckpt")
    callback = it.EmbeddingSMOTE(head, bank_size=1000)
    module = fit([callback], FITS["oversampled"]()[1], resume=tmp_path / "resumed.ckpt")
    torch.testing.assert_close(module.batches, expected["oversampled"]["batches"])

    (old,), new = state["ranks"], callback._criterion.oversampler
    assert new.step == module.global_step
    banked = old["bank.rows"][:-1][old["bank.rows"][:-1].any(1)]
    assert (banked[:, None] == new.bank.contents()[0]).all(2).any(1).all()
    assert new.mix.counts.sum() == pytest.approx(25 * module.global_step, rel=0.02)
    assert new.offset.diff().item() == pytest.approx(math.log(0.25), abs=0.05)


def test_a_streams_checkpoint_resumes_one_batch_on(stored, expected):
    """Format 1 counted the batch that Lightning had read ahead."""
    module = fit(*FITS["streamed"](), resume=stored / "streamed.ckpt")
    torch.testing.assert_close(module.batches[:-1], expected["streamed"]["batches"][1:])
