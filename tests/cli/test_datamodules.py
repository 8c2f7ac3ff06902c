"""A user's own DataModule gets samplers, class counts and class names."""

import json
from functools import partial, partialmethod
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split

import imbtrain as it
from imbtrain.experiment.own_loaders import read_labels
from tests.support import PlainModule, blobs

X, Y = blobs([900, 60], spread=1.5)
SEEN = []


class Folder(TensorDataset):
    """As torchvision's data sets are."""

    classes, targets, target_transform = ["sound", "cracked"], Y.tolist(), None


class Data(L.LightningDataModule):
    def __init__(self, listed: bool = True, sampled: bool = False):
        super().__init__()
        self.rows, self.sampled = (Folder if listed else TensorDataset)(X, Y), sampled
        self.class_names = None if listed else Folder.classes

    def train_dataloader(self):
        sampler = it.OverSampler(Y[100:700]) if self.sampled else None
        return DataLoader(Subset(self.rows, range(100, 700)), 32, sampler is None, sampler)

    def val_dataloader(self):
        return DataLoader(Subset(self.rows, range(700, 960)), 128)

    def test_dataloader(self):
        return DataLoader(Subset(self.rows, range(100)), 128)


class Recording(PlainModule):
    def training_step(self, batch, batch_idx):
        SEEN.append(batch[1])
        return super().training_step(batch, batch_idx)


class Counted(it.LogitAdjustedLoss):
    def __init__(self, counts):
        super().__init__(counts)
        SEEN.append(counts)


@pytest.fixture
def fit(imbtrain):
    SEEN.clear()
    return lambda options: imbtrain(f"fit --datamodule {__name__}.Data {options} --out run")


@pytest.mark.parametrize("listed", ["true", "false"])
def test_a_sampler_draws_from_its_dataset_and_classes_have_their_names(listed, fit):
    costs = "--costs.actions '{pass: {sound: 0, cracked: 9}, scrap: {sound: 1, cracked: 0}}'"
    method = f"--module {__name__}.Recording --sampler UnderSampler --trainer.max_epochs 3"
    fit(f"--datamodule.listed {listed} {method} {costs}")
    rare = int(Y[100:700].sum())
    assert torch.cat(SEEN).bincount().tolist() == [3 * rare] * 2
    assert list(json.loads(Path("run/metrics.json").read_text())["classes"]) == Folder.classes


@pytest.mark.parametrize("sampler", ["", "--sampler OverSampler", "--datamodule.sampled true"])
def test_a_loss_gets_the_counts_that_are_drawn(sampler, fit):
    network = "--network MLP --network.in_features 6 --trainer.max_epochs 1"
    fit(f"{network} --loss {__name__}.Counted {sampler}")
    counts = Y[100:700].bincount().tolist()
    assert SEEN[0].tolist() == ([counts[0]] * 2 if sampler else counts)


def test_a_second_sampler_is_refused(fit):
    with pytest.raises(ValueError, match="a sampler of its own"):
        fit(f"--datamodule.sampled true --module {__name__}.Recording --sampler UnderSampler")


class Resplit(Data):
    """It splits at random in every setup, relabels its rows, and sorts its batches."""

    def __init__(self):
        super().__init__()
        self.rows = Folder(X, 1 - Y)

    def setup(self, stage):
        self.parts = random_split(self.rows, [0.6, 0.2, 0.2])
        SEEN.append(torch.tensor(self.parts[0].indices))

    def loader(self, part):
        def by_size(items):
            return default_collate(sorted(items, key=lambda item: float(item[0].norm())))

        return DataLoader(self.parts[part], 32, collate_fn=by_size)

    train_dataloader, val_dataloader, test_dataloader = map(
        partial(partialmethod, loader), range(3)
    )


def test_every_setup_splits_alike_and_labels_are_those_of_the_batches(imbtrain):
    SEEN.clear()
    method = f"--module {__name__}.Recording --sampler UnderSampler --trainer.max_epochs 1"
    imbtrain(f"fit --datamodule {__name__}.Resplit {method} --out run")
    first, second, *batches, last = SEEN
    assert first.tolist() == second.tolist() == last.tolist()
    assert torch.cat(batches).bincount().tolist() == [int(Y[first].sum())] * 2
    assert list(json.loads(Path("run/metrics.json").read_text())["classes"]) == ["0", "1"]


@pytest.mark.filterwarnings("error:.*RefreshSampler")
def test_hard_negatives_are_mined(fit, monkeypatch):
    started = []
    monkeypatch.setattr(
        it.RefreshSampler, "on_fit_end", lambda *_: started.append(1), raising=False
    )
    fit(
        "--network MLP --network.in_features 6 --sampler HardNegativeSampler --trainer.max_epochs 4"
    )
    assert started


def test_labels_of_tokens_are_not_gathered():
    rows = [(torch.zeros(length, 6), torch.zeros(length).long()) for length in (3, 5)]
    assert read_labels(DataLoader(rows)) is None
