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
from imbtrain.callbacks.extra_passes import loader_of_rows, through_strategy
from imbtrain.checks import check_count
from imbtrain.heads import HeadSearch, named_head
from imbtrain.launchers import transferred
from imbtrain.samplers import DataLoader
from imbtrain.samplers.adaptive import AdaptiveSampler
from imbtrain.samplers.inference import Forward, evaluating, head_input, run_model, wrongness
from imbtrain.samplers.wiring import sampler_of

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

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = RefreshSampler(every_n_epochs=2)
        >>> trainer = Trainer(callbacks=[callback], logger=False)
    """

    without_trainer = "call the sampler's update() with new scores or embeddings"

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
        sampler.check_rows(self.dataset)
        if self._state:
            sampler.load_state_dict(self._state)
        self._head = None if self.head is None else named_head(module, self.head)
        # A resumed Trainer skips some epoch hooks, but no epoch can begin without its draw.
        sampler.before_draw = partial(self._refresh, trainer, loader)
        self._sampler = sampler

    def _detach(self) -> None:
        if self._sampler is not None:
            self._state = self._sampler.state_dict()
            self._sampler.before_draw = None
            self._sampler = None

    def _refresh(self, trainer: Any, loader: Any, epoch: int) -> None:
        assert self._sampler is not None
        for learner in self._sampler.learners():
            rows, drawn = learner.needed_rows, self._sampler.num_drawn
            if not epoch or not len(rows):
                continue
            period = self.every_n_epochs or math.ceil(
                len(rows) / drawn / _ROWS_READ_PER_ROW_TRAINED
            )
            if epoch % period == 0:
                # Equal shares, since under FSDP every rank must run as many batches.
                shares = np.resize(rows, (trainer.world_size, -(-len(rows) // trainer.world_size)))
                values = self._read(trainer, loader, shares[trainer.global_rank], learner)
                learner.learn(_gathered(values, trainer)[: len(rows)])

    def _read(
        self, trainer: Any, loader: Any, rows: np.ndarray, learner: AdaptiveSampler
    ) -> Tensor:
        dataset = loader.dataset if self.dataset is None else self.dataset
        size = self.batch_size or 4 * getattr(loader.batch_sampler, "batch_size", 1)
        module = trainer.lightning_module
        measure = self._embeddings if learner.learns_from == "embeddings" else self._scores
        with evaluating(module), trainer.precision_plugin.forward_context():
            batches = _with_progress(loader_of_rows(loader, dataset, rows, size), trainer)
            moved = (transferred(trainer, batch) for batch in batches)
            return torch.cat(
                [through_strategy(trainer, partial(measure, module), b) for b in moved]
            )

    def _scores(self, module: Any, batch: Any) -> Tensor:
        return wrongness(module, batch, self.forward, batch_labels(batch, self.labels))

    def _embeddings(self, module: Any, batch: Any) -> Tensor:
        if self._head is None:
            search = HeadSearch(module)
            search.run(run_model, module, batch, self.forward)
            self._head = named_head(module, search.head())
        rows = len(batch_labels(batch, self.labels))
        return head_input(module, self._head, batch, self.forward, rows)[0]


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


def _gathered(values: Tensor, trainer: Any) -> Tensor:
    if trainer.world_size == 1:
        return values
    shares: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(shares, values)
    return torch.cat(shares)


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
