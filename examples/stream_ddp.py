"""Train two processes on a stream in which one event in 10,000 matters."""

import lightning as L
import torch
from torch.utils.data import TensorDataset

import imbtrain as it
from imbtrain.functional.metrics import average_precision

RATE = 1e-4


def events(rows, rate, seed):
    generator = torch.Generator().manual_seed(seed)
    y = (torch.rand(rows, generator=generator) < rate).long()
    return torch.randn(rows, 8, generator=generator) + 1.8 * y[:, None], y


class Log:
    """Stands for files too large for memory, read a chunk at a time. It has no length."""

    def __iter__(self):
        return (events(100_000, RATE, seed) for seed in range(20))


L.seed_everything(0)
# Every rank reads the same log, and keeps its share of one draw.
stream = it.BalancedStream(Log(), ratio=0.05, chunked=True, batch_size=64, sharded=False)
# Validation keeps only one common event in 100, so Calibrate is told the real-life rate.
val = TensorDataset(*events(20_000, 100 * RATE, seed=100))
calibrate = it.Calibrate(prior=RATE)

model = it.Classifier(it.MLP(8, 2), lr=1e-2)
trainer = L.Trainer(
    callbacks=[calibrate],
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=3,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, it.DataLoader(stream, batch_size=None), it.DataLoader(val, batch_size=4096))

if trainer.is_global_zero:
    x, y = events(1_000_000, RATE, seed=101)
    with torch.no_grad():
        probs = calibrate.probabilities(model.eval()(x))
    print(f"Average precision: {average_precision(probs, y):.3f}")
    print(f"Rare events: {y.sum()}")
    print(f"Rare events expected: {probs[:, 1].sum():.0f}")
