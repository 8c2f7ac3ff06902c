"""A DataLoader that resumes exactly, and fetches in-memory data a batch at a time."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from imbtrain import launchers
from imbtrain.samplers.base import EpochSampler, ShuffleSampler
from imbtrain.samplers.fetching import EntryBatches, WholeBatches, batch_fetcher
from imbtrain.samplers.stream import BalancedStream
from imbtrain.samplers.wiring import layers, sampler_of

_ARGUMENTS = inspect.signature(data.DataLoader).parameters.keys()
_BATCHING = {"batch_size", "shuffle", "sampler", "batch_sampler", "collate_fn", "drop_last"}
_WORKER_OPTIONS = _ARGUMENTS - {"dataset", *_BATCHING}


class DataLoader(data.DataLoader[Any]):
    """A drop-in :class:`torch.utils.data.DataLoader` with three additions.

    - Its ``state_dict``, which Lightning keeps in checkpoints, resumes at the next batch.
    - With default collation it takes a batch in one step from a ``TensorDataset`` (for which it
      starts no workers), or from a dataset with a method ``fetch_batch(rows)``.
    - It refuses a sampler that was built on another number of rows than the dataset has.

    Args:
        dataset: The rows, by index or as a stream.
        batch_size: Rows in a batch, or None if the dataset makes the batches.
        shuffle: Read the rows in a new order each epoch, one that a resumed run repeats.
        sampler: Gives the indices to read, such as ``UnderSampler(labels)``.
        batch_sampler: Gives a list of indices for each batch, in place of ``batch_size``,
            ``shuffle``, ``sampler`` and ``drop_last``.
        num_workers: Processes that read the dataset. At 0 this one does.
        collate_fn: Makes a batch from a list of items. By default they are stacked.
        pin_memory: Copy batches to page-locked memory, from which a GPU reads faster.
        drop_last: Leave out a last batch that is not full.
        timeout: Seconds to wait for a worker's batch. At 0 there is no limit.
        worker_init_fn: Called in each worker with its number, before it reads.
        multiprocessing_context: How workers start, such as ``"spawn"``.
        generator: Seeds the shuffle and the workers.
        prefetch_factor: Batches that each worker reads ahead. By default 2.
        persistent_workers: Keep the workers from one epoch to the next.
        pin_memory_device: Deprecated by torch, which pins for the current accelerator.
        in_order: If False, workers' batches come as they are ready, and a resume is not exact.

    Example:
        >>> from imbtrain import UnderSampler
        >>> y = torch.tensor([0] * 90 + [1] * 10)
        >>> loader = DataLoader(data.TensorDataset(y), batch_size=10, sampler=UnderSampler(y))
        >>> [int(labels.sum()) for (labels,) in loader]
        [5, 5]
    """

    dataset: Any

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if shuffle and sampler is None and not isinstance(dataset, data.IterableDataset):
            seed = None if generator is None else _seed_from(generator)
            shuffle, sampler = None, ShuffleSampler(len(dataset), seed)
        super().__init__(**{name: value for name, value in locals().items() if name in _ARGUMENTS})
        found = sampler_of(self)
        self._sampler = found if isinstance(found, EpochSampler) else None
        if self._sampler is not None:
            self._sampler.check_dataset(dataset)
        self._source = dataset if isinstance(dataset, BalancedStream) else self._sampler
        self._workers: tuple[dict[str, Any], data.DataLoader[Any]] | None = None
        # Each place is an epoch and the batches that it has given.
        self._place: tuple[int, int] | None = None
        self._resume_at: tuple[int, int] | None = None
        self._next_epoch = self._counts_after = 0
        # Where the last pass was broken off, as limit_train_batches does to every pass.
        self._cut_at: int | None = None
        self._counts_epochs = self._is_restored = False

    def _whole_batches(self, skip: int) -> Iterator[Any] | None:
        """The batches, each fetched in one step, if that can be done.

        It is decided at each pass, since Lightning and users set attributes after ``__init__``.
        """
        if (
            self.collate_fn is not data.default_collate
            or type(self.batch_sampler) is not data.BatchSampler
            or isinstance(self.dataset, data.IterableDataset)
            or not (fetch := batch_fetcher(self.dataset))
        ):
            return None
        # Sending a batch back from a worker takes longer than gathering it from tensors.
        in_memory = not any(hasattr(layer, "fetch_batch") for layer in layers(self.dataset))
        names = ["pin_memory"] if in_memory else _WORKER_OPTIONS
        options = {name: getattr(self, name) for name in names}
        entries = EntryBatches(self.batch_sampler, len(self.dataset))
        if not options.get("num_workers") and not self.pin_memory:
            return map(fetch, islice(entries, skip, None))
        if self._workers is None or self._workers[0] != options:  # else persistent ones live on
            inner = data.DataLoader(WholeBatches(fetch), None, sampler=entries, **options)
            self._workers = options, inner
        return islice(self._workers[1], skip, None)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._source is not None and (start := launchers.trainer_start(self)):
            epoch, saved = start
            if saved and (seed := _saved_seed(saved)) is not None:
                self._source.suggest_seed(seed)
            if isinstance(self._source, BalancedStream) and not self._is_restored:
                self._source.set_epoch(epoch)
        self._place = self._used_place()
        if self._place and self._place[1] <= self._counts_after:
            self._resume_at = self._place
        return self._one_pass()

    def _used_place(self) -> tuple[int, int] | None:
        return self._place and (self._place[0], self._place[1] - launchers.batches_read_ahead())

    # As a generator this starts no worker until Lightning has set the epoch.
    def _one_pass(self) -> Iterator[Any]:
        epoch, done, rolled_over = self._starting_place()
        self._next_epoch = epoch + 1
        # After a resume Lightning can drop a pass unused, or re-enter a finished epoch for one
        # batch. The next pass must then go on from there.
        self._counts_after = done + rolled_over
        for batch in self._batches(epoch, done):
            done += 1
            self._place = (epoch, done)
            yield batch
        self._place = None

    def _starting_place(self) -> tuple[int, int, bool]:
        """The epoch, its batches to skip, and whether it follows a restored one that was over."""
        resume_at, self._resume_at = self._resume_at, None
        asked = self._next_epoch if self._source is None else self._source.epoch
        if resume_at is None:
            self._cut_at = self._place[1] if self._place else None
            return (self._next_epoch if self._counts_epochs else asked), 0, False
        epoch, done = resume_at
        if self._sampler is not None:
            if asked == epoch:
                return epoch, done, False
            # Lightning's count runs ahead after some resumes, and would skip an epoch's rows.
            self._counts_epochs = True
        streamed = isinstance(self.dataset, data.IterableDataset)
        if done == self._cut_at or (not streamed and done == len(self)):
            return epoch + 1, 0, True
        return epoch, done, False

    def _batches(self, epoch: int, skip: int) -> Iterator[Any]:
        if isinstance(stream := self._source, BalancedStream):
            stream.join_ranks()
            stream.set_epoch(epoch)
            batches = super().__iter__()
            if self.num_workers:  # they advance only their own copies
                stream.set_epoch(epoch + 1)
            return islice(batches, skip, None)
        if self._sampler is not None and (skip or epoch != self._sampler.epoch):
            if self.batch_sampler is None or type(self.batch_sampler) is data.BatchSampler:
                self._sampler.seek(epoch, skip * getattr(self.batch_sampler, "batch_size", 1))
                skip = 0
            else:
                self._sampler.seek(epoch)
        return self._whole_batches(skip) or islice(super().__iter__(), skip, None)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch trained on, however far workers have read ahead."""
        return {
            "place": self._resume_at or self._used_place(),
            "next_epoch": self._next_epoch,
            "cut_at": self._cut_at,
            "sampler": None if self._sampler is None else self._sampler.state_dict(),
            "stream_seed": self.dataset.seed if isinstance(self.dataset, BalancedStream) else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from :meth:`state_dict`.

        Args:
            state: What ``state_dict`` gave, for a loader of the same data.

        Example:
            >>> loader, resumed = DataLoader(range(6), 2), DataLoader(range(6), 2)
            >>> first = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [tensor([2, 3]), tensor([4, 5])]
        """
        self._resume_at, self._place = state["place"], None
        self._cut_at, self._is_restored = state["cut_at"], True
        self._next_epoch, self._counts_epochs = state["next_epoch"], False
        if isinstance(self._source, BalancedStream):
            self._source.set_epoch(self._next_epoch)
            if (seed := _saved_seed(state)) is not None:
                self._source.adopt_seed(seed)
        elif self._sampler is not None and state["sampler"]:
            self._sampler.load_state_dict(state["sampler"])
            if self._resume_at:
                self._sampler.seek(self._resume_at[0])


def _saved_seed(state: Mapping[str, Any]) -> int | None:
    """None in format 1, for a stream."""
    return state["sampler"]["seed"] if state["sampler"] else state.get("stream_seed")


def _seed_from(generator: torch.Generator) -> int:
    """The seed of an unused generator, and otherwise a draw. Either way the generator moves on."""
    unused = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    is_unused = generator.get_state().equal(unused.get_state())
    drawn = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    return generator.initial_seed() if is_unused else drawn
