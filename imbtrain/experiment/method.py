"""The parts of a method, by name. Light enough to load for ``--help``."""

from dataclasses import dataclass
from typing import Any

# A name, or a mapping with that name under "use" beside the constructor's arguments.
Component = dict[str, Any] | str
Spec = dict[str, Any]

COMPONENTS = (
    "network",
    "module",
    "datamodule",
    "loss",
    "sampler",
    "ensemble",
    "optimizer",
    "decision",
    "resampler",
    "callbacks",
    "encoder",
)


@dataclass
class Method:
    """How to train and decide. With no part named, it is ``TableModel`` or, for text and
    images, ``EmbeddingHead``.

    Args:
        network: MLP, or an nn.Module's class path.
        loss: Such as FocalLoss, LogitAdjustedLoss or CostWeightedCrossEntropy.
        sampler: Such as UnderSampler, BalancedSampler or SMOTESampler.
        resampler: One or more functions applied once to the training rows, such as smote_enn.
        callbacks: Such as EmbeddingSMOTE, or any of Lightning's.
        ensemble: TableModel, EmbeddingHead, Bagging, RUSBoost, AdaOUBoost or Stacking.
        optimizer: One of torch.optim. By default AdamW at a rate of 0.003.
        module: A LightningModule's class path, in place of network, loss and optimizer.
        head: The submodule of that module which gives the logits, if it cannot be told.
        decision: MinExpectedCost, Budget, BestThreshold or RecallFloor.
        trainer: Options for Lightning's Trainer, such as --trainer.devices 2.
        patience: Stop one network after this many validations with no gain; null never stops early.
        encoder: For text or images: a model's name on Hugging Face's hub, a folder, or ngrams.
        finetune: Train the encoder too, with LoRA. By default it stays frozen.
    """

    network: Component | None = None
    loss: Component | None = None
    sampler: Component | None = None
    resampler: list[Component] | Component | None = None
    callbacks: list[Component] | Component | None = None
    ensemble: Component | None = None
    optimizer: Component | None = None
    module: Component | None = None
    head: str | None = None
    decision: Component | None = None
    trainer: dict[str, Any] | None = None
    patience: int | None = 8
    encoder: Component | None = None
    finetune: bool = False

    def named(self, *parts: str) -> list[str]:
        """Those of ``parts`` that are set."""
        return [part for part in parts if getattr(self, part)]


def as_spec(component: Component) -> Spec:
    return {"use": component} if isinstance(component, str) else dict(component)


def as_specs(components: list[Component] | Component | None) -> list[Spec]:
    listed = components if isinstance(components, list) else [components]
    return [as_spec(component) for component in listed if component]
