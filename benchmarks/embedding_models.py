"""The networks and the module that the embedding benchmarks train."""

import logging
import warnings

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F


class Classifier(L.LightningModule):
    """Cross-entropy, and Adam at a rate that falls along a cosine."""

    def __init__(self, encoder, width, classes):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.encoder(x))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def mlp(features, classes):
    layers = nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()
    return Classifier(nn.Sequential(*layers), 32, classes)


def fit(model, loader, steps, callbacks, accelerator="cpu", **options):
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    trainer = L.Trainer(
        accelerator=accelerator,
        devices=1,
        max_steps=steps,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, loader)
    return model.eval()
