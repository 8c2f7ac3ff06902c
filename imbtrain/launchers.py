"""Every use of Lightning's and Accelerate's private names, for what they offer no way to ask.

A sampler is never told who reads it, so some of these functions look at the calls in progress.
Nothing here imports either library, and a test pins each private name that is used.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

_LIGHTNING = ("lightning.", "pytorch_lightning.")
_SAMPLER_INJECTORS = {
    "lightning.pytorch.trainer.connectors.data_connector": "_DataConnector",
    "pytorch_lightning.trainer.connectors.data_connector": "_DataConnector",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The module and frame of each call in progress, innermost first."""
    frame = sys._getframe().f_back
    while frame:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def accelerate_is_running() -> bool:
    """Whether this process has made an ``Accelerator``, as Hugging Face's Trainer also does."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.AcceleratorState._shared_state)


def outer_sharder() -> Literal["shard", "dispatcher"] | None:
    """How the caller shares out what it reads, if it is Accelerate's or Lightning's wrapper.

    A shard reads everything on each rank and keeps its part. A dispatcher reads on rank 0 alone.
    """
    for module, frame in _callers():
        if module == "accelerate.data_loader" or module.endswith("fabric.utilities.distributed"):
            reader = type(frame.f_locals.get("self")).__name__
            if "Dispatcher" in reader:
                return "dispatcher"
            if "Shard" in reader or "SamplerWrapper" in reader:
                return "shard"
    return None


def dataset_being_read() -> Any:
    """The dataset of the DataLoader that is drawing from the caller, with no user code between."""
    for module, frame in _callers():
        if module == "torch.utils.data.dataloader":
            return getattr(frame.f_locals.get("self"), "_dataset", None)
        if not module.startswith(("imbtrain.", "torch.utils.data.", "accelerate.")):
            break
    return None


def _fit_loop(method: str) -> Any:
    """The Trainer's fit loop, if this ``method`` of it is in progress."""
    for module, frame in _callers():
        if module.startswith(_LIGHTNING) and module.endswith(".fit_loop"):
            return frame.f_locals["self"] if frame.f_code.co_name == method else None
    return None


def epoch_of_reload() -> int | None:
    """The epoch, if a Trainer that reloads its training loader is building one now."""
    loop = _fit_loop("setup_data")
    reloads = loop is not None and loop.trainer.reload_dataloaders_every_n_epochs > 0
    return loop.epoch_progress.current.processed if reloads else None


def trainer_start(loader: object) -> tuple[int, dict[str, Any] | None] | None:
    """If a Trainer is starting ``loader``: the epoch, and any saved state that it left unloaded.

    Lightning reads a stream's first batch before it sets the epoch, and loads no loader's state
    from a checkpoint that was saved between epochs.
    """
    if (loop := _fit_loop("setup_data")) is None or loop._combined_loader is None:
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    if not any(each is loader for each in stateful):
        return None
    is_first = loop._last_train_dl_reload_epoch == float("-inf")
    states = zip(stateful, loop._combined_loader_states_to_load if is_first else [], strict=False)
    saved = next((state for each, state in states if each is loader), None)
    return loop.epoch_progress.current.processed, saved


def batches_read_ahead() -> int:
    """The batches that the Trainer's loop, if that is the caller, has taken and not yet used."""
    for module, frame in _callers():
        loop = frame.f_locals.get("self") if module.startswith(_LIGHTNING) else None
        if hasattr(loop, "_data_fetcher"):
            return len(getattr(loop._data_fetcher, "batches", ()))  # type: ignore[union-attr]
    return 0


def keep_lightning_from_sharding(shards_itself: Callable[[Any], bool]) -> None:
    """Make Lightning leave alone the loaders for which ``shards_itself`` holds.

    Under DDP it looks only at ``loader.sampler``, and would drop a ``batch_sampler`` in silence.
    """
    for module, name in _SAMPLER_INJECTORS.items():
        owner: Any = getattr(sys.modules.get(module), name, None)
        original = getattr(owner, "_requires_distributed_sampler", None)
        if original is not None and original.__module__ != __name__:

            def requires(self: Any, dataloader: Any, original: Any = original) -> bool:
                return not shards_itself(dataloader) and original(self, dataloader)

            owner._requires_distributed_sampler = requires


def transferred(trainer: Any, batch: Any, dataloader_idx: int = 0) -> Any:
    """``batch`` as a step would get it: in the Trainer's precision, and past the transfer hooks."""
    module, batch = trainer.lightning_module, trainer.precision_plugin.convert_input(batch)
    batch = module._on_before_batch_transfer(batch, dataloader_idx)
    return trainer.strategy.batch_to_device(batch, module.device, dataloader_idx)


def build_validation_loaders(trainer: Any) -> None:
    """Build a fit's validation loaders now, if it has any. Lightning waits until it needs them."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.val_dataloaders is None and loop._data_source.is_defined():
        loop.setup_data()


def unwrapped_sampler(sampler: Any) -> Any:
    """The user's sampler, which under DDP Lightning hides inside one of its own."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
