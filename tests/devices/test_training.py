"""Losses, callbacks, ensembles and the commands on a GPU."""

import json
import shlex
from contextlib import contextmanager
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from matplotlib.figure import Figure
from scipy.sparse import csr_array
from torch.utils.data import DataLoader, TensorDataset

import imbtrain as it
from imbtrain import cli
from tests.devices.pretend import pretend
from tests.ensembles.test_contract import NAMES as ENSEMBLES
from tests.ensembles.test_contract import build as build_ensemble
from tests.losses.test_contract import NAMES as LOSSES
from tests.losses.test_contract import build as build_loss
from tests.support import PlainModule, blobs, payments, quiet_trainer

X, Y = blobs([600, 40], spread=1.5)
ROWS = TensorDataset(X, Y, 1 + 30 * X[:, 1].abs())


def priced(batch):
    return it.CostMatrix.binary(fp=1, fn=batch[2])


CALLBACKS = {
    "EmbeddingSMOTE": lambda: it.EmbeddingSMOTE(clean="enn"),
    "EmbeddingBorderlineSMOTE": it.EmbeddingBorderlineSMOTE,
    "EmbeddingADASYN": lambda: it.EmbeddingADASYN(clean="tomek", guard=True, metric="cosine"),
    "EmbeddingMixup": it.EmbeddingMixup,
    "EmbeddingSpread": lambda: it.EmbeddingSpread(refit=False),
    "Calibrate": lambda: it.Calibrate(costs=priced, weights=2, segments=4),
    "DeferredReweighting": it.DeferredReweighting,
    "RefreshSampler": lambda: it.RefreshSampler(1),
}


def fit(callbacks, device, module=None, steps=40, resume=None, **options):
    torch.manual_seed(0)
    if module is None:
        module = it.Classifier(it.MLP(6, 2), it.Loss(pos_weight=2.0), lr=0.02)
    rows, sampler = ROWS, it.UnderSampler(Y, 0.1, seed=0)
    if any(isinstance(callback, it.RefreshSampler) for callback in callbacks):
        hard = it.HardNegativeSampler(Y, 0.1, seed=0)
        rows, sampler = (
            hard.wrap(it.Interpolated(ROWS)),
            it.SMOTESampler(X, Y, undersampler=hard, seed=0),
        )
    trainer = quiet_trainer(
        accelerator=device.type, devices=1, max_steps=steps, callbacks=callbacks, **options
    )
    train = it.DataLoader(rows, 55, sampler=sampler)
    trainer.fit(module, train, it.DataLoader(ROWS, 640), ckpt_path=resume)
    return module


def recall(logits):
    return (logits.argmax(1).cpu()[Y == 1] == 1).float().mean()


def test_every_callback_is_tried():
    assert CALLBACKS.keys() == set(it.callbacks.__all__)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_trains_and_resumes(name, gpu, tmp_path):
    saver = ModelCheckpoint(tmp_path, "midway", every_n_train_steps=23)
    unbroken = fit([CALLBACKS[name](), saver], gpu, enable_checkpointing=True)
    resumed = fit([CALLBACKS[name]()], gpu, resume=tmp_path / "midway.ckpt")
    assert recall(unbroken(X)) > 0.9
    torch.testing.assert_close(resumed(X), unbroken(X), rtol=1e-3, atol=1e-3)


def test_what_callbacks_give_after_a_fit(gpu):
    smote, calibrate = it.EmbeddingSMOTE(), CALLBACKS["Calibrate"]()
    module = fit([smote, calibrate], gpu).to(gpu)
    logits = module(X.to(gpu)).detach()
    actions = calibrate.decide(logits, priced([t.to(gpu) for t in ROWS.tensors]))
    assert actions.device == calibrate.probabilities(logits).device == gpu
    assert actions.cpu()[Y == 1].float().mean() > 0.9
    assert smote.stats()["synthetic_rows"].min() > 0
    assert len(smote.plot(ax=Figure().subplots())[1].collections) == 4
    features = it.embed(module, DataLoader(ROWS, 320)).tensors[0]
    torch.testing.assert_close(features, module.cpu().network.encoder(X), rtol=1e-4, atol=1e-4)


def loss_calls(name, device):
    """Calls of one loss in each form that it takes, with their tensors on ``device``."""
    generator = torch.Generator().manual_seed(0)
    logits, amounts = torch.randn(2, 32, 3, generator=generator).to(device)
    y, weights = (amounts[:, 0] > 0).long(), amounts[:, 1].abs()
    logits.requires_grad_()
    calls = [
        partial(build_loss(name, 3), logits, y + y),
        partial(build_loss(name, 3, label_smoothing=0.1), logits, amounts.softmax(1), weights),
        partial(build_loss(name, pos_weight=2.0), logits[:, 0], y, torch.arange(32.0).double()),
        partial(build_loss(name, labels=3), logits, (amounts > 0).float()),
    ]
    if isinstance(loss := build_loss(name), it.losses.CostLoss):
        on_cpu, bare = weights.cpu(), type(loss)()
        for miss in (weights, on_cpu, weights[0], 9):
            calls.append(
                lambda m=miss: loss(logits[:, :2], y, costs=it.CostMatrix.binary(fp=1, fn=m))
            )
            calls.append(
                lambda m=miss: bare(logits[:, 0], y, costs=it.CostMatrix.binary(fp=1, fn=m))
            )
    return logits, calls


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_are_those_of_the_cpu(name, gpu):
    results = []
    for device in (gpu, "cpu"):
        logits, calls = loss_calls(name, device)
        values = [call() for call in calls]
        results.append([(v.cpu(), torch.autograd.grad(v, logits)[0].cpu()) for v in values])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.fixture
