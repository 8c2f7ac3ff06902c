"""Embedding oversampling against the usual remedies, on pretrained encoders and long tails.

    IMBTRAIN_IMAGES=FOLDER python -m benchmarks.fine_tuning

FOLDER holds cifar100 and cifar10 as SET/SPLIT/CLASS/IMAGE. Each run appends a line to --results,
and runs that are already there are not repeated.
"""

import argparse
import itertools
from functools import lru_cache, partial
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import imbtrain as it
from benchmarks import long_tails
from benchmarks.embedding_models import Classifier, fit
from benchmarks.results import Results, print_comparison
from imbtrain.functional.metrics import average_precision

STEPS, BATCH_SIZE, RATE, HEAD_RATES = 270, 32, 1e-4, (1e-3, 3e-3, 1e-2)
SETS = long_tails.TEXT_SETS + long_tails.IMAGE_SETS
GROUPS = {name: [name] for name in SETS} | {"Mean": SETS}
CALLBACKS = {
    "EmbeddingSMOTE": it.EmbeddingSMOTE,
    "refit alone": partial(it.EmbeddingSMOTE, rows=0),
    "EmbeddingSpread": it.EmbeddingSpread,
}
TUNED = ["sampler, tuned", "weighted loss, tuned", "logit adjustment, tuned"]
METHODS = ["sampler", *TUNED, *CALLBACKS]


class FineTuned(Classifier):
    """AdamW with warm-up and linear decay, on cross-entropy with class weights or an offset."""

    def __init__(
        self,
        encoder,
        classes,
        steps=STEPS,
        head_rate=RATE,
        weight=None,
        offset=0,
        width=long_tails.WIDTH,
    ):
        super().__init__(encoder, width, classes)
        self.steps, self.head_rate, self.offset = steps, head_rate, offset
        self.criterion = nn.CrossEntropyLoss(weight)

    def training_step(self, batch):
        return self.criterion(self(batch[0]).float() + self.offset, batch[1])

    def configure_optimizers(self):
        tuned = [part for part in self.encoder.parameters() if part.requires_grad]
        groups = [{"params": tuned}, {"params": self.head.parameters(), "lr": self.head_rate}]
        optimizer, steps = torch.optim.AdamW(groups, RATE, fused=True), self.steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(10 * (step + 1) / steps, (steps - step) / (0.9 * steps))
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@torch.no_grad()
def score(model, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        embeddings = torch.cat([model.encoder(rows) for rows in x.split(64)])
    logits = model.head(embeddings.float())
    return {
        "BA": balanced_accuracy_score(y, logits.argmax(1)),
        "AP": float(average_precision(logits.double().softmax(1), y)),
    }


def run(name, seed, method, head_rate, whole, load):
    (x, y), validation, test = load(name, seed, whole)
    counts, kind = y.bincount().float(), method.removesuffix(", tuned")
    torch.manual_seed(seed)
    weight = 1 / counts if kind == "weighted loss" else None
    offset = counts.log() if kind == "logit adjustment" else 0
    model = FineTuned(
        long_tails.encoder(name, whole), len(counts), STEPS, head_rate, weight, offset
    )
    sampler = WeightedRandomSampler(1 / counts[y], len(y)) if kind == "sampler" else None
    loader = DataLoader(TensorDataset(x, y), BATCH_SIZE, sampler is None, sampler, drop_last=True)
    callbacks = [CALLBACKS[method]()] if method in CALLBACKS else []
    fit(model, loader, STEPS, callbacks, precision="bf16-mixed")
    tuning = (
        {"validation": score(model.eval(), *validation)["BA"]}
        if seed == 0 and method in TUNED
        else {}
    )
    return score(model.eval(), *test) | tuning


def scores_of(results, name, seed, method, whole, load):
    """A tuned method takes the head's rate that is best on the first seed's validation rows."""

    def at(seed, rate):
        job = partial(run, name, seed, method, rate, whole, load)
        return results.scores(job, set=name, seed=seed, method=method, head_rate=rate, whole=whole)

    if method not in TUNED:
        return at(seed, RATE)
    return at(seed, max(HEAD_RATES, key=lambda rate: at(0, rate)["validation"]))


def report(table):
    for metric in ("BA", "AP"):
        scores = table.pivot(index=["set", "seed"], columns="method", values=metric)
        print_comparison(metric, scores, GROUPS, METHODS, "EmbeddingSMOTE")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--whole", action="store_true", help="Train all of the text encoder.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default="fine_tuning.jsonl")
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # values near zero are slow on a CPU
    results, rows = Results(args.results), []
    for name in args.sets:
        load = lru_cache(1)(long_tails.load)
        for seed, method in itertools.product(range(args.seeds), args.methods):
            rows.append(scores_of(results, name, seed, method, args.whole, load))
    report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
