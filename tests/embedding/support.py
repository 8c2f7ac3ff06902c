"""Modules and a short fit that the embedding tests share."""

import warnings

import torch
from torch.utils.data import DataLoader, TensorDataset

from imbtrain.callbacks.embedding import (
    EmbeddingADASYN,
    EmbeddingBorderlineSMOTE,
    EmbeddingMixup,
    EmbeddingSMOTE,
    EmbeddingSpread,
)
from tests.support import PlainModule, blobs, quiet_trainer

METHODS = [
    EmbeddingSMOTE,
    EmbeddingBorderlineSMOTE,
    EmbeddingADASYN,
    EmbeddingSpread,
    EmbeddingMixup,
]


class Module(PlainModule):
    """Takes its loss from outside, and starts from the same weights each time."""

    def __init__(self, outputs=2, criterion=None, **options):
        torch.manual_seed(0)
        super().__init__(outputs=outputs, **options)
        self.criterion = criterion

    def loss(self, logits, y):
        return super().loss(logits, y) if self.criterion is None else self.criterion(logits, y)


def stepping(step, base=Module, **options):
    """A module whose training step is ``step(module, x, y)``."""

    class Custom(base):
        def training_step(self, batch):
            return step(self, *batch)

    return Custom(**options)


def loader(sizes=(1216, 64), batch_size=64, **options):
    return DataLoader(TensorDataset(*blobs(sizes, spread=0.6)), batch_size, **options)


def fit(callbacks, module=None, data=None, steps=20, ckpt_path=None, **options):
    module = Module() if module is None else module
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    trainer = quiet_trainer(callbacks=callbacks, max_steps=steps, **options)
    warnings.filterwarnings("ignore", ".*but have no `val_dataloader`")
    trainer.fit(module, loader() if data is None else data, ckpt_path=ckpt_path)
    return module


def recalls(module, classes=2):
    x, y = blobs([1000] * classes, spread=0.6, seed=1)
    logits = module.eval()(x.to(module.head.weight))
    predicted = (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)
    return y[predicted == y].bincount(minlength=classes) / 1000


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
