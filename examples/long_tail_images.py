"""Train a small CNN on a long tail of digits, with and without a callback."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import imbtrain as it


def cnn():
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 10))


L.seed_everything(0)
pixels, digits = load_digits(return_X_y=True)
order = torch.randperm(len(digits))
x, y = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8)[order], torch.tensor(digits)[order]

# Training has 120 zeros, down to 3 nines. Each digit's last 50 images are for the test.
by_digit = [torch.where(y == digit)[0] for digit in range(10)]
train = torch.cat([rows[: round(120 / 1.5**digit)] for digit, rows in enumerate(by_digit)])
test = torch.cat([rows[-50:] for rows in by_digit])

for name, callbacks in {"plain": [], "EmbeddingMixup": [it.EmbeddingMixup()]}.items():
    L.seed_everything(0)
    model = it.Classifier(cnn())
    trainer = L.Trainer(
        callbacks=callbacks, max_epochs=30, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, it.DataLoader(TensorDataset(x[train], y[train]), 64, shuffle=True))
    right = (model.eval()(x[test]).argmax(1) == y[test]).float()
    print(f"Accuracy, {name}: {right.mean():.3f}")
    print(f"Accuracy on the three rarest, {name}: {right[y[test] >= 7].mean():.3f}")
