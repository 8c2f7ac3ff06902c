"""Speed of the samplers and the loader, beside torch's own.

python -m benchmarks.samplers [draw] [huge] [loader] [stream]
"""

import argparse
import time
import tracemalloc
from collections import deque
from functools import partial

import numpy as np
import torch
from torch.utils import data

import imbtrain as it
from benchmarks.timing import fastest_times, print_header, print_row


def exhaust(iterable):
    deque(iterable, maxlen=0)


def rare_labels(rows, share):
    labels = torch.zeros(rows, dtype=torch.int64)
    labels[np.random.default_rng(0).choice(rows, round(rows * share), replace=False)] = 1
    return labels


def inverse_frequencies(labels):
    return (1 / labels.bincount().double())[labels]


def draw():
    """From labels to the end of one epoch; torch's sampler draws as many rows as ours."""
    shares = 1 / np.arange(1, 1001)
    long_tail = np.random.default_rng(0).choice(1000, 5_000_000, p=shares / shares.sum())
    cases = {
        "5M rows, 1:100": rare_labels(5_000_000, 0.01),
        "5M rows, 1,000 classes": torch.from_numpy(long_tail),
        "50,000 rows, 1:100": rare_labels(50_000, 0.01),
    }
    samplers = {
        "UnderSampler": partial(it.UnderSampler, ratio=0.1),
        "OverSampler": lambda y: it.OverSampler(y, ratio=1 if y.max() == 1 else 0.01),
        "BalancedSampler": it.BalancedSampler,
        "BalancedSampler, replacement": partial(it.BalancedSampler, replacement=True),
        "WeightedSampler": lambda y: it.WeightedSampler(inverse_frequencies(y)),
    }
    print_header("Labels", "Sampler", "Rows drawn", "imbtrain, s", "torch, s", "Ratio")
    for case, labels in cases.items():
        for name, build in samplers.items():
            drawn = len(build(labels))
            times = fastest_times(
                {
                    "ours": lambda build=build, y=labels: exhaust(build(y)),
                    "torch": lambda y=labels, drawn=drawn: exhaust(
                        data.WeightedRandomSampler(inverse_frequencies(y), drawn)
                    ),
                },
                budget=0.5,
            )
            print_row(case, name, f"{drawn:,}", *times.values(), times["torch"] / times["ours"])


def huge():
    print_header("Labels", "Ready, s", "Bytes a row: kept", "peak", "Rows drawn", "Epoch, s")
    for rows in (10_000_000, 100_000_000):
        labels = rare_labels(rows, 10_000 / rows)
        for ratio in (0.1, 0.01):
            tracemalloc.start()  # it sees NumPy's arrays, which is all that the sampler makes
            start = time.perf_counter()
            sampler = it.UnderSampler(labels, ratio)
            ready = time.perf_counter() - start
            memory = [used / rows for used in tracemalloc.get_traced_memory()]
            tracemalloc.stop()
            epoch = fastest_times({"epoch": partial(exhaust, sampler)}, budget=0.3)["epoch"]
            print_row(f"{rows:,}", ready, *memory, f"{len(sampler):,}", epoch)


def loader():
    labels = rare_labels(50_000, 0.02)
    x = torch.randn(len(labels), 20, generator=torch.Generator().manual_seed(0)) + labels[:, None]
    rows = data.TensorDataset(x, labels)
    hard = it.HardNegativeSampler(labels, 0.05)
    hard.update(x[:, 0].sigmoid())
    cases = {
        "shuffle=True": (rows, None),
        "UnderSampler": (rows, it.UnderSampler(labels, 0.05)),
        "OverSampler": (rows, it.OverSampler(labels, 0.2)),
        "BalancedSampler": (rows, it.BalancedSampler(labels)),
        "WeightedSampler": (rows, it.WeightedSampler(inverse_frequencies(labels))),
        "ClusterSampler": (rows, it.ClusterSampler(x, labels, 0.05)),
        "HardNegativeSampler": (hard.wrap(rows), hard),
        "SMOTESampler": (it.Interpolated(rows), it.SMOTESampler(x, labels, 0.2)),
        "ADASYNSampler": (it.Interpolated(rows), it.ADASYNSampler(x, labels, 0.2)),
    }
    print_header("Sampler", "Batch", "imbtrain, M rows/s", "torch, M rows/s", "Ratio")
    for batch_size in (256, 32):
        for name, (dataset, sampler) in cases.items():
            loaders = {
                kind: kind(dataset, batch_size, sampler is None, sampler)
                for kind in (it.DataLoader, data.DataLoader)
            }
            calls = {kind: partial(exhaust, batches) for kind, batches in loaders.items()}
            millions = len(sampler or dataset) / 1e6
            ours, theirs = (millions / t for t in fastest_times(calls, budget=0.25).values())
            print_row(name, batch_size, ours, theirs, ours / theirs)


def stream():
    labels = rare_labels(2_000_000, 0.001)
    x = torch.zeros(len(labels), 20)
    chunks = list(zip(x.split(65_536), labels.split(65_536), strict=True))
    items = list(zip(x[:200_000], labels[:200_000].tolist(), strict=True))
    cases = {
        "single rows": (it.BalancedStream(items, 0.1), 256, len(items)),
        "chunks of 65,536": (
            it.BalancedStream(chunks, 0.1, chunked=True, batch_size=256),
            None,
            len(labels),
        ),
    }
    print_header("BalancedStream's source", "M rows read/s")
    for name, (source, batch_size, rows) in cases.items():
        times = fastest_times({name: partial(exhaust, it.DataLoader(source, batch_size))}, 0.5)
        print_row(name, rows / 1e6 / times[name])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (draw, huge, loader, stream)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
