"""Naming a method or changing a setting changes the weights, in a run that stops by itself."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import imbtrain as it
from imbtrain import cli
from tests.support import payments, quiet_trainer

TABLE = payments(400).drop(columns=["ref", "day"])
MLP = "network: MLP, patience: 1"
BAG = "ensemble: {use: Bagging, members: 2}"
NOT_METHODS = {"EpochSampler", "RefreshSampler", "Calibrate", "DeferredReweighting"}


@cache
def weights(settings):
    model = it.ImbalancedClassifier(**yaml.safe_load(f"{{{settings}}}"))
    run = model.fit(TABLE.drop(columns="label"), TABLE.label).run_
    return torch.cat([part.detach().flatten() for part in run.model.parameters()])


def named(part, names):
    return [(f"{MLP}, {part}: {name}", MLP) for name in names if name not in NOT_METHODS]


RESAMPLERS = set(it.functional.__all__) - {"Resampled", "knn"}
LOSSES = [name for name in it.losses.__all__ if name.endswith(("Loss", "Entropy"))]
# Each beside the nearest run without it, so that another order of rows cannot pass for an effect.
PAIRS = [
    *named("sampler", [name for name in it.samplers.__all__ if name.endswith("Sampler")]),
    *named("resampler", sorted(RESAMPLERS)),
    *named("callbacks", it.callbacks.__all__),
    *named("loss", [name for name in LOSSES if name not in ("Loss", "CostLoss")]),
    *(
        (f"{MLP}, {part}: {name}", f"{MLP}, {part}: {nearest}")
        for part, nearest, names in [
            ("sampler", "UnderSampler", ["HardNegativeSampler", "ClusterSampler"]),
            ("sampler", "OverSampler", ["SMOTESampler"]),
            ("sampler", "SMOTESampler", ["ADASYNSampler", "BorderlineSMOTESampler"]),
            ("sampler", "UnderSampler", ["{use: UnderSampler, ratio: 0.5}"]),
            ("resampler", "smote", ["adasyn", "borderline_smote", "smote_enn", "smote_tomek"]),
            ("callbacks", "{use: EmbeddingSMOTE, weight: 0}", ["EmbeddingSMOTE"]),
            ("callbacks", "EmbeddingSMOTE", ["EmbeddingADASYN", "EmbeddingBorderlineSMOTE"]),
            ("callbacks", "EmbeddingSMOTE", ["EmbeddingMixup", "EmbeddingSpread"]),
        ]
        for name in names
    ),
    (f"{MLP}, optimizer: Adam", MLP),
    (f"{MLP}, seed: 1", MLP),
    (f"{MLP}, data: {{val_size: 0.4}}", MLP),
    (f"{MLP}, data: {{batch_size: 32}}", MLP),
    (f"{BAG}, data: {{batch_size: 32}}", BAG),
    ("ensemble: {use: Bagging, members: 2, resample: smote}", BAG),
    ("ensemble: {folds: 2}, data: {batch_size: 32}", "ensemble: {folds: 2}"),
]


@pytest.mark.parametrize(("settings", "without"), PAIRS)
def test_it_changes_the_weights(settings, without):
    assert not torch.allclose(weights(settings), weights(without), atol=1e-4)


def test_deferred_weights_start_when_training_would_have_stopped(monkeypatch):
    steps, step = [], it.Classifier.training_step
    spy = lambda self, *batch: steps.append(self.loss.reweighted) or step(self, *batch)  # noqa: E731
    monkeypatch.setattr(it.Classifier, "training_step", spy)
    deferred = f"{MLP}, callbacks: DeferredReweighting, loss: {{use: ClassBalancedLoss, beta: %s}}"
    first = weights(deferred % 0.99)
    assert steps == sorted(steps)
    assert np.mean(steps) == pytest.approx(0.2, abs=0.01)
    assert not torch.allclose(first, weights(deferred % 0.9999), atol=1e-4)


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Two shops with the same rate in real life. The log kept a tenth of one shop's negatives."""
    monkeypatch.setattr("imbtrain.data.streaming._SAMPLE_CELLS", 6000)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"shop": ["a", "b"] * 40_000, "label": 1 * (rng.random(80_000) < 0.004)})
    table["w"] = np.where((table.shop == "a") & (table.label == 0), 10, 1)
    table = table[rng.random(len(table)) < 1 / table.w]
    table.assign(x=rng.normal(size=len(table))).to_parquet(tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


def test_a_streamed_fit_uses_the_weights(log, tmp_path):
    options = "--data.target=label --data.stream=true --data.weight=w --data.test_size=0"
    cli.run(["fit", f"--data.path={log}", *options.split(), "--patience=1", f"--out={tmp_path}/r"])
    rates = it.load_run(tmp_path / "r").predict(pd.DataFrame({"shop": ["a", "b"], "x": 0})).p_1
    assert rates.tolist() == pytest.approx([0.004, 0.004], rel=0.4)


def test_a_datamodule_streams_and_each_epochs_workers_draw_other_rows(log, monkeypatch):
    monkeypatch.setattr("imbtrain.data.streaming._RATIO", 0.5)
    data = it.TableDataModule(log, "label", stream=True, num_workers=1, drop="w")
    loader = data.train_dataloader()
    epochs = [torch.cat([batch.x[batch.y == 0, -1] for batch in loader]) for _ in range(2)]
    assert len(data.train) < 2000
    assert torch.isin(*epochs).float().mean() < 0.1
    calibrate = it.Calibrate()
    quiet_trainer(max_epochs=1, callbacks=[calibrate]).fit(it.Classifier(it.MLP(3, 2)), data)
    assert calibrate.calibrator.prior[1] == pytest.approx(pd.read_parquet(log).label.mean(), 0.3)


def test_a_datamodules_batches_carry_a_samplers_blends_and_weights():
    data = it.TableDataModule(TABLE, "label", sampler=lambda y: it.SMOTESampler(data.train.x, y))
    x, y = (torch.cat(part) for part in zip(*data.train_dataloader(), strict=True))
    assert y.float().mean() == 0.5
    assert not torch.isin(x[:, 0], data.train.x[:, 0]).all()

    data = it.TableDataModule(TABLE, "label", sampler=it.HardNegativeSampler)
    loader = data.train_dataloader()
    loader.sampler.update(1 + 99 * (data.train.x[:, 0] > 0))
    (batch,) = loader
    is_hard = batch.x[batch.y == 0, 0] > 0
    assert (
        batch.weights[batch.y == 0][is_hard].max() < 1 < batch.weights[batch.y == 0][~is_hard].min()
    )


def test_free_text_is_not_taken_for_categories():
    notes = TABLE.assign(note=[f"called about order {i} again" for i in range(400)])
    with pytest.raises(ValueError, match="free text"):
        it.TableDataModule(notes, "label", keep="note")
