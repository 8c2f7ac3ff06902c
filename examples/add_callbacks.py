"""Rebalance, calibrate and decide by cost, on a LightningModule that knows nothing of imbtrain."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import imbtrain as it


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


L.seed_everything(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16).float(), torch.tensor(digits == 8).long()
train, val, test = (TensorDataset(x[start::3], y[start::3]) for start in range(3))
model = Model()

costs = it.CostMatrix.binary(fp=1, fn=50)
calibrate = it.Calibrate("head", costs=costs)
loader = DataLoader(train, batch_size=64, sampler=it.UnderSampler(train.tensors[1], ratio=0.25))
trainer = L.Trainer(
    callbacks=[it.EmbeddingSMOTE("head"), calibrate],
    max_epochs=20,
    check_val_every_n_epoch=5,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, loader, DataLoader(val, batch_size=256))

x, y = test.tensors
logits = model.eval()(x).detach()
print(f"Rate of eights: {y.float().mean():.3f}")
print(f"Mean probability: {calibrate.probabilities(logits)[:, 1].mean():.3f}")
for name, actions in (("argmax", logits.argmax(1)), ("least cost", calibrate.decide(logits))):
    print(f"Cost a row by {name}: {costs.incurred(actions, y).mean():.3f}")
