"""Apply a method's resamplers and sampler to the training rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbtrain.data.splits import Splits
from imbtrain.data.streaming import StreamedSplits
from imbtrain.experiment.components import build, check_arguments
from imbtrain.experiment.method import Method, as_spec, as_specs
from imbtrain.functional import Resampled
from imbtrain.functional.tensors.sparse import to_scipy
from imbtrain.training.rows import Rows


class Rebalanced(NamedTuple):
    """Training rows, what draws from them, and the class mix that it gives."""

    rows: Rows
    sampler: Any
    counts: Tensor


def rebalanced(method: Method, splits: Splits, seed: int) -> Rebalanced:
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
        rows = _following(rows, build(resampler, "resampler", supplied, classes))
    counts, sampler = rows.counts(), None
    if spec:
        supplied = {"x": rows.x, "features": rows.x, "y": rows.y, "labels": rows.y}
        supplied |= {"weights": 1 / counts[rows.y], "seed": seed, "generator": generator}
        sampler = build(spec, "sampler", supplied, classes)
        if (drawn := getattr(sampler, "class_counts", None)) is not None:
            counts = torch.nn.functional.pad(drawn, (0, len(classes) - len(drawn)))
    return Rebalanced(rows, sampler, counts)


def _following(rows: Rows, resampled: Resampled) -> Rows:
    """The resampled rows, each with the costs and weight of the row that it came from."""
    if not isinstance(resampled, Resampled):
        raise ValueError("resampler must name a resampling function, such as smote or enn.")
    x = to_scipy(resampled.x) if resampled.x.is_sparse else resampled.x
    return replace(rows[resampled.source.numpy()], x=x, y=resampled.y)
