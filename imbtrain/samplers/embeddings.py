"""A model's embeddings of a whole dataset."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils import data

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.devices import moved
from imbtrain.heads import HeadSearch, named_head, tensors_in
from imbtrain.samplers.inference import Forward, as_embeddings, evaluating, head_input, run_model
from imbtrain.samplers.wiring import sampler_of

# Where the outputs of sentence-transformers and Hugging Face's encoders hold one vector a row.
_POOLED = ("sentence_embedding", "text_embeds", "image_embeds", "pooler_output")
_HEAD_NAMES = {"head", "fc", "classifier"}


def embed(
    model: nn.Module,
    loader: Iterable[Any],
    head: str | Literal[False] | None = None,
    *,
    labels: LabelSource = None,
    forward: Forward | None = None,
) -> data.TensorDataset:
    """Each row's embedding and label, on the CPU.

    A classifier's embedding is the input of its head, and an encoder's is its output.

    Args:
        model: It runs in evaluation mode on its own device, and is left as it was.
        loader: Gives the rows in the dataset's order, so that the results line up with it.
        head: The submodule that turns embeddings into logits, or False if there is none. By
            default the ``nn.Linear`` that gives the model's output, if it has one output for
            each class or is called ``head``, ``fc`` or ``classifier``.
        labels: Where a batch holds its labels: a key, a position or a function.
        forward: Runs the model, given it and a batch. By default the model gets the batch's first
            item, or a dict's entries other than the labels as keywords.

    Returns:
        A dataset of the embeddings, ``(N, D)``, and the labels.

    Example:
        >>> encoder = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
        >>> batches = [(torch.ones(3, 4), torch.tensor([0, 0, 1]))]
        >>> features, labels = embed(encoder, batches).tensors
        >>> features.equal(embed(nn.Sequential(encoder, nn.Linear(8, 2)), batches).tensors[0])
        True
    """
    _check_order(loader)
    device = next(chain(model.parameters(), model.buffers(), [torch.empty(0)])).device
    inputs, outputs, targets, width = [], [], [], None
    with evaluating(model):
        for batch in loader:
            targets.append(batch_labels(batch, labels).to("cpu", copy=True))
            batch, rows = _to_device(batch, device), len(targets[-1])
            if head is None:
                head, width = _likely_head(model, batch, forward)
            if head is False:
                output = run_model(model, batch, forward)
            else:
                features, output = head_input(model, named_head(model, head), batch, forward, rows)
                inputs.append(features)
            if head is False or width:
                outputs.append(_pooled(output, rows))
    if not targets:
        raise ValueError("loader gave no batch. Pass one with at least one row.")
    y = torch.cat(targets)
    if head is not False and (width is None or _scores_classes(width, y)):
        return data.TensorDataset(torch.cat(inputs), y)
    if any(output is None for output in outputs):
        raise ValueError(
            "The model has no classifier, and its output holds no one embedding for each row. "
            "Pass forward= with a function from the model and a batch to the embeddings, such as "
            "the mean of last_hidden_state over the tokens."
        )
    if head is not False:
        warnings.warn(
            f"The last layer, {head!r}, does not have one output for each class, so the model's "
            f"output is the embedding. Pass head=False to say so, or head={head!r} for its input.",
            stacklevel=2,
        )
    return data.TensorDataset(torch.cat(outputs), y)  # type: ignore[arg-type]


def _check_order(loader: Any) -> None:
    if isinstance(loader, data.Dataset) and not isinstance(loader, data.IterableDataset):
        raise TypeError(
            f"loader is a {type(loader).__name__}, which gives single rows. "
            "Pass DataLoader(dataset, batch_size=256)."
        )
    sampler = sampler_of(loader)
    if sampler is None or isinstance(sampler, data.SequentialSampler | Sequence):
        return
    if isinstance(loader.dataset, data.IterableDataset):
        return
    with torch.random.fork_rng([]):
        shares_out = isinstance(sampler, data.DistributedSampler)
        if shares_out or not _is_fixed_order(sampler):
            raise ValueError(
                f"loader draws through {type(sampler).__name__}, so the embeddings would not line "
                "up with the dataset's rows. Pass a loader with no shuffle or sampler."
            )


def _is_fixed_order(sampler: Iterable[Any]) -> bool:
    first, second = (repr(list(islice(sampler, 100))) for _ in range(2))
    return first == second


def _likely_head(
    model: nn.Module, batch: Any, forward: Forward | None
) -> tuple[str | Literal[False], int | None]:
    """The layer that the model's output stems from and, if it may be no classifier, its width."""
    search = HeadSearch(model)
    output = search.run(run_model, model, batch, forward)
    # A loss, or nothing at all, is no embedding.
    if hasattr(output, "logits") or not any(part.ndim for part in tensors_in(output)):
        return search.head(), None
    names = {
        name
        for part in tensors_in(output)
        for name, (*_, last) in search.last_layers.items()
        if search.sources(part) == {name} and part.numel() in (last.numel(), last[..., 0].numel())
    }
    if not names or _pooled_field(output) is not None:
        return False, None
    name = names.pop() if len(names) == 1 else search.head()
    is_named_so = not _HEAD_NAMES.isdisjoint(name.split(".")[-2:])
    return name, None if is_named_so else search.layers[name].out_features


def _scores_classes(width: int, labels: Tensor) -> bool:
    return width in (1, max(int(labels.max()) + 1, 2)) or labels.shape[1:] == (width,)


def _pooled_field(output: Any) -> Tensor | None:
    fields = output if isinstance(output, Mapping) else {}
    return next((fields[key] for key in _POOLED if fields.get(key) is not None), None)


def _pooled(output: Any, rows: int) -> Tensor | None:
    """The output's one embedding for each row, if it has that."""
    pooled, parts = _pooled_field(output), tensors_in(output)
    if pooled is None and len(parts) == 1 and (parts[0] is output or parts[0].ndim == 2):
        pooled = parts[0]
    return as_embeddings(pooled) if pooled is not None and pooled.shape[:1] == (rows,) else None


def _to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return moved(batch, device)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        return getattr(batch, "_make", list)(_to_device(item, device) for item in batch)
    return batch
