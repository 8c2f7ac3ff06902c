"""Collect the logits that a module's own validation step computes, without editing the module."""

from contextlib import suppress
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from imbtrain.callbacks.held_out import HeldOutPass
from imbtrain.checks import as_logits
from imbtrain.samplers.inference import evaluating


class _HeadRan(Exception):
    """Ends a replayed step at the head, before it can log or update the module's metrics."""


class _Recorder:
    """A forward hook. It is an object, not a closure, so that a hooked module still pickles."""

    def __init__(self) -> None:
        self.outputs: list[Any] | None = None
        self.interrupts = False

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.outputs is not None:
            output = getattr(output, "logits", output)
            # A copy, since the step may go on to change its logits in place.
            self.outputs.append(output.detach().clone() if isinstance(output, Tensor) else output)
            if self.interrupts:
                raise _HeadRan

    def take(self) -> list[Any]:
        outputs, self.outputs = self.outputs or [], None
        return outputs


class LogitTap:
    """Listens to a head. Attach it before the first batch, or ``torch.compile`` misses it."""

    def __init__(self, module: LightningModule, name: str, head: nn.Module) -> None:
        self.module, self.name = module, name
        self._head, self._whole = _Recorder(), _Recorder()
        self._handles = [
            head.register_forward_hook(self._head),
            module.register_forward_hook(self._whole),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def listen(self) -> None:
        self._head.outputs, self._whole.outputs = [], []

    def take(self, *, wrapped: bool = False) -> Tensor:
        """The logits of the step since :meth:`listen`."""
        heard, returned = self._head.take(), self._whole.take()
        if wrapped:  # DDP routes the step itself through forward()
            heard, returned = heard if self.name else heard[:-1], returned[:-1]
        if not heard or not isinstance(heard[0], Tensor):
            raise ValueError(
                f"The head {self.name!r} gave no tensor during validation_step. "
                "Pass head= with the submodule whose output is the logits."
            )
        logits: Tensor = heard[0]
        if not all(logits.equal(other) for other in heard[1:]):
            raise ValueError(
                f"The head {self.name!r} gave {len(heard)} different outputs in one "
                "validation_step. Pass head= with a submodule that gives the logits once a step."
            )
        for output in returned:
            self._check_unchanged(logits, output)
        return logits

    def replay(
        self,
        trainer: Trainer,
        held_out: HeldOutPass,
        limit: int | None = None,
        dataloader_idx: int | None = None,
    ) -> None:
        """Fill ``held_out`` from up to ``limit`` of its batches, leaving no trace on the run."""
        module, precision, loader = self.module, trainer.precision_plugin, dataloader_idx or 0
        step = module.validation_step
        takes_index = is_param_in_hook_signature(step, "batch_idx", min_args=2)
        silent, brief = patch.object(module, "log"), patch.object(self._head, "interrupts", True)
        with evaluating(module), silent, brief:
            for index, batch in enumerate(islice(held_out.loader, limit)):
                batch = module._on_before_batch_transfer(precision.convert_input(batch), loader)
                batch = module._apply_batch_transfer_handler(batch, module.device, loader)
                indices = (index if takes_index else None, dataloader_idx)
                self.listen()
                with precision.val_step_context(), suppress(_HeadRan):
                    step(batch, *(i for i in indices if i is not None))
                held_out.add(batch, self.take())

    def _check_unchanged(self, logits: Tensor, output: Any) -> None:
        """Users calibrate what the module returns, so that must be what the head gave."""
        if not (
            isinstance(output, Tensor)
            and output.is_floating_point()
            and output.numel() == logits.numel()
            and output.squeeze().shape == logits.squeeze().shape
        ):
            return
        width = logits.shape[-1] if logits.ndim > 1 else 1
        first, second = (
            as_logits(scores.float().reshape(-1, width)).log_softmax(1)
            for scores in (logits, output)
        )
        if not torch.allclose(first, second, rtol=0.02, atol=0.02, equal_nan=True):
            raise ValueError(
                f"{type(self.module).__name__} changes the output of its head {self.name!r} before "
                "returning it, so a calibrator for the head would not fit what it returns. Return "
                "the logits as they are, or pass head= with a submodule that includes the change."
            )
