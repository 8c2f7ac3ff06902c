"""Methods that add rows."""

import torch

from imbtrain.checks import as_labels, as_tensor
from imbtrain.functional import rules
from imbtrain.functional.anchors import adasyn_anchors, smote_anchors
from imbtrain.functional.resampled import Resampled
from imbtrain.quotas import oversampled_counts
from imbtrain.seeding import resolve_generator


def _grow(find, x, y, *, k=5, ratio=None, counts=None, percent=None, generator=None):  # noqa
    x, y = as_tensor(x, "x"), as_labels(y, "y")
    generator = resolve_generator(generator)
    sizes = y.bincount()
    extra = oversampled_counts(sizes, ratio, counts, percent) - sizes
    real = torch.arange(len(y), device=y.device)
    parts = [(real, torch.full_like(real, -1), torch.zeros(len(y), device=y.device))]
    for label, anchors in find(x, y, extra.nonzero()[:, 0].tolist(), k=k).items():
        parts.append(anchors.draw(int(extra[label]), generator))
    source, partner, gap = (torch.cat(part) for part in zip(*parts, strict=True))
    new = slice(len(y), None)
    blended = rules.blend(x[source[new]], x[partner[new]], gap[new])
    return Resampled(torch.cat([x, blended]), y[source], source, partner, gap)


def smote(x, y, **options):  # noqa
    return _grow(smote_anchors, x, y, **options)


def adasyn(x, y, **options):  # noqa
    return _grow(adasyn_anchors, x, y, **options)
