"""Approve, review or block each payment, when a missed fraud costs the payment's amount."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import TensorDataset

import imbtrain as it


def payments(rows):
    x, amount = torch.randn(rows, 8), (4 + torch.randn(rows)).exp()
    fraud = (2 * x[:, 0] + 2 * x[:, 1].abs() - 9).sigmoid().bernoulli().long()
    return TensorDataset(x, fraud, amount)


def costs_of(batch):
    """Each action's cost for an honest payment, and for a fraud."""
    amount = batch[2]
    return it.CostMatrix.from_actions({"approve": [0, amount], "review": [3, 3], "block": [20, 0]})


L.seed_everything(0)
train, val, test = payments(50_000), payments(20_000), payments(50_000)

# The network learns probabilities. Costs enter only in the decision.
model = it.Classifier(nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 2)), lr=1e-2)
calibrate = it.Calibrate(costs=costs_of)
trainer = L.Trainer(
    callbacks=[calibrate],
    max_epochs=20,
    check_val_every_n_epoch=10,
    logger=False,
    enable_checkpointing=False,
)
sampler = it.UnderSampler(train.tensors[1], ratio=0.1)
trainer.fit(model, it.DataLoader(train, 256, sampler=sampler), it.DataLoader(val, 4096))

x, fraud, _ = test.tensors
costs = costs_of(test.tensors)
probs = calibrate.probabilities(model.eval()(x).detach())
policies = {
    "approving all": torch.zeros_like(fraud),
    "blocking above 0.5": torch.where(probs[:, 1] > 0.5, 2, 0),
    "least cost": it.MinExpectedCost()(probs, costs),
    "least cost, 500 reviews": it.Budget(action="review", limit=500)(probs, costs),
}
for name, actions in policies.items():
    print(f"Cost a payment by {name}: {costs.incurred(actions, fraud).mean():.3f}")
    print(f"Reviews by {name}: {(actions == 1).sum()}")
