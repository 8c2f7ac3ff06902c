"""The private names that imbtrain.launchers uses still exist, and nothing else uses them."""

import ast
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, SequentialSampler

from imbtrain import launchers

# Each name, with the way to its owner from a Trainer in mid-fit.
FROM_TRAINER = {
    "_combined_loader": "fit_loop",
    "_combined_loader_states_to_load": "fit_loop",
    "_last_train_dl_reload_epoch": "fit_loop",
    "_data_fetcher": "fit_loop",
    "_data_source": "fit_loop.epoch_loop.val_loop",
    "_on_before_batch_transfer": "lightning_module",
    "_requires_distributed_sampler": "_data_connector",
}
# Those of other owners have a test each, below.
PINNED = {*FROM_TRAINER, "_sampler", "_shared_state", "_dataset", "_DataConnector"}


def private_names(path):
    """The private names that a file looks up, other than on ``self``."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return {name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)}


def test_every_private_name_is_pinned_and_used_in_one_file():
    home = Path(launchers.__file__)
    assert private_names(home) == PINNED
    for path in set(home.parent.rglob("*.py")) - {home}:
        assert not private_names(path) & PINNED, path


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_trainer_in_mid_fit(package):
    pl, found = import_module(package), {}

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def val_dataloader(self):
            return DataLoader(range(3))

        def validation_step(self, batch):
            pass

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + 10

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * 2

        def on_train_start(self):
            found["not yet built"] = self.trainer.val_dataloaders is None
            launchers.build_validation_loaders(self.trainer)
            found["built"] = self.trainer.num_val_batches == [3]

        def training_step(self, batch):
            for name, way in FROM_TRAINER.items():
                found[name] = hasattr(attrgetter(way)(self.trainer), name)
            found["read ahead"] = hasattr(self.trainer.fit_loop._data_fetcher, "batches")
            found["transferred"] = launchers.transferred(self.trainer, torch.tensor(1)) == 22
            return self.weight * 1

    trainer = pl.Trainer(accelerator="cpu", max_steps=1, check_val_every_n_epoch=2, barebones=True)
    trainer.fit(Module(), DataLoader(range(4)))
    assert found
    assert [name for name, holds in found.items() if not holds] == []


@pytest.mark.parametrize(("module", "name"), launchers._SAMPLER_INJECTORS.items())
def test_the_check_that_decides_to_inject_a_sampler(module, name):
    assert callable(getattr(import_module(module), name)._requires_distributed_sampler)


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_the_wrapper_of_a_users_sampler(package):
    wrap = import_module(f"{package}.utilities.distributed").DistributedSamplerWrapper
    own = SequentialSampler(range(4))
    assert launchers.unwrapped_sampler(wrap(own, num_replicas=2, rank=0)) is own
    assert launchers.unwrapped_sampler(own) is own


def test_accelerates_state():
    assert isinstance(pytest.importorskip("accelerate.state").AcceleratorState._shared_state, dict)


def test_the_dataset_of_a_loaders_iterator():
    rows = range(4)
    assert iter(DataLoader(rows))._dataset is rows
