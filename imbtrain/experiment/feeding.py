"""Rebalance a run's training rows as its config says, and batch them."""

from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbtrain.data.datamodule import training_loader
from imbtrain.data.rows import Rows
from imbtrain.data.source import Splits
from imbtrain.experiment.components import build
from imbtrain.experiment.config import Experiment, as_spec, as_specs
from imbtrain.functional import Resampled
from imbtrain.functional.tensors.sparse import to_scipy
from imbtrain.quotas import undersampled_counts
from imbtrain.samplers import DataLoader, HardNegativeSampler, Interpolated, SMOTESampler

# Reading costs more than training, so a stream keeps many more common rows than a sampler would.
_STREAM_RATIO = 0.01


class Feed(NamedTuple):
    """A training loader, the class mix of its batches, and the steps between validations."""

    loader: Any
    counts: Tensor
    interval: int


def training_feed(config: Experiment, splits: Splits, *, costs: bool) -> Feed:
    """With ``costs``, each batch carries its rows' costs."""
    if splits.stream:
        return _streamed(config, splits, costs)
    classes, rows = splits.schema.classes, splits.train
    generator = torch.Generator().manual_seed(config.seed)
    for spec in as_specs(config.resampler):
        supplied = {"x": rows.x, "y": rows.y, "generator": generator}
        supplied["categorical"] = splits.schema.encoder.discrete_columns(rows.x)
        rows = _following(rows, build(spec, "resampler", supplied, classes))
    counts = rows.y.bincount(minlength=len(classes))
    dataset, sampler = rows.dataset(training=True, costs=costs), None
    if config.sampler:
        supplied = {"x": rows.x, "features": rows.x, "y": rows.y, "labels": rows.y}
        supplied |= {"weights": 1 / counts[rows.y], "seed": config.seed, "generator": generator}
        if as_spec(config.sampler).get("use") == "BalancedStream":
            raise ValueError("BalancedStream is for a streamed file. Pass --data.stream true.")
        sampler = build(config.sampler, "sampler", supplied, classes)
        if not isinstance(sampler, torch.utils.data.Sampler):
            raise ValueError(
                f"sampler {as_spec(config.sampler)['use']} is not a sampler. "
                "A function such as smote goes under resampler."
            )
        if isinstance(sampler, SMOTESampler):
            groups = splits.schema.encoder.discrete_columns(rows.x)
            dataset = Interpolated(dataset, discrete=list(chain.from_iterable(groups)))
        if isinstance(sampler, HardNegativeSampler):
            dataset = sampler.wrap(dataset)
        if (drawn := getattr(sampler, "class_counts", None)) is not None:
            counts = torch.nn.functional.pad(drawn, (0, len(classes) - len(drawn)))
    interval = min(max(50, len(rows) // (8 * config.data.batch_size)), 2000)
    return Feed(training_loader(dataset, sampler, config.data), counts, interval)


def _streamed(config: Experiment, splits: Splits, costs: bool) -> Feed:
    spec = as_spec(config.sampler or "BalancedStream")
    if spec.get("use") != "BalancedStream" or config.resampler or costs:
        raise ValueError(
            "A streamed file takes no resampler, no sampler but BalancedStream, and no loss with "
            "costs from columns. Leave those out, or load the file with --data.stream false."
        )
    supplied: dict[str, Any] = {"iterable": splits.stream, "batch_size": config.data.batch_size}
    supplied |= {"chunked": True, "ratio": _STREAM_RATIO, "buffer_size": 2**16, "seed": config.seed}
    stream = build(spec, "sampler", supplied)
    sizes = splits.train.y.bincount(splits.train.weights, len(splits.schema.classes))
    counts = undersampled_counts(sizes.round().long(), stream.ratio)
    assert splits.stream
    splits.stream.thin_to(counts)
    return Feed(DataLoader(stream, None, num_workers=config.data.num_workers), counts, 250)


def _following(rows: Rows, resampled: Resampled) -> Rows:
    """The resampled rows, each with the costs and weight of the row that it came from."""
    if not isinstance(resampled, Resampled):
        raise ValueError("resampler must name a resampling function, such as smote or enn.")
    x = to_scipy(resampled.x) if resampled.x.is_sparse else resampled.x
    return replace(rows[resampled.source.numpy()], x=x, y=resampled.y)
