"""Figures for the logger, and a picture of what is being made."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from imbtrain.checks import as_labels
from imbtrain.embedding.oversampler import Oversampler

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LOGGED_CLASSES = 20
PLOTTED_CLASSES = 10  # matplotlib's colours repeat after that


def summarise(stats: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Totals and means over the classes and, if they are few, each one's synthetic rows."""
    rows, fill = stats["synthetic_rows"], stats["bank_fill"]
    figures = {
        "synthetic_rows": rows.sum(),
        "cleaned_rows": stats["cleaned_rows"].sum(),
        "refits": stats["refits"],
        "bank_fill": fill.mean(),
        "bank_age": (stats["bank_age"] * fill).sum() / fill.sum(),
    }
    if len(rows) <= MAX_LOGGED_CLASSES:
        figures |= {f"synthetic_rows_{label}": count for label, count in enumerate(rows)}
    return {f"{prefix}/{name}": value for name, value in figures.items()}


def plot_embeddings(
    state: Oversampler, classes: Sequence[int] | None, ax: "Axes | None"
) -> tuple[Any, "Axes"]:
    """Banked rows as dots, and a synthetic batch made from them as crosses."""
    from matplotlib import pyplot

    bank = state.bank
    if classes is None:
        seen = bank.written.argsort(descending=True)[: int(bank.written.count_nonzero()) or 1]
        shown = seen[torch.linspace(0, len(seen) - 1, PLOTTED_CLASSES).round().long()].unique()
    else:
        shown = as_labels(classes, "classes", num_classes=bank.classes).to(state.device)
    wanted = torch.zeros_like(state.offset).index_fill_(0, shown, 1) * (bank.fill > 0)
    slots = bank.occupied & wanted.bool()[:, None]
    real, labels = bank.rings[slots], slots.nonzero()[:, 0]
    if len(real) < 2:
        raise ValueError(f"The bank holds too few rows of classes {shown.tolist()} to draw.")
    batch = (
        state.settings.planner(state.settings.synthetic_rows or 64)
        .plan(bank, wanted, 1, state.generator())
        .draw(0, real, labels)
    )
    kept = batch.weights.any(1)

    real, labels, made, made_labels = (
        part.cpu() for part in (real, labels, batch.rows[kept], batch.labels[kept, 0])
    )
    centre = real.mean(0)
    axes = torch.linalg.svd(real - centre, full_matrices=False).Vh[:2].T
    axes = torch.nn.functional.pad(axes, (0, 2 - axes.shape[1]))  # an embedding may be 1-D
    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    for index, label in enumerate(shown.tolist()):
        own = real[labels == label], made[made_labels == label]
        dots, crosses = (((rows - centre) @ axes).T for rows in own)
        ax.scatter(*dots, color=f"C{index}", alpha=0.5, label=f"Class {label}")
        ax.scatter(*crosses, color=f"C{index}", marker="x", linewidths=1)
    ax.set(xlabel="First component", ylabel="Second component")
    ax.legend(title="Dots real, crosses synthetic", fontsize="small")
    return ax.figure, ax
