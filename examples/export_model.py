"""Export the best checkpoint, its calibrator and its costs as model.pt2, which needs only torch."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import TensorDataset

import imbtrain as it

L.seed_everything(0)
x = torch.randn(20_000, 8)
y = (2 * x[:, 0] - 6).sigmoid().bernoulli().long()
train, val = TensorDataset(x[::2], y[::2]), TensorDataset(x[1::2], y[1::2])

costs = it.CostMatrix.binary(fp=1, fn=20)
best = ModelCheckpoint(monitor="val/cost")
trainer = L.Trainer(callbacks=[it.Calibrate(costs=costs), best], max_epochs=10, logger=False)
loader = it.DataLoader(train, 128, sampler=it.UnderSampler(y[::2], ratio=0.25))
trainer.fit(it.Classifier(it.MLP(8, 2)), loader, it.DataLoader(val, 4096))

# A calibrator belongs to one set of weights, so both come from the same checkpoint.
path = best.best_model_path
network = it.Classifier.load_from_checkpoint(path, "cpu", network=it.MLP(8, 2)).network
decider = it.Decider(
    network, it.Calibrate.from_checkpoint(path).calibrator, it.MinExpectedCost(costs)
)
torch.export.save(decider.export(x[:1]), "model.pt2")

# On the server:
served = torch.export.load("model.pt2").module()
result = served(torch.randn(10_000, 8))
print(f"Mean probability: {result['probabilities'][:, 1].mean():.3f}")
print(f"Rows flagged: {result['actions'].sum()}")
