"""Draw the pictures of methods.md."""

from pathlib import Path

import lightning as L
import torch
from matplotlib.figure import Figure
from torch.utils.data import TensorDataset

import imbtrain as it
from imbtrain import functional as fn

FOLDER = Path(__file__).parent / "images" / "cards"
COSTS = it.CostMatrix.binary(fp=1, fn=20)
SIDE = torch.linspace(-4, 4, 120)
GRID = torch.cartesian_prod(SIDE, SIDE)


def table(common, rare):
    centres = torch.tensor([[-1.2, -0.6], [0.4, 0.9], [1.9, 1.0], [1.2, -1.5]])
    cluster = torch.cat([torch.arange(common) % 2, 2 + torch.arange(rare) % 2])
    x = centres[cluster] + torch.randn(len(cluster), 2) * (0.85 - 0.3 * (cluster[:, None] > 1))
    x[-1] = torch.tensor([-2.2, -1.4])
    return x, (cluster > 1).long()


torch.manual_seed(0)
(X, Y), (VAL_X, VAL_Y) = table(800, 32), table(1600, 64)


def draw(name, *, kept=None, new=None, flagged=None, plain=None):
    figure = Figure(figsize=(3.2, 2.6), dpi=90, layout="constrained")
    ax = figure.subplots()
    ax.set(xlim=(-4, 4), ylim=(-3.4, 3.4), xticks=[], yticks=[])
    if flagged is not None:
        ax.contourf(SIDE, SIDE, flagged.view(len(SIDE), -1).T, [0.5, 1.5], colors="#fbdcd7")
        ax.contour(SIDE, SIDE, plain.view(len(SIDE), -1).T, [0.5], colors="k", linestyles="--")
    stays = torch.ones_like(Y, dtype=torch.bool)
    if kept is not None:
        stays = torch.isin(torch.arange(len(Y)), kept)
    if new is not None:
        ax.scatter(*new.T, s=5, color="#f5a623", linewidths=0)
    removed = "#d5d9de" if stays.float().mean() < 0.5 else "black"
    ax.scatter(*X[~stays].T, s=9, color=removed, marker="x", linewidths=0.6)
    ax.scatter(*X[stays & (Y == 0)].T, s=5, color="#76818e", linewidths=0)
    ax.scatter(*X[stays & (Y == 1)].T, s=13, color="#c62828", linewidths=0)
    figure.savefig(FOLDER / f"{name}.png")


def trained(loss=None, callback=None):
    L.seed_everything(0)
    model = it.Classifier(it.MLP(2, 2, cosine=isinstance(loss, it.LDAMLoss)), loss)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = L.Trainer(max_steps=300, callbacks=callback, limit_val_batches=0, **quiet)
    trainer.fit(model, it.DataLoader(TensorDataset(X, Y), 128, shuffle=True))
    return model.eval().requires_grad_(False)


def draw_resamplers():
    seeded = {"generator": torch.Generator().manual_seed(0)}
    for method, options in {
        fn.random_oversample: {"ratio": 0.4, "noise": 0.1} | seeded,
        **dict.fromkeys([fn.smote, fn.borderline_smote, fn.adasyn], {"ratio": 0.4} | seeded),
        **dict.fromkeys([fn.random_undersample, fn.cluster_undersample], {"ratio": 0.2} | seeded),
        fn.near_miss: {"ratio": 0.2},
        fn.distance_undersample: {"ratio": 0.2, "keep": "farthest"},
        fn.enn: {"vote": "all"},
        fn.tomek_links: {},
        fn.smote_enn: {"ratio": 0.4} | seeded,
    }.items():
        result = method(X, Y, **options)
        real = result.partner < 0
        draw(method.__name__, kept=result.source[real], new=result.x[~real])


def draw_models():
    model, counts = trained(), Y.bincount()
    plain = model(GRID).argmax(1)
    hard = it.HardNegativeSampler(Y, 0.2)
    hard.update(model(X).softmax(1)[:, 1])
    draw("hard_negatives", kept=torch.tensor(list(hard)))

    regions = {}
    for kind in (
        it.EmbeddingSMOTE,
        it.EmbeddingBorderlineSMOTE,
        it.EmbeddingADASYN,
        it.EmbeddingMixup,
        it.EmbeddingSpread,
    ):
        regions[kind] = trained(callback=kind())(GRID).argmax(1)
    losses = [it.CostWeightedCrossEntropy(COSTS), it.ExpectedCostLoss(COSTS), it.FocalLoss()]
    losses += [kind(counts) for kind in (it.ClassBalancedLoss, it.LogitAdjustedLoss, it.LDAMLoss)]
    for loss in losses:
        regions[type(loss)] = trained(loss)(GRID).argmax(1)
    cheapest = it.MinExpectedCost(COSTS)
    kinds = (it.Bagging, it.RUSBoost, it.AdaOUBoost, it.Stacking)
    defaults = it.TableModel(2, 2), it.EmbeddingHead(2, 2)
    for ensemble in [*defaults, *(kind(lambda: it.MLP(2, 2), 2) for kind in kinds)]:
        regions[type(ensemble)] = cheapest(ensemble.fit(X, Y).predict_proba(GRID))

    calibrated = torch.nn.Sequential(model, it.Calibrator(2).fit(model(VAL_X), VAL_Y))
    held_out = calibrated(VAL_X), VAL_Y
    for rule in (cheapest, it.BestThreshold().fit(*held_out), it.RecallFloor(0.9).fit(*held_out)):
        regions[type(rule)] = rule(calibrated(GRID))
    within = it.Budget(COSTS, limit=15)(calibrated(X)) == 1
    regions[it.Budget] = (calibrated(GRID)[:, 1] >= calibrated(X)[within, 1].min()).long()
    for kind, flagged in regions.items():
        draw(kind.__name__, flagged=flagged, plain=plain)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    draw_resamplers()
    draw_models()
