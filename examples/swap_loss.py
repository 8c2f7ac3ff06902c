"""Change only the loss, and see what the plain argmax then costs."""

import lightning as L
import torch
from sklearn.datasets import make_classification
from torch import nn
from torch.utils.data import TensorDataset

import imbtrain as it

x, y = make_classification(20_000, n_informative=5, weights=[0.98], flip_y=0, random_state=0)
x, y = torch.tensor(x).float(), torch.tensor(y)
train, (test_x, test_y) = TensorDataset(x[:5000], y[:5000]), (x[5000:], y[5000:])

costs = it.CostMatrix.binary(fp=1, fn=50)
losses = [
    nn.CrossEntropyLoss(),
    it.CostWeightedCrossEntropy(costs),
    it.ExpectedCostLoss(costs),
    it.LogitAdjustedLoss(counts=train.tensors[1].bincount()),
]
for loss in losses:
    L.seed_everything(0)
    model = it.Classifier(it.MLP(20, 2), loss)
    trainer = L.Trainer(max_epochs=8, logger=False, enable_checkpointing=False)
    trainer.fit(model, it.DataLoader(train, batch_size=256, shuffle=True))
    actions = model.eval()(test_x).argmax(1)
    print(f"Cost a row with {type(loss).__name__}: {costs.incurred(actions, test_y).mean():.3f}")
