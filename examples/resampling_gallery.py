"""Draw what each resampler does to 2-D data: python examples/resampling_gallery.py out.png"""

import sys
from functools import partial

import torch
from matplotlib.figure import Figure

from imbtrain import functional as fn

generator = torch.Generator().manual_seed(0)
common = torch.randn(400, 2, generator=generator) * torch.tensor([1.3, 1.0])
rare = 0.7 * torch.randn(39, 2, generator=generator) + torch.tensor([1.9, 1.2])
mislabelled = torch.tensor([[-1.8, -1.0]])
x, y = torch.cat([common, rare, mislabelled]), (torch.arange(440) >= 400).long()

grow = {"ratio": 0.6, "generator": generator}
methods = {
    "random_oversample, noise=0.2": partial(fn.random_oversample, noise=0.2, **grow),
    "smote": partial(fn.smote, **grow),
    "borderline_smote": partial(fn.borderline_smote, **grow),
    "adasyn, guard=False": partial(fn.adasyn, guard=False, **grow),
    "adasyn": partial(fn.adasyn, **grow),
    "smote_enn": partial(fn.smote_enn, **grow),
    "cluster_undersample": partial(fn.cluster_undersample, ratio=0.4, generator=generator),
    "near_miss": partial(fn.near_miss, ratio=0.4),
    "near_miss, version=3": partial(fn.near_miss, version=3),
    "distance_undersample, farthest": partial(fn.distance_undersample, keep="farthest", ratio=0.4),
    "enn, vote='all'": partial(fn.enn, vote="all"),
    "tomek_links": fn.tomek_links,
}

figure = Figure(figsize=(11, 7), layout="constrained")
for axes, (title, method) in zip(figure.subplots(3, 4).flat, methods.items(), strict=True):
    result = method(x, y)
    real = result.partner < 0
    removed = ~torch.isin(torch.arange(len(x)), result.source[real])
    axes.scatter(*x[removed].T, s=12, color="silver", marker="x", linewidths=0.8, label="removed")
    axes.scatter(*result.x[result.y == 0].T, s=6, color="tab:blue", label="common")
    axes.scatter(*result.x[~real].T, s=6, color="orange", label="added")
    axes.scatter(*result.x[real & (result.y == 1)].T, s=10, color="darkred", label="rare")
    axes.set(title=title, xticks=[], yticks=[])
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, markerscale=2)
figure.savefig(sys.argv[1], dpi=80)
