"""Fill in a method's default model, and refuse the settings that it would not use."""

from dataclasses import replace
from typing import TypeVar

from imbtrain.callbacks.oversampling import EmbeddingOversampling
from imbtrain.data.content.choice import EncoderOptions
from imbtrain.data.options import DataOptions, changed
from imbtrain.ensembles.base import VALIDATION_OPTIONS
from imbtrain.experiment.components import find, parameters
from imbtrain.experiment.method import Method, as_spec, as_specs

MethodT = TypeVar("MethodT", bound=Method)

_ONE_NETWORK = ("loss", "sampler", "resampler", "optimizer", "module", "callbacks")
_DEFAULT_PARTS = {"network": "MLP", "optimizer": "AdamW", "loss": "Loss", "ensemble": "TableModel"}
# An ensemble stops and calibrates on its own folds, and reads its rows in this process.
NOT_FOR_ENSEMBLES = ("val_size", "num_workers")


def resolved(
    method: MethodT,
    data: DataOptions,
    *,
    tabular: bool = True,
    is_large: bool = False,
    embeds: bool = False,
) -> MethodT:
    """``method`` with its default model named, if its parts fit together.

    For a file that ``is_large``, a setting that only one network has asks for one that streams.
    A table that ``embeds`` text or images has a default of its own.
    """
    defaults = _DEFAULT_PARTS | ({"ensemble": "EmbeddingHead"} if embeds else {})
    for part, name in defaults.items():
        if isinstance(spec := getattr(method, part), dict):
            method = replace(method, **{part: {"use": name} | spec})  # type: ignore[arg-type]
    for_network = [f"data.{name}" for name in changed(data) if name in NOT_FOR_ENSEMBLES]
    for_network += ["patience"] * (method.patience != Method.patience)
    for_network += [
        f"trainer.{name}" for name in method.trainer or () if name in VALIDATION_OPTIONS
    ]
    streams = is_large and for_network
    for name in () if tabular else method.named("encoder", "finetune"):
        raise ValueError(f"{name} is for a table or a folder, not a datamodule. Leave it out.")
    if method.finetune:
        method = _for_finetuning(method, data)
    if tabular and not streams and not method.named("network", "ensemble", *_ONE_NETWORK):
        method = replace(method, ensemble=defaults["ensemble"])
    elif not method.named("network", "ensemble", "module"):
        method = replace(method, network="MLP")
    for whole, parts in (("ensemble", _ONE_NETWORK), ("module", ("network", "loss", "optimizer"))):
        if method.named(whole) and (extra := method.named(*parts)):
            raise ValueError(f"{whole} brings its own way to train, so leave out {extra[0]}.")
    if method.ensemble:
        spec = as_spec(method.ensemble)
        if not tabular:
            raise ValueError("An ensemble needs a table, not a datamodule. Use a network.")
        if method.network and "network" not in parameters(find(spec, "ensemble")):
            raise ValueError(f"{spec['use']} has a network of its own, so leave out network.")
        for name in for_network:
            raise ValueError(
                f"{name} is for one network, and {spec['use']} would ignore it. Leave it out, or "
                "set network and no ensemble."
            )
        if "batch_size" in changed(data) and "batch_size" in spec:
            raise ValueError("data.batch_size and ensemble.batch_size are both set. Keep one.")
        if "steps" in spec and "max_steps" in (method.trainer or {}):
            raise ValueError("ensemble.steps and trainer.max_steps are both set. Keep one.")
    if method.head is not None and not method.module:
        raise ValueError("head names a layer of your own module, and none is set. Leave it out.")
    return method


def encoder_options(method: Method) -> EncoderOptions:
    return EncoderOptions.of(method.encoder, (method.trainer or {}).get("accelerator"))


def _for_finetuning(method: MethodT, data: DataOptions) -> MethodT:
    """A linear head and embedding oversampling, unless the method has a head or a remedy."""
    for name in method.named("ensemble", "module"):
        raise ValueError(f"finetune trains one network on the encoder, so leave out {name}.")
    if data.num_workers:
        raise ValueError("finetune reads its batches in threads, so leave out data.num_workers.")
    callbacks = as_specs(method.callbacks)
    oversamples = any(
        isinstance(kind := find(spec, "callbacks"), type)
        and issubclass(kind, EmbeddingOversampling)
        for spec in callbacks
    )
    if not (oversamples or method.named("loss", "sampler", "resampler")):
        method = replace(method, callbacks=[{"use": "EmbeddingSMOTE"}, *callbacks])
    return replace(method, network=method.network or {"use": "MLP", "hidden": []})
