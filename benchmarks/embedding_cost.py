"""What the embedding callbacks add to a fit in a real Trainer, refits included.

python -m benchmarks.embedding_cost [CASE ...] [--accelerator cuda]
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertModel

import imbtrain as it
from benchmarks import long_tails
from benchmarks.embedding_models import Classifier, fit, mlp
from benchmarks.fine_tuning import FineTuned
from benchmarks.timing import print_header, print_row

STEPS, TURN = 2000, 50

METHODS = {
    "none": lambda: [],
    "SMOTE": lambda: [it.EmbeddingSMOTE()],
    "Borderline": lambda: [it.EmbeddingBorderlineSMOTE()],
    "ADASYN": lambda: [it.EmbeddingADASYN()],
    "Mixup": lambda: [it.EmbeddingMixup()],
    "Spread": lambda: [it.EmbeddingSpread()],
}


def cnn(classes):
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return Classifier(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), 128, classes)


class Tagger(Classifier):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())


def tagger(classes):
    return Tagger(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256)), 256, classes)


def data(rows, shape, classes):
    """Random rows, with class sizes that fall to a hundredth."""
    shares = 0.01 ** torch.linspace(0, 1, classes)
    y = torch.multinomial(shares, torch.Size(rows).numel(), replacement=True).view(rows)
    return TensorDataset(torch.randn(*rows, *shape), y)


def pretrained(name, classes):
    return FineTuned(long_tails.encoder(name, whole=True), classes, STEPS)


def untrained_bert(classes):
    """BERT-base with random weights, which cost as much as real ones."""
    return FineTuned(long_tails.TextEncoder(BertModel(BertConfig())), classes, STEPS, width=768)


def words(rows, classes):
    """Random token ids cost as much as real ones."""
    y = data(rows, (1,), classes).tensors[1]
    return TensorDataset(torch.randint(1000, 20_000, (*rows, long_tails.TOKENS)), y)


ROWS, IMAGES = partial(data, (65536,), (32,)), partial(data, (4352,), (3, 32, 32))
PATCHES = (long_tails.PIXELS // 14) ** 2 + 1, long_tails.WIDTH
# The network, its data, the classes, the batch size and the loader.
CASES = {
    "mlp": (partial(mlp, 32), ROWS, 2, 256, DataLoader),
    "mlp_fast_loader": (partial(mlp, 32), ROWS, 2, 256, it.DataLoader),
    "cnn1000": (cnn, IMAGES, 1000, 128, DataLoader),
    "tokens": (tagger, partial(data, (1024, 128), (64,)), 9, 32, DataLoader),
    "text_encoder": (partial(pretrained, "banking77"), partial(words, (4096,)), 77, 32, DataLoader),
    "image_encoder": (
        partial(pretrained, "cifar100"),
        partial(data, (4096,), PATCHES),
        100,
        32,
        DataLoader,
    ),
    "base_encoder": (untrained_bert, partial(words, (4096,)), 77, 32, DataLoader),  # for a GPU
}


class Turns:
    """Lets threads run one at a time, in a ring, and adds up each one's time."""

    def __init__(self, count):
        self.gates, self.seconds = [threading.Semaphore(0) for _ in range(count)], [0.0] * count
        self.gates[0].release()

    def take(self, index):
        self.gates[index].acquire()
        self.began = time.perf_counter()

    def give(self, index):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[index] += time.perf_counter() - self.began
        self.gates[(index + 1) % len(self.gates)].release()


class TakeTurns(L.Callback):
    """Hands over every few steps, so that a machine that speeds up or slows down hits all runs."""

    def __init__(self, turns, index):
        self.turns, self.index = turns, index

    def on_train_start(self, *_):
        self.turns.give(self.index)
        self.turns.take(self.index)
        self.turns.seconds[self.index] = 0.0

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % TURN == 0:
            self.turns.give(self.index)
            self.turns.take(self.index)


def seconds_of(case, methods, steps, accelerator):
    """The time of a whole fit with each method, from its first step to its last refit."""
    build, make_data, classes, batch_size, loader = CASES[case]
    dataset, turns = make_data(classes), Turns(len(methods))
    precision = "bf16-mixed" if case.endswith("encoder") else "32-true"

    def run(index):
        turns.take(index)
        torch.manual_seed(0)
        callbacks = [*METHODS[methods[index]](), TakeTurns(turns, index)]
        batches = loader(dataset, batch_size, shuffle=True)
        fit(build(classes), batches, steps, callbacks, accelerator, precision=precision)
        turns.give(index)

    with ThreadPoolExecutor(len(methods)) as pool:
        list(pool.map(run, range(len(methods))))
    return turns.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES)[:-1])
    parser.add_argument("--methods", nargs="+", default=list(METHODS)[1:])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()
    seconds_of("mlp", ["none", *args.methods], 20, args.accelerator)  # imports what is loaded late
    print_header("Case", "Step without, ms", *args.methods)
    for case in args.cases:
        plain, *others = seconds_of(case, ["none", *args.methods], args.steps, args.accelerator)
        print_row(case, 1000 * plain / args.steps, *(f"{each / plain:.2f}x" for each in others))


if __name__ == "__main__":
    main()
