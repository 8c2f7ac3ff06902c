import pandas as pd
import polars as pl
import pytest
import torch

import imbtrain as it
from tests.support import ROOT, payments

NEW = payments(400, seed=1)
STORED = ROOT / "tests/released/format_1"


@pytest.fixture(scope="module", params=[None, "MLP"])
def run(request):
    data = {"target": "label", "drop": "ref"}
    model = it.ImbalancedClassifier(network=request.param, data=data, trainer={"max_steps": 40})
    return model.fit(payments(800)).run_


def test_a_frame_scores_as_its_file_does_and_keeps_its_index(run, tmp_path, monkeypatch):
    NEW.to_csv(tmp_path / "new.csv", index=False)
    expected = run.predict(tmp_path / "new.csv")
    monkeypatch.setattr("imbtrain.data.encoding.CHUNK_CELLS", 300)
    assert len(list(run.predict_chunks(NEW))) > 1
    pd.testing.assert_frame_equal(run.predict(pl.from_pandas(NEW)), expected)
    for rows in NEW.iloc[::-3], NEW.iloc[[7]]:
        scored = run.predict(rows, carry="ref")
        pd.testing.assert_frame_equal(scored, rows[["ref"]].join(expected))


@pytest.mark.parametrize("name", ["table", "network", "ensemble"])
def test_a_released_run_takes_a_new_prior_and_saves_it(name, tmp_path):
    run, new = it.load_run(STORED / f"{name}-run"), pd.read_csv(STORED / "new.csv")
    before, prior = run.predict(new).p_fraud, run.calibrator.prior[1].item()
    run.calibrator.set_prior(0.001)
    run.save(tmp_path / "moved")
    odds = before / (1 - before) * (0.001 / 0.999) / (prior / (1 - prior))
    after = it.load_run(tmp_path / "moved").predict(new).p_fraud
    assert after.tolist() == pytest.approx((odds / (1 + odds)).tolist(), rel=1e-3)
    assert (tmp_path / "moved/config.yaml").read_text() == (
        STORED / f"{name}-run/config.yaml"
    ).read_text()


def test_the_runs_calibrator_knows_the_rate_and_gives_the_probabilities(run):
    assert run.calibrator.prior[1].item() == pytest.approx(0.125, abs=0.002)
    x = run.schema.encoder.encode(run.schema.read_table(NEW, run.schema.options))
    assert run.calibrator(run.logits(x))[:, 1].tolist() == pytest.approx(
        run.predict(NEW).p_fraud.tolist()
    )
    if isinstance(run.model, it.TableModel):  # whose members are calibrated already
        torch.testing.assert_close(
            run.calibrator(run.logits(x)).float(), run.model.predict_proba(x), rtol=0.05, atol=1e-3
        )


def test_an_ensemble_refuses_reordered_columns_also_after_loading():
    frame = NEW[["amount", "risk"]].fillna(0)
    model = it.TableModel(2, 2, folds=2, steps=20).fit(frame, NEW.label == "fraud")
    loaded = it.TableModel(2, 2, folds=2)
    loaded.load_state_dict(model.state_dict())
    for each in model, loaded:
        assert each.predict_proba(frame).equal(model.predict_proba(frame.to_numpy()))
        for other in frame.iloc[:, ::-1], pl.from_pandas(frame.iloc[:, ::-1]):
            with pytest.raises(ValueError, match=r"x\[model.columns\]"):
                each.predict_proba(other)
