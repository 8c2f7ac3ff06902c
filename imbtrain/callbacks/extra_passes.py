"""Run a LightningModule on batches outside the Trainer's own loops."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn.parallel import DistributedDataParallel

from imbtrain.patching import MethodPatch
from imbtrain.samplers import DataLoader

R = TypeVar("R")


def loader_of_rows(like: Any, dataset: Any, rows: Any, batch_size: int | None) -> DataLoader:
    """A loader of these ``rows`` of ``dataset``, with the workers and collation of ``like``."""
    return DataLoader(
        dataset,
        batch_size,
        sampler=rows,
        num_workers=like.num_workers,
        collate_fn=like.collate_fn,
        worker_init_fn=like.worker_init_fn,
        multiprocessing_context=like.multiprocessing_context,
    )


def through_strategy(trainer: Any, function: Callable[..., R], *arguments: Any) -> R:
    """Call ``function`` within the wrapper's ``forward``, where sharded weights are whole."""
    module, wrapper = trainer.lightning_module, trainer.model
    if wrapper is module or isinstance(wrapper, DistributedDataParallel):
        return function(*arguments)

    def redirected(forward: Any, *given: Any) -> R:
        patch.remove()
        return function(*given)

    with MethodPatch(module, "forward", redirected) as patch:
        return wrapper(*arguments)
