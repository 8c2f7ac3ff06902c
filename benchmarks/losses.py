"""Time each loss against torch's, and check that none collapses on rare events.

python -m benchmarks.losses speed|step|rare
"""

import argparse
import itertools
import random
import statistics
import time

import torch
from torch import nn

import imbtrain as it
from imbtrain.functional.metrics import average_precision, savings
from imbtrain.losses import CosineHead


def every_loss(counts, costs, **options):
    return {
        "CostWeightedCrossEntropy": it.CostWeightedCrossEntropy(costs, **options),
        "ExpectedCostLoss": it.ExpectedCostLoss(costs, **options),
        "FocalLoss": it.FocalLoss(**options),
        "ClassBalancedLoss": it.ClassBalancedLoss(counts, **options),
        "LogitAdjustedLoss": it.LogitAdjustedLoss(counts, **options),
        "LDAMLoss": it.LDAMLoss(counts, **options),
    }


def long_tail(classes):
    counts = (5000 * 0.01 ** torch.linspace(0, 1, classes)).round()
    costs = it.CostMatrix((1 + torch.rand(classes, classes)).fill_diagonal_(0), rows="actual")
    return counts, costs


def compare(title, run, reference, losses, seconds):
    """Print median time ratios. Runs take turns in random order, so that drift hits all alike."""
    contenders = {"torch": reference} | losses
    times = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times["torch"]) < 5:
        for name, loss in random.sample(list(contenders.items()), len(contenders)):
            run(loss)
            start = time.perf_counter()
            run(loss)
            times[name].append(time.perf_counter() - start)
    base = statistics.median(times.pop("torch"))
    print(f"{title}: {type(reference).__name__} takes {base * 1e3:.3f} ms")
    for name, taken in times.items():
        print(f"  {name:26}{statistics.median(taken) / base:.2f}x")


def backward_through(logits, target):
    logits.requires_grad_()
    return lambda loss: torch.autograd.grad(loss(logits, target), logits)


def speed(seconds):
    for rows, classes in [(4096, 1000), (16384, 2500), (256, 10)]:
        run = backward_through(3 * torch.randn(rows, classes), torch.randint(classes, (rows,)))
        losses = every_loss(*long_tail(classes))
        compare(f"{rows} x {classes}", run, nn.CrossEntropyLoss(), losses, seconds)
    target = (torch.rand(4096, 1000) < 0.02).float()
    counts = torch.stack([(1 - target).sum(0), target.sum(0)], 1)
    losses = every_loss(counts, it.CostMatrix.binary(fp=1, fn=20), multilabel=True)
    run = backward_through(3 * torch.randn(4096, 1000), target)
    compare("4096 x 1000 multilabel", run, nn.BCEWithLogitsLoss(), losses, seconds)


def mlp(*widths, head=nn.Linear):
    layers = []
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, head(*widths[-2:]))


def training_step(network, x, y):
    # With no learning rate the weights stay put, so every loss sees the same logits.
    optimizer = torch.optim.Adam(network.parameters(), lr=0)

    def run(loss):
        optimizer.zero_grad()
        loss(network(x), y).backward()
        optimizer.step()

    return run


def step(seconds):
    for rows, *widths in [(4096, 512, 512, 1000), (256, 100, 256, 256, 2), (128, 20, 64, 32, 2)]:
        x, y = torch.randn(rows, widths[0]), torch.randint(widths[-1], (rows,))
        run, losses = training_step(mlp(*widths), x, y), every_loss(*long_tail(widths[-1]))
        compare(f"MLP {widths}, batch {rows}", run, nn.CrossEntropyLoss(), losses, seconds)


def rare_rows(rows):
    """One positive in 501, set apart along one direction and by its spread along another."""
    y = (torch.rand(rows) < 1 / 501).long()
    x = torch.randn(rows, 20)
    x[:, 0] += 2.5 * y
    x[:, 1] *= 1 + 2 * y
    return x, y


def rare(seeds=3, steps=800):
    costs = it.CostMatrix.binary(fp=1, fn=50)
    results = {}
    for seed in range(seeds):
        torch.manual_seed(seed)
        (x, y), validation, (x_test, y_test) = (rare_rows(n) for n in (100_000, 50_000, 200_000))
        losses = {"nn.CrossEntropyLoss": nn.CrossEntropyLoss()} | every_loss(y.bincount(), costs)
        losses["ExpectedCostLoss(blend=0)"] = it.ExpectedCostLoss(costs, blend=0)
        for name, loss in losses.items():
            torch.manual_seed(seed)
            network = mlp(20, 32, 32, 2, head=CosineHead if name == "LDAMLoss" else nn.Linear)
            optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
            for rows in torch.randint(len(y), (steps, 512)):
                optimizer.zero_grad()
                loss(network(x[rows]), y[rows]).backward()
                optimizer.step()
            network.requires_grad_(False)
            logits = network(x_test)
            argmax = actions = logits.argmax(1)
            if getattr(loss, "calibratable", True):
                calibrator = it.Calibrator(2).fit(network(validation[0]), validation[1])
                actions = it.MinExpectedCost(costs)(calibrator(logits))
            figures = [
                average_precision(logits.diff(), y_test),
                argmax[y_test == 1].double().mean(),
            ]
            results.setdefault(name, []).append([*figures, savings(actions, y_test, costs)])
    print(f"{'':28}AP     argmax recall  savings")
    for name, figures in results.items():
        print("{:28}{:<7.3f}{:<15.3f}{:.3f}".format(name, *torch.tensor(figures).mean(0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "step", "rare"])
    parser.add_argument("--seconds", type=float, default=4, help="time to spend on each size")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.part == "rare":
        rare()
    else:
        {"speed": speed, "step": step}[arguments.part](arguments.seconds)
