"""Run a model over batches for its embeddings, or for how wrong it is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from imbtrain.batches import LABEL_KEYS
from imbtrain.checks import as_labels, as_logits
from imbtrain.devices import moved
from imbtrain.patching import MethodPatch

Forward: TypeAlias = Callable[[Any, Any], Any]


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
) -> tuple[Tensor, Any]:
    """The embeddings of a batch of ``rows`` rows, and the model's output."""
    heard: list[Tensor] = []

    def listen(head_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        heard.append(as_embeddings((*args, *kwargs.values())[0]))
        return head_forward(*args, **kwargs)

    with MethodPatch(head, "forward", listen):
        output = run_model(model, batch, forward)
    if len(heard) != 1 or len(heard[0]) != rows:
        raise ValueError(
            f"For a batch of {rows} rows the head got inputs of shapes "
            f"{[tuple(given.shape) for given in heard]}. Pass head= with a submodule that runs "
            "once, on one embedding a row."
        )
    return heard[0], output


def as_embeddings(values: Tensor) -> Tensor:
    """A copy on the CPU, in at least single precision."""
    return values.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True)


def wrongness(model: nn.Module, batch: Any, forward: Forward | None, labels: Tensor) -> Tensor:
    """The probability of the wrong classes for each row; with several labels, of the worst one."""
    output = run_model(model, batch, forward)
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or len(logits) != len(labels):
        raise ValueError(
            f"The model did not return one tensor of logits for the batch's {len(labels)} rows. "
            "Pass forward= with a function from the model and a batch to its logits."
        )
    logits, labels = logits.float(), moved(labels, logits.device)
    if labels.ndim == 2 and labels.shape[1] > 1:
        return logits.where(labels == 0, -logits).sigmoid().amax(1).cpu()
    probs = as_logits(logits).softmax(1)
    own = as_labels(labels, num_classes=probs.shape[1])[:, None]
    # A sum over the others keeps the small values that one minus its own would round to 0.
    return probs.scatter_(1, own, 0).sum(1).cpu()


def run_model(model: nn.Module, batch: Any, forward: Forward | None) -> Any:
    """By default the model gets a batch's first item, or a dict's other entries than labels."""
    if forward is not None:
        return forward(model, batch)
    if not isinstance(batch, Mapping):
        return model(batch[0])
    inputs = {key: value for key, value in batch.items() if key not in (*LABEL_KEYS, "weight")}
    return model(*inputs.values()) if len(inputs) == 1 else model(**inputs)
