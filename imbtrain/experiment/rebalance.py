"""Apply a method's resamplers and sampler to the training rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbtrain.data.splits import Splits
from imbtrain.data.streaming import StreamedSplits
from imbtrain.experiment.components import build, check_arguments
from imbtrain.experiment.method import Method, Spec, as_spec, as_specs
from imbtrain.functional import Resampled
from imbtrain.functional.tensors.sparse import to_scipy
from imbtrain.samplers import SMOTESampler
from imbtrain.training.rows import Rows


class Rebalanced(NamedTuple):
    """Training rows, what draws from them, and the class mix that it gives."""

    rows: Rows
    sampler: Any
    counts: Tensor


def rebalanced(
    method: Method, splits: Splits, seed: int, numbers: Tensor | None = None
) -> Rebalanced:
    """With ``numbers``, each row's ``x`` becomes its number, and so no row may be made up."""
    classes, rows = splits.schema.classes, splits.train
    spec = as_spec(method.sampler or {})
    if isinstance(splits, StreamedSplits):
        if method.resampler or spec.pop("use", "BalancedStream") != "BalancedStream":
            raise ValueError(
                "A streamed file takes no resampler, and no sampler but BalancedStream. Leave "
                "those out, or load the file with --data.stream false."
            )
        check_arguments(spec | {"use": "BalancedStream"}, "sampler")
        return Rebalanced(rows, *splits.stream.balanced(**spec))
    if spec.get("use") == "BalancedStream":
        raise ValueError("BalancedStream is for a streamed file. Pass --data.stream true.")
    generator = torch.Generator().manual_seed(seed)
    for resampler in as_specs(method.resampler):
        supplied = {"x": rows.x, "y": rows.y, "generator": generator}
        supplied["categorical"] = splits.schema.encoder.discrete_columns(rows.x)
        resampled = build(resampler, "resampler", supplied, classes)
        rows, before = _following(rows, resampled), rows
        if numbers is not None:
            _refuse_blends(resampler, not resampled.x.equal(before.x[resampled.source]))
            numbers = numbers[resampled.source]
    counts, sampler = rows.counts(), None
    if spec:
        supplied = {"x": rows.x, "features": rows.x, "generator": generator}
        sampler = build(spec, "sampler", supplied | sampler_arguments(rows.y, seed), classes)
        if (drawn := class_counts(sampler, len(classes))) is not None:
            counts = drawn
    if numbers is not None:
        _refuse_blends(spec, isinstance(sampler, SMOTESampler))
        rows = replace(rows, x=numbers)
    return Rebalanced(rows, sampler, counts)


def sampler_arguments(labels: Tensor, seed: int) -> dict[str, Any]:
    """What a config's sampler is given of the labels, under each name that one may take."""
    return {"y": labels, "labels": labels, "weights": 1 / labels.bincount()[labels], "seed": seed}


def class_counts(sampler: Any, classes: int) -> Tensor | None:
    """How many rows of each class it draws in an epoch, if it says."""
    drawn = getattr(sampler, "class_counts", None)
    return None if drawn is None else torch.nn.functional.pad(drawn, (0, classes - len(drawn)))


def _refuse_blends(spec: Spec, blends: bool) -> None:
    if blends:
        raise ValueError(
            f"{spec['use']} makes up rows, and finetune needs real texts or images. Leave it out, "
            "and the embeddings are oversampled as they are learnt."
        )


def _following(rows: Rows, resampled: Resampled) -> Rows:
    """The resampled rows, each with the costs and weight of the row that it came from."""
    if not isinstance(resampled, Resampled):
        raise ValueError("resampler must name a resampling function, such as smote or enn.")
    x = to_scipy(resampled.x) if resampled.x.is_sparse else resampled.x
    return replace(rows[resampled.source.numpy()], x=x, y=resampled.y)
