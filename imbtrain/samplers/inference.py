"""Run a model over batches for its embeddings, or for how wrong it is."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils import data

from imbtrain.batches import LABEL_KEYS, LabelSource, batch_labels
from imbtrain.checks import as_labels, as_logits
from imbtrain.heads import find_head
from imbtrain.samplers.loader import sampler_of

Forward: TypeAlias = Callable[[Any, Any], Any]

_REORDERING = (
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def embed(
    model: nn.Module,
    loader: Iterable[Any],
    head: str | None = None,
    *,
    labels: LabelSource = None,
    forward: Forward | None = None,
) -> data.TensorDataset:
    """What the model feeds its head for each row, and the rows' labels, on the CPU.

    Args:
        model: It runs in evaluation mode on its own device, and is left as it was.
        loader: Gives the rows in the dataset's order, so that the results line up with it.
        head: The submodule that turns embeddings into logits. By default the output ``nn.Linear``.
        labels: Where a batch holds its labels: a key, a position or a function.
        forward: Runs the model, given it and a batch. By default the model gets the batch's first
            item, or a dict's entries other than the labels as keywords.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> features, labels = embed(model, [(torch.ones(3, 4), torch.tensor([0, 0, 1]))]).tensors
        >>> features.shape
        torch.Size([3, 8])
    """
    if isinstance(loader, data.Dataset) and not isinstance(loader, data.IterableDataset):
        raise TypeError(
            f"loader is a {type(loader).__name__}, which gives single rows. "
            "Pass DataLoader(dataset, batch_size=256)."
        )
    if isinstance(sampler := sampler_of(loader), _REORDERING):
        raise ValueError(
            f"loader draws through {type(sampler).__name__}, so the embeddings would not line up "
            "with the dataset's rows. Pass a loader with no shuffle or sampler."
        )
    layer = find_head(model, head)[1]
    device = next(chain(model.parameters(), model.buffers(), [torch.empty(0)])).device
    features, targets = [], []
    with evaluating(model):
        for batch in loader:
            targets.append(batch_labels(batch, labels).to("cpu", copy=True))
            moved = _to_device(batch, device)
            features.append(head_input(model, layer, moved, forward, len(targets[-1])))
    if not features:
        raise ValueError("loader gave no batch. Pass one with at least one row.")
    return data.TensorDataset(torch.cat(features), torch.cat(targets))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each submodule has the mode that it had."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        # Starting a DataLoader draws from the global generator, and compiled code misses new hooks.
        with torch.no_grad(), torch.random.fork_rng([]), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def head_input(
    model: nn.Module, head: nn.Module, batch: Any, forward: Forward | None, rows: int
) -> Tensor:
    """The embeddings of a batch of ``rows`` rows, in at least single precision."""
    heard: list[Tensor] = []

    def listen(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (*args, *kwargs.values())[0]
        heard.append(given.to("cpu", torch.promote_types(given.dtype, torch.float32), copy=True))

    with head.register_forward_pre_hook(listen, with_kwargs=True):
        (forward or _call)(model, batch)
    if len(heard) != 1 or len(heard[0]) != rows:
        raise ValueError(
            f"For a batch of {rows} rows the head got inputs of shapes "
            f"{[tuple(given.shape) for given in heard]}. Pass head= with a submodule that runs "
            "once, on one embedding a row."
        )
    return heard[0]


def wrongness(model: nn.Module, batch: Any, forward: Forward | None, labels: Tensor) -> Tensor:
    """The probability of the wrong classes for each row; with several labels, of the worst one."""
    output = (forward or _call)(model, batch)
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or len(logits) != len(labels):
        raise ValueError(
            f"The model did not return one tensor of logits for the batch's {len(labels)} rows. "
            "Pass forward= with a function from the model and a batch to its logits."
        )
    logits, labels = logits.float(), labels.to(logits.device)
    if labels.ndim == 2 and labels.shape[1] > 1:
        return logits.where(labels == 0, -logits).sigmoid().amax(1).cpu()
    probs = as_logits(logits).softmax(1)
    own = as_labels(labels, num_classes=probs.shape[1])[:, None]
    # A sum over the others keeps the small values that one minus its own would round to 0.
    return probs.scatter_(1, own, 0).sum(1).cpu()


def _call(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return model(batch[0])
    inputs = {key: value for key, value in batch.items() if key not in (*LABEL_KEYS, "weight")}
    return model(*inputs.values()) if len(inputs) == 1 else model(**inputs)


def _to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        return getattr(batch, "_make", list)(_to_device(item, device) for item in batch)
    return batch
