"""A DataLoader that resumes exactly, and fetches in-memory tensors a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch.utils import data

from imbtrain.samplers.base import EpochSampler, ShuffleSampler
from imbtrain.samplers.fetching import batch_fetcher


class DataLoader(data.DataLoader):
    """:class:`torch.utils.data.DataLoader`, with the same arguments and batches."""

    def __init__(
        self,
        dataset: data.Dataset,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if shuffle and sampler is None and not isinstance(dataset, data.IterableDataset):
            generator = kwargs.get("generator")
            seed = None if generator is None else generator.initial_seed()
            shuffle, sampler = None, ShuffleSampler(len(dataset), seed)
        super().__init__(dataset, batch_size, shuffle, sampler, *args, **kwargs)
        if isinstance(sampler, EpochSampler):
            sampler.check_dataset(dataset)
        self._fetch = None
        self._place = None
        self._resume = None

    def __iter__(self) -> Iterator[Any]:
        own = isinstance(self.sampler, EpochSampler)
        epoch, skip = (self.sampler.epoch if own else 0), 0
        if self._resume and self._resume[0] == epoch:
            skip = self._resume[1]
        self._resume = None
        if own and skip:
            self.sampler.seek(epoch, skip * (self.batch_size or 1))
        for done, batch in enumerate(islice(self._batches(), 0 if own else skip, None), skip + 1):
            self._place = (epoch, done)
            yield batch
        self._place = None

    def _batches(self) -> Iterator[Any]:
        fetch = self.collate_fn is data.default_collate and batch_fetcher(self.dataset)
        if not fetch or self.batch_size is None:
            return super().__iter__()
        if isinstance(self.sampler, EpochSampler):
            entries = self.sampler.next_entries()
        elif type(self.sampler) is data.SequentialSampler:
            entries = np.arange(len(self.sampler))
        else:
            return (fetch(np.array(rows)) for rows in self.batch_sampler)
        size = self.batch_size
        stop = len(entries) - size + 1 if self.drop_last else len(entries)
        return (fetch(entries[start : start + size]) for start in range(0, stop, size))

    def state_dict(self) -> dict[str, Any]:
        own = isinstance(self.sampler, EpochSampler)
        return {
            "place": self._resume or self._place,
            "sampler": self.sampler.state_dict() if own else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resume = state["place"]
        if state["sampler"]:
            self.sampler.load_state_dict(state["sampler"])
            if self._resume:
                self.sampler.seek(self._resume[0])
