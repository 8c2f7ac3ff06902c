"""The set-ups that embedding oversampling cannot serve, known before the first batch."""

import copy

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn

from imbtrain.heads import check_gives_logits

SHARDING_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


def as_row_loss(loss: nn.Module) -> nn.Module:
    """A copy of ``loss`` that gives one value a row."""
    if not callable(loss):
        raise TypeError(f"loss={loss!r} is not a loss. Pass a module, such as FocalLoss().")
    shifts = (getattr(loss, name, None) for name in ("weight", "pos_weight", "log_shift"))
    if any(shift is not None for shift in shifts) or getattr(loss, "label_smoothing", None):
        raise ValueError(
            f"loss={type(loss).__name__} has class weights, offsets or label smoothing, but the "
            "synthetic rows already have the target mix. Keep those to the module's own loss."
        )
    loss = copy.copy(loss)
    if hasattr(loss, "reduction"):
        vars(loss)["reduction"] = "none"
    return loss


def check_supported(trainer: Trainer, module: LightningModule) -> None:
    """Refuse a Trainer or a step that cannot be served, with the reason."""
    if not module.automatic_optimization:
        raise ValueError(
            "Embedding oversampling adds to the loss that training_step returns, which manual "
            "optimisation ignores. Set automatic_optimization = True, or use a sampler."
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise ValueError(
            "Embedding oversampling needs each batch's labels before the step runs, and "
            "training_step(dataloader_iter) hides them. Take (batch, batch_idx) instead."
        )
    # By name, since each of Lightning's two import paths has its own classes.
    if SHARDING_STRATEGIES & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
        raise ValueError(
            f"{type(trainer.strategy).__name__} shards the head, and embedding oversampling needs "
            "its weights whole. Use strategy='ddp', or a sampler."
        )


def check_head(module: nn.Module, name: str, head: nn.Module, taken: list[nn.Module]) -> None:
    """``taken`` are the heads of the Trainer's other such callbacks."""
    if head is module:
        raise ValueError("head='' is the whole module. Name the submodule that gives the logits.")
    check_gives_logits(name, head)
    if any(head in other.modules() or other in head.modules() for other in taken):
        raise ValueError(
            f"Two embedding callbacks use the head {name!r}, and each would correct the class "
            "mix. Keep one."
        )
