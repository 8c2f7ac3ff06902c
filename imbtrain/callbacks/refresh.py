"""Keep a sampler's scores or embeddings in step with the model that it feeds."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from rich.progress import Progress, track
from torch import Tensor

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.callbacks.base import Callback
from imbtrain.checks import check_count
from imbtrain.heads import find_head
from imbtrain.samplers import DataLoader, EpochSampler
from imbtrain.samplers.adaptive import AdaptiveSampler
from imbtrain.samplers.inference import Forward, evaluating, head_input, wrongness
from imbtrain.samplers.loader import sampler_of

# By default a refresh reads at most this many rows for each row trained on since the last.
_ROWS_READ_PER_ROW_TRAINED = 20


class RefreshSampler(Callback):
    """Run the model over the training rows every few epochs, and update the loader's sampler.

    ``HardNegativeSampler`` gets scores; the cluster and synthetic samplers get embeddings. Only
    the rows that the sampler needs are read, and the ranks share them out.

    Args:
        every_n_epochs: By default as often as reads at most 20 rows for each row trained on.
        head: The submodule whose input is the embedding. By default the output ``nn.Linear``.
        batch_size: For the pass. By default four times that of training.
        dataset: The training rows without augmentation. By default the loader's own dataset.
        labels: Where a batch holds its labels: a key, a position or a function.
        forward: Gives the logits, from the module and a batch. By default the module gets the
            batch's first item, or a dict's entries other than the labels as keywords.
    """

    def __init__(
        self,
        every_n_epochs: int | None = None,
        head: str | None = None,
        *,
        batch_size: int | None = None,
        dataset: Any = None,
        labels: LabelSource = None,
        forward: Forward | None = None,
    ) -> None:
        for name, value in (("every_n_epochs", every_n_epochs), ("batch_size", batch_size)):
            if value is not None:
                check_count(value, name)
        self.every_n_epochs, self.head, self.batch_size = every_n_epochs, head, batch_size
        self.dataset, self.labels, self.forward = dataset, labels, forward
        self._sampler: AdaptiveSampler | None = None
        self._state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        # Lightning restores a loader's state only in mid-epoch, and a callback's always.
        return self._state if self._sampler is None else self._sampler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._state = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        before = self._sampler
        self._attach(trainer, pl_module)
        if self._sampler is not None and self._sampler is not before:  # the loader was built again
            self._sampler.seek(trainer.current_epoch)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._detach()

    def _attach(self, trainer: Any, module: Any) -> None:
        loader, sampler = _find_sampler(trainer)
        if sampler is self._sampler:
            return
        self._detach()
        sampler.check_dataset(loader.dataset)
        EpochSampler.check_dataset(sampler, self.dataset)  # it makes no blends
        if self._state:
            sampler.load_state_dict(self._state)
        embeds = any(part.learns_from == "embeddings" for part in sampler.learners())
        head = find_head(module, self.head)[1] if embeds else None
        # A resumed Trainer skips some epoch hooks, but no epoch can begin without its draw.
        sampler.before_draw = partial(self._refresh, trainer, loader, head)
        self._sampler = sampler

    def _detach(self) -> None:
        if self._sampler is not None:
            self._state = self._sampler.state_dict()
            self._sampler.before_draw = None
            self._sampler = None

    def _refresh(self, trainer: Any, loader: Any, head: Any, epoch: int) -> None:
        assert self._sampler is not None
        for learner in self._sampler.learners():
            rows, drawn = learner.needed_rows, self._sampler.num_drawn
            if not epoch or not len(rows):
                continue
            period = self.every_n_epochs or math.ceil(
                len(rows) / drawn / _ROWS_READ_PER_ROW_TRAINED
            )
            if epoch % period == 0:
                share = np.array_split(rows, trainer.world_size)[trainer.global_rank]
                layer = head if learner.learns_from == "embeddings" else None
                learner.learn(_gathered(self._read(trainer, loader, share, layer), trainer))

    def _read(self, trainer: Any, loader: Any, rows: np.ndarray, head: Any) -> list[Tensor]:
        """The embeddings that ``head`` gets for ``rows`` or, with no head, their scores."""
        module, precision = trainer.lightning_module, trainer.precision_plugin
        batches = DataLoader(
            loader.dataset if self.dataset is None else self.dataset,
            self.batch_size or 4 * getattr(loader.batch_sampler, "batch_size", 1),
            sampler=rows,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        values = []
        with evaluating(module), precision.forward_context():
            for batch in _with_progress(batches, trainer):
                batch = module._on_before_batch_transfer(precision.convert_input(batch))
                batch = trainer.strategy.batch_to_device(batch)
                labels = batch_labels(batch, self.labels)
                if head is None:
                    values.append(wrongness(module, batch, self.forward, labels))
                else:
                    values.append(head_input(module, head, batch, self.forward, len(labels)))
        return values


def _find_sampler(trainer: Any) -> tuple[Any, AdaptiveSampler]:
    loaders = trainer.train_dataloader
    found = [
        (loader, sampler)
        for loader in CombinedLoader(loaders).flattened
        if isinstance(sampler := sampler_of(loader), AdaptiveSampler)
    ]
    if len(found) != 1:
        raise ValueError(
            f"RefreshSampler found {len(found)} samplers to refresh. Give one training loader a "
            "HardNegativeSampler, ClusterSampler, SMOTESampler or ADASYNSampler."
        )
    return found[0]


def _gathered(values: list[Tensor], trainer: Any) -> Tensor:
    if trainer.world_size == 1:
        return torch.cat(values)
    shares: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(shares, torch.cat(values) if values else None)
    return torch.cat([share for share in shares if share is not None])


def _with_progress(batches: DataLoader, trainer: Any) -> Iterator[Any]:
    bar, title = trainer.progress_bar_callback, "Refreshing the sampler"
    if bar is None or not trainer.is_global_zero or not getattr(bar, "is_enabled", True):
        yield from batches
    elif isinstance(progress := getattr(bar, "progress", None), Progress):
        # A terminal has room for one live display, so the bar joins Lightning's.
        task = progress.add_task(title, total=len(batches))
        yield from progress.track(batches, task_id=task)
        progress.remove_task(task)
    else:
        yield from track(batches, title, transient=True)
