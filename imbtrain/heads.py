"""Find the submodule that turns a model's embeddings into its logits."""

import logging

from torch import nn

logger = logging.getLogger("imbtrain")


def find_head(model: nn.Module, name: str | None = None) -> tuple[str, nn.Module]:
    """The submodule called ``name`` or, with no name, the model's output ``nn.Linear``.

    Returns:
        The head's name and the head.
    """
    linears = {key: layer for key, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    candidates = _output_layers(linears)
    if name is None:
        if len(candidates) != 1:
            found = f"The candidates are {candidates}" if candidates else "It has no nn.Linear"
            raise ValueError(
                f"Cannot tell which layer of {type(model).__name__} gives the logits. {found}. "
                "Pass head= with that submodule's name."
            )
        name = candidates[0]
        logger.info("Using %r as the head of %s.", name, type(model).__name__)
    elif not isinstance(name, str):
        raise TypeError(
            f"head is a {type(name).__name__}. Pass the submodule's name, as named_modules() "
            "gives it."
        )
    try:
        return name, model.get_submodule(name)
    except AttributeError:
        known = dict.fromkeys([*candidates, *dict(model.named_children())])
        raise ValueError(
            f"head={name!r} is not a submodule of {type(model).__name__}. "
            f"Name the one that gives the logits, such as one of {list(known)}."
        ) from None


def _output_layers(linears: dict[str, nn.Linear]) -> list[str]:
    """The layers whose output no other layer seems to read, judged by their widths."""
    names, layers = list(linears), list(linears.values())
    widths = {layer.in_features for layer in layers}
    last = len(layers) - 1
    return [
        names[i]
        for i, layer in enumerate(layers)
        # A layer that widens mid-model is a packed projection, such as attention's qkv.
        if (layer.out_features not in widths and layer.out_features <= layer.in_features)
        or (i == last and not _feeds_earlier_head(layer, layers[:last], widths))
    ]


def _feeds_earlier_head(layer: nn.Linear, earlier: list[nn.Linear], widths: set[int]) -> bool:
    return any(
        other.in_features == layer.out_features
        and other.out_features not in widths
        and other.out_features <= other.in_features
        for other in earlier
    )
