"""Stacked members, what they are fed, and how long they train."""

import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from imbtrain.ensembles import Bagging
from imbtrain.ensembles.batches import MemberBatches
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.schedule import MIN_STEPS, LossHistory
from imbtrain.ensembles.stacked import StackedModules
from imbtrain.models import MLP
from imbtrain.training.rows import Rows
from tests.support import ROOT, blobs


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(x.flatten(1)).tanh()))


def convolutional():
    return nn.Sequential(nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(8, 2))


@pytest.mark.filterwarnings("ignore:The members run one by one")
@pytest.mark.parametrize("network", [convolutional, Tied, Recurrent])
def test_stacked_members_compute_and_learn_what_they_would_alone(network):
    torch.manual_seed(0)
    members, x = [network() for _ in range(3)], torch.randn(3, 10, 2, 3)
    stack = StackedModules(copy.deepcopy(members), 2)
    together, apart = stack(x), torch.stack([m(rows) for m, rows in zip(members, x, strict=True)])
    torch.testing.assert_close(together, apart)
    (together.square().sum() + apart.square().sum()).backward()
    for name, stacked in stack.stacked.named_parameters():
        expected = torch.stack([member.get_parameter(name).grad for member in members])
        torch.testing.assert_close(stacked.grad, expected, atol=1e-4, rtol=1e-4)
    for name, stacked in stack.stacked.named_buffers():
        torch.testing.assert_close(stacked, torch.stack([m.get_buffer(name) for m in members]))
    assert stack.batched == (network is not Recurrent)


@pytest.mark.filterwarnings("ignore:The members run one by one")
@pytest.mark.parametrize(
    "network",
    [convolutional, Recurrent, lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 1), nn.Flatten(0))],
)
def test_any_network_can_be_bagged(network):
    x, y = blobs([300, 40], spread=2)
    x = x.view(-1, 2, 3)
    model = Bagging(network, 2, members=3, resample="smote", steps=60, lr=0.03, seed=0).fit(x, y)
    assert (model(x).argmax(1) == y).float().mean() > 0.97


def test_a_bad_network_is_refused():
    x, y = blobs([30, 10])
    shared = MLP(6, 2)
    with pytest.raises(TypeError, match="Pass a function"):
        Bagging(shared, 2)
    with pytest.raises(ValueError, match="share a layer"):
        Bagging(lambda: nn.Sequential(shared), 2)
    with pytest.raises(ValueError, match="one output for each class"):
        Bagging(partial(MLP, 6, 3), 2).fit(x, y)
    with pytest.raises(ValueError, match="diverged"):
        Bagging(partial(MLP, 6, 2), 2, lr=1e20).fit(x, y)


@pytest.mark.parametrize("resample", ["under", "over", "smote", "borderline", "adasyn"])
def test_each_member_is_fed_its_own_mix_of_its_own_rows(resample, monkeypatch):
    # Each row is a corner of a simplex, so a blend shows both of its parents.
    y = (torch.arange(220) % 11 == 0).long()
    rows = Rows.checked(torch.eye(220), y, 2)
    monkeypatch.setattr(Rows, "flags", [])  # or its columns would count as one-hot
    fit = CrossFit(rows, 4, 0, {}, None)
    draws = [fit.draws(pool, resample, 0.5) for pool in fit.pools]
    x, labels, _ = (
        torch.cat(part, 1) for part in zip(*MemberBatches(rows, draws, 45), strict=True)
    )
    for member, held in enumerate(fit.held):
        assert not x[member][:, held].any()
        assert labels[member].float().mean() == pytest.approx(1 / 3, abs=0.01)
        torch.testing.assert_close(x[member] @ y.float(), labels[member].float())
    assert ((x > 0).sum(2) == 2).any() == (resample not in ("under", "over"))


def test_a_members_blends_keep_one_hot_columns_whole():
    x, y = blobs([200, 20])
    levels = torch.eye(3)[torch.arange(220) % 3]
    fit = CrossFit(rows := Rows.checked(torch.cat([levels, x], 1), y, 2), 2, 0, {}, None)
    fed = torch.cat(
        [x[0] for x, *_ in MemberBatches(rows, [fit.draws(fit.pools[0], "smote", 1)], 45)]
    )
    assert fed[:, :3].unique(dim=0).equal(torch.eye(3).flip(0))
    assert not torch.isin(fed[:, 3], x[:, 0]).all()


def test_training_stops_some_time_after_the_last_gain_and_keeps_the_last_good_weights():
    progress, kept = LossHistory(), []
    for step, loss in [(20, 0.5), (100, 0.4), (200, 0.3), (260, 0.3003), (320, 0.32)]:
        kept.append(progress.record(step, loss))
        assert not progress.finished
    assert kept == [True, True, True, True, False]
    progress.record(400, 0.33)
    assert progress.finished


def test_it_stops_early_on_noise_and_late_on_a_hard_rule(tmp_path):
    x = torch.randn(3000, 6, generator=torch.Generator().manual_seed(0))
    last_steps = []
    for y in (torch.arange(3000) % 10 == 0, x[:, 0] * x[:, 1] * x[:, 2] > 0.5):
        logger = CSVLogger(tmp_path)
        model = Bagging(partial(MLP, 6, 2), 2, members=3, seed=0)
        model.fit(x, y, trainer={"logger": logger, "max_steps": 600})
        logged = np.genfromtxt(f"{logger.log_dir}/metrics.csv", delimiter=",", names=True)
        last_steps.append(logged["step"].max())
    assert MIN_STEPS <= last_steps[0] < 500
    assert last_steps[1] == 600


TWO_RANKS = """
import sys
import pytest
import torch
from imbtrain.ensembles import RUSBoost, TableModel
from imbtrain.models import MLP
from tests.support import blobs

x, y = blobs([300, 40], spread=2)
trainer = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": 40}
models = TableModel(6, 2, folds=3, seed=0), RUSBoost(lambda: MLP(6, 2), 2, rounds=2, seed=0)
for model in models:
    model.fit(x, y, trainer=trainer, checkpoints=sys.argv[1])
rank = torch.distributed.get_rank()
torch.save([model(x).detach() for model in models], f"{sys.argv[1]}/{rank}.pt")
with pytest.raises(ValueError, match="different seeds"):
    TableModel(6, 2, folds=2, seed=rank).fit(x, y, trainer=trainer)
"""


def test_two_ranks_end_with_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "train.py").write_text(TWO_RANKS)
    subprocess.run([sys.executable, tmp_path / "train.py", tmp_path], check=True, timeout=240)
    _, y = blobs([300, 40], spread=2)
    for first, second in zip(*(torch.load(tmp_path / f"{r}.pt") for r in (0, 1)), strict=True):
        assert torch.equal(first, second)
        assert (first.argmax(1) == y).float().mean() > 0.95


def test_serving_loads_neither_lightning_nor_scikit_learn():
    code = (
        "import sys, imbtrain.ensembles; sys.exit(bool({'lightning', 'sklearn'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
