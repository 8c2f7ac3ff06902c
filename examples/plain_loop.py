"""Rebalance, calibrate and decide by cost in a loop of your own, without Lightning."""

import torch
from sklearn.datasets import make_classification
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import imbtrain as it

torch.manual_seed(0)
x, y = make_classification(30_000, n_informative=5, weights=[0.98], flip_y=0, random_state=0)
x, val_x, test_x = torch.tensor(x).float().chunk(3)
y, val_y, test_y = torch.tensor(y).chunk(3)

network = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer = torch.optim.Adam(network.parameters(), 1e-2)
loader = DataLoader(TensorDataset(x, y), 128, sampler=it.UnderSampler(y, ratio=0.5, seed=0))
for _ in range(30):  # each pass draws other common rows
    for rows, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(rows), labels).backward()
        optimizer.step()

with torch.no_grad():
    calibrator = it.Calibrator(2).fit(network(val_x), val_y)
    logits = network(test_x)
probs = calibrator(logits)
costs = it.CostMatrix.binary(fp=1, fn=20)
savings = it.Savings(costs)(it.MinExpectedCost(costs)(probs), test_y)

print(f"Rate of class 1: {test_y.float().mean():.3f}")
print(f"Mean score before calibration: {logits.softmax(1)[:, 1].mean():.3f}")
print(f"Mean probability: {probs[:, 1].mean():.3f}")
print(f"Savings over the best constant action: {savings:.3f}")
