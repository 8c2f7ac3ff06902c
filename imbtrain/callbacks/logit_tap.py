"""Collect the logits that a module's own validation step computes, without editing the module."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from imbtrain.callbacks.extra_passes import through_strategy
from imbtrain.callbacks.held_out import HeldOutPass
from imbtrain.checks import as_logits
from imbtrain.heads import HeadSearch, check_gives_logits, named_head
from imbtrain.launchers import transferred
from imbtrain.patching import MethodPatch
from imbtrain.samplers.inference import evaluating


class _HeadRan(Exception):
    """Ends a replayed step after the head, before it can log or update the module's metrics."""


class _Recorder:
    """Copies what a module's ``forward`` returns."""

    def __init__(self, module: nn.Module) -> None:
        self.outputs: list[Any] = []
        self._patch = MethodPatch(module, "forward", self._forward)

    @contextmanager
    def recording(self) -> Iterator[list[Any]]:
        # A checkpoint that is saved within a step starts a second recording within the first.
        earlier, was_applied = self.outputs, self._patch.is_applied
        self.outputs = []
        self._patch.apply()
        try:
            yield self.outputs
        finally:
            self.outputs = earlier
            if not was_applied:
                self._patch.remove()

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        logits = getattr(output, "logits", output)
        # A copy, since the step may go on to change its logits in place.
        self.outputs.append(logits.detach().clone() if isinstance(logits, Tensor) else logits)
        return output


class LogitTap:
    """Listens to the head called ``name`` or, with no name, to the one that a step shows."""

    def __init__(self, module: LightningModule, name: str | None) -> None:
        self.module, self.name = module, name
        self._whole = _Recorder(module)
        name = _pooling_decoder(module) if name is None else name
        if name is not None:
            self._attach(name)

    def find_head(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a training step, and learn the head from it."""
        search = HeadSearch(self.module)
        output = search.run(step, *args, **kwargs)
        with suppress(ValueError):  # training may run heads that validation does not
            self._attach(search.head())
        return output

    def listen(self, step: Callable[[], Any]) -> tuple[Any, Tensor]:
        """Run a validation step. Returns its result and its logits."""
        with self._whole.recording() as returned:
            if self.name is None:
                search = HeadSearch(self.module)
                output = search.run(step)
                heard = search.last_layers[self._attach(search.head())]
            else:
                with self._head.recording() as heard:
                    output = step()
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
        for scores in returned:
            self._check_unchanged(logits, scores)
        return output, logits

    def replay(
        self,
        trainer: Trainer,
        held_out: HeldOutPass,
        limit: int | None = None,
        dataloader_idx: int | None = None,
    ) -> None:
        """Fill ``held_out`` from up to ``limit`` of its batches, leaving no trace on the run."""
        module = self.module
        takes_index = is_param_in_hook_signature(module.validation_step, "batch_idx", min_args=2)
        silent = MethodPatch(module, "log", lambda *_, **__: None)
        with evaluating(module), silent:
            for index, batch in enumerate(islice(held_out.batches(), limit)):
                batch = transferred(trainer, batch, dataloader_idx or 0)
                indices = [
                    i for i in (index if takes_index else None, dataloader_idx) if i is not None
                ]
                with trainer.precision_plugin.val_step_context():
                    logits = through_strategy(trainer, self._replayed_logits, batch, *indices)
                held_out.add(batch, logits, self.head)

    def _replayed_logits(self, *arguments: Any) -> Tensor:
        def step() -> None:
            with self._stopping_after_head(), suppress(_HeadRan):
                self.module.validation_step(*arguments)

        return self.listen(step)[1]

    @contextmanager
    def _stopping_after_head(self) -> Iterator[None]:
        """The submodules around the head run to their end, since FSDP tidies up there."""
        running: list[nn.Module] = []

        def leave(*_: Any) -> None:
            running.pop()
            if self._head.outputs and not running:
                raise _HeadRan

        with ExitStack() as hooks:
            path = [] if self.name is None else self.name.split(".")
            for part in map(self.module.get_submodule, accumulate(path, "{}.{}".format)):
                hooks.enter_context(part.register_forward_pre_hook(lambda m, _: running.append(m)))
                hooks.enter_context(part.register_forward_hook(leave))
            yield

    def _attach(self, name: str) -> str:
        self.name, self.head = name, named_head(self.module, name)
        check_gives_logits(name, self.head)
        self._head = _Recorder(self.head)
        return name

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


def _pooling_decoder(model: nn.Module) -> str | None:
    """Hugging Face's decoders score every token, and only their own output has a row a text."""
    names = [
        name
        for name, part in model.named_modules()
        if type(part).__name__.endswith("ForSequenceClassification") and "score" in part._modules
    ]
    return names[0] if len(names) == 1 else None