def cuda():
    """A CUDA device, and a context that lists the waits on it; a real one raises at the first."""

    @contextmanager
    def on_a_real_device():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield []
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextmanager
    def on_the_pretend_device():
        mode.waits = waits = []
        yield waits
        mode.waits = []

    if torch.cuda.is_available():
        yield torch.device("cuda"), on_a_real_device
    else:
        with pretend("cuda") as mode:
            yield mode.device, on_the_pretend_device


@pytest.mark.parametrize("name", LOSSES)
def test_no_loss_waits_on_the_host(name, cuda):
    device, watch = cuda
    calls = loss_calls(name, device)[1]
    with watch() as waits:
        for call in calls:
            call().backward()
    assert not waits


@pytest.mark.parametrize("costs_by_row", [False, True])
@pytest.mark.parametrize("name", CALLBACKS)
def test_no_ordinary_step_waits_on_the_host(name, costs_by_row, cuda):
    device, watch = cuda
    waits = []

    class Watch(L.Callback):
        """As the first callback it opens each step, and its twin as the last closes it."""

        def on_train_batch_start(self, trainer, *_):
            if self is first and 33 < trainer.global_step < 50:  # the last step refits
                self.watching = watch()
                waits.append(self.watching.__enter__())

        def on_train_batch_end(self, *_):
            if self is not first and (watching := vars(first).pop("watching", None)):
                watching.__exit__(None, None, None)

    module, first = None, Watch()
    if costs_by_row and name != "Calibrate":  # which refuses such a loss
        module = it.Classifier(it.MLP(6, 2), it.CostWeightedCrossEntropy(unit=1), costs=priced)
    fit([first, CALLBACKS[name](), Watch()], device, module, steps=51)
    assert waits == [[]] * 16


@pytest.mark.parametrize("name", ENSEMBLES)
@pytest.mark.parametrize("sparse", [False, True])
def test_an_ensemble_trains_and_predicts(name, sparse, gpu):
    x = csr_array(X.numpy()) if sparse else X.to(gpu)
    model = build_ensemble(name, steps=20).to(gpu)
    model.fit(x, Y.to(gpu), weights=ROWS.tensors[2].to(gpu), trainer={"accelerator": gpu.type})
    probs = model.predict_proba(x)
    assert probs.device == gpu
    assert (probs.argmax(1).cpu() == Y).float().mean() > 0.95
    torch.testing.assert_close(probs.cpu(), model.cpu().predict_proba(X), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_an_ensemble_on_the_cpu_leaves_the_gpu_alone(kind):
    with pretend(kind) as device:
        build_ensemble("Bagging", steps=20).fit(X, Y, trainer={"accelerator": "cpu"})
    assert not device.touched


class Payments(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(X, Y), 64)

    val_dataloader = test_dataloader = train_dataloader


class Watched(PlainModule):
    devices = set()  # noqa: RUF012

    def forward(self, x):
        self.devices.add(x.device)
        return super().forward(x)


@pytest.fixture
def imbtrain(tmp_path, monkeypatch):
    monkeypatch.setattr("imbtrain.cli.report._charts", lambda outcome: {})
    monkeypatch.chdir(tmp_path)
    payments(400).to_csv("rows.csv", index=False)
    return lambda command: cli.run(shlex.split(command))


TABLE = "--data.path rows.csv --data.target label --costs.fp 10 --costs.fn amount"


@pytest.mark.parametrize(
    "method",
    [
        "--ensemble.folds 2",
        "--network MLP --decision BestThreshold --data.true_rate 0.05",
        "--loss CostWeightedCrossEntropy --sampler SMOTESampler",
    ],
)
def test_fit_predict_and_evaluate(imbtrain, method, gpu, tmp_path):
    imbtrain(f"fit {TABLE} {method} --trainer.max_steps 50 --out run")
    imbtrain("predict run rows.csv --out scored.csv")
    imbtrain("evaluate run rows.csv --allow_seen --out report")
    assert json.loads((tmp_path / "report/metrics.json").read_text())["roc_auc"] > 0.8
    on_cpu = it.load_run("run").predict("rows.csv")
    assert (it.load_run("run").to(gpu).predict("rows.csv").decision == on_cpu.decision).all()


def test_compare(imbtrain, gpu, tmp_path):
    imbtrain(f"compare {TABLE} --methods embedding --folds 2 --trainer.max_steps 20 --out methods")
    assert json.loads((tmp_path / "methods/metrics.json").read_text())["failed"] == {}


def test_the_estimator(imbtrain, gpu):
    rows, trainer = payments(400), {"accelerator": gpu.type, "max_steps": 30}
    model = it.ImbalancedClassifier(network="MLP", trainer=trainer, data={"target": "label"})
    assert model.fit(rows).score(rows, rows.label) > 0.7


def test_a_table_datamodule(imbtrain, gpu):
    data = it.TableDataModule("rows.csv", "label", weight="amount", sampler=it.UnderSampler)
    trainer = quiet_trainer(accelerator=gpu.type, max_steps=30, callbacks=[it.Calibrate()])
    trainer.fit(it.Classifier(it.MLP(data.in_features, 2), lr=0.02), data)
    assert trainer.callback_metrics["val/ap"] > 0.3


def test_a_users_datamodule_is_scored_on_the_device(imbtrain, gpu, monkeypatch):
    monkeypatch.setattr(Watched, "devices", set())
    parts = f"--module {__name__}.Watched --datamodule {__name__}.Payments"
    imbtrain(f"fit {parts} --trainer.max_steps 20 --out run")
    assert Watched.devices == {gpu}
