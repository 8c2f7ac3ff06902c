"""What every sampler shares: epochs, seeds, ranks and state."""

from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import chain
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from imbtrain.checks import TensorLike, as_logits, check_count, refuse_probabilities
from imbtrain.devices import moved
from imbtrain.docstrings import fill_args
from imbtrain.launchers import dataset_being_read
from imbtrain.samplers.draws import BLOCK, deal, spread
from imbtrain.samplers.indices import as_indices
from imbtrain.samplers.replicas import Replica
from imbtrain.seeding import derive_seed


# Lightning leaves a DistributedSampler alone, and wraps or rebuilds any other sampler.
class EpochSampler(Replica, DistributedSampler):  # type: ignore[override]
    """A sampler whose draw depends only on its seed and the epoch, and is shared between ranks.

    The epoch advances when a pass takes its first index, so a plain loop gets fresh draws.

    Args:
        num_rows: The length that the dataset must have.
        num_drawn: Rows in an epoch, over all ranks.
        seed: If None, a new one from torch's global generator; under DDP, rank 0's.
        num_replicas: How many processes share each epoch. If None, it is found by itself under DDP.
        rank: Which of them this is. If None, it is found by itself under DDP.

    Attributes:
        class_counts: Rows of each class in an epoch, over all ranks, ``(C,)``.
        epoch: The epoch that the next pass draws.
        before_draw: Called with its number when an epoch begins.

    Example:
        >>> class EvenRows(EpochSampler):
        ...     def draw(self, epoch, seed):
        ...         return np.arange(0, self.num_rows, 2), np.array([self.num_drawn])
        >>> sorted(EvenRows(6, 3, seed=0, num_replicas=None, rank=None))
        [0, 2, 4]
    """

    rebalances = True
    class_counts: Tensor | None = None
    before_draw: Callable[[int], None] | None = None

    def __init__(
        self,
        num_rows: int,
        num_drawn: int,
        seed: int | None,
        num_replicas: int | None,
        rank: int | None,
    ) -> None:
        Replica.__init__(self, seed, num_replicas, rank)
        self.num_rows = num_rows
        self.num_drawn = num_drawn
        self._position = 0
        # The running pass: its epoch, and where the block being read ends and what is left of it.
        self._running: tuple[int, int, Iterator[Any]] | None = None

    def draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's entries for all ranks, in shuffled runs to spread out, and the runs' sizes.

        Args:
            epoch: The number of the epoch, from 0.
            seed: The same on every rank. The result must depend on no other randomness.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> sampler.draw(epoch=0, seed=0)[1].tolist()
            [10, 10]
        """
        raise NotImplementedError

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """Rows in an epoch on each rank."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """Rows in an epoch over all ranks, with those repeated to give them equal lengths."""
        return len(self) * self.num_replicas

    def __len__(self) -> int:
        return -(-self.num_drawn // self.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[Iterator[Any]]:
        self.check_wiring(dataset_being_read())  # torch's own loader never shows it the dataset
        epoch, position = self.epoch, self._position
        entries = self.next_entries()
        for start in range(0, len(entries), BLOCK):
            indices = as_indices(entries[start : start + BLOCK])
            self._running = (epoch, position + start + len(indices), block := iter(indices))
            yield block
        self._running = None

    def next_entries(self) -> np.ndarray:
        """This rank's next pass as one array (see :mod:`.indices`). Advances the epoch."""
        self.join_ranks()
        if self.before_draw and not self._position:
            self.before_draw(self.epoch)
        share = deal(*self.draw(self.epoch, self.seed), self.rank, self.num_replicas)
        rng = np.random.default_rng(derive_seed(self.seed, self.epoch, self.rank))
        entries = spread(*share, rng)[self._position :]
        self.seek(self.epoch + 1)
        return entries

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass draw ``epoch``. A position restored within that epoch is kept.

        Args:
            epoch: The number of the epoch, from 0.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> first = list(sampler)
            >>> sampler.set_epoch(0)
            >>> list(sampler) == first
            True
        """
        self.seek(epoch, self._position if epoch == self.epoch else 0)

    @fill_args(set_epoch)
    def seek(self, epoch: int, position: int = 0) -> None:
        """Make the next pass begin within an epoch.

        Args:
            position: How many of this rank's first rows to leave out.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> sampler.seek(epoch=3, position=15)
            >>> len(list(sampler)), len(list(sampler))
            (5, 20)
        """
        self.epoch = check_count(epoch, "epoch", 0)
        self._position = check_count(position, "position", 0)
        self._running = None

    def state_dict(self) -> dict[str, Any]:
        """The seed, the place reached, and whatever the sampler has learnt from the model."""
        epoch, position = self.epoch, self._position
        if self._running:
            epoch, block_end, block = self._running
            position = block_end - length_hint(block)
        return {"rows": self.num_rows, "seed": self.seed, "epoch": epoch, "position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from :meth:`state_dict`.

        Args:
            state: What ``state_dict`` gave, for a sampler over the same rows.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> state, first = sampler.state_dict(), list(sampler)
            >>> sampler.load_state_dict(state)
            >>> list(sampler) == first
            True
        """
        if state["rows"] != self.num_rows:
            raise ValueError(
                f"The state is of a sampler over {state['rows']} rows, and this one has "
                f"{self.num_rows}. Resume on the same data, or load only the model's weights."
            )
        self.adopt_seed(state["seed"])
        self.seek(state["epoch"], state["position"])

    def check_dataset(self, dataset: object) -> None:
        """Refuse a dataset that cannot serve this sampler's draws.

        Args:
            dataset: What the loader reads with this sampler's indices.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> sampler.check_dataset(range(100))  # any other length raises
        """
        self.check_wiring(dataset)

    @fill_args(check_dataset)
    def check_wiring(self, dataset: object) -> None:
        """The checks for those faults that reading ``dataset`` would pass over in silence.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> sampler.check_wiring(range(100))  # any other length raises
        """
        self.check_rows(dataset)

    @fill_args(check_dataset)
    def check_rows(self, dataset: object) -> None:
        """Refuse a dataset whose rows are not the ones that the sampler was built on.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> sampler.check_rows(range(100))  # any other length raises
        """
        if isinstance(dataset, Sized) and len(dataset) != self.num_rows:
            raise ValueError(
                f"{type(self).__name__} was built on {self.num_rows} rows, but the dataset has "
                f"{len(dataset)}. {self._remedy(len(dataset))}"
            )

    def _remedy(self, rows: int) -> str:
        return (
            "Build it from this dataset's own labels; for a Subset they are labels[subset.indices]."
        )

    def logit_offset(self) -> Tensor:
        """What to add to ``(N, C)`` logits to undo the sampling: ``log(true / drawn share)``.

        Raises:
            ValueError: If a row's chance of being drawn depends on more than its class.
        """
        raise self._needs_calibration("draws rows by more than their class")

    def probabilities(self, logits: TensorLike) -> Tensor:
        """True-to-life ``(N, C)`` probabilities from a model that was trained on this sampler.

        This needs no validation data, but trusts the model to fit the mix that it saw, which
        one that has memorised its rare rows does not. ``Calibrate`` is safer.

        Args:
            logits: The model's output, ``(N, C)``, or a single logit, ``(N,)``.

        Example:
            >>> from imbtrain import UnderSampler
            >>> sampler = UnderSampler([0] * 90 + [1] * 10)
            >>> sampler.probabilities(torch.zeros(1, 2)).float()
            tensor([[0.9000, 0.1000]])
        """
        offset, scores = self.logit_offset(), as_logits(logits)
        refuse_probabilities(scores, "Pass the model's output from before its softmax.")
        if scores.shape[1] != len(offset):
            raise ValueError(
                f"logits are for {scores.shape[1]} classes, but the sampler's labels have "
                f"{len(offset)}. Pass the logits of the model that it trained."
            )
        return torch.softmax(scores + moved(offset, scores.device), 1)

    def _needs_calibration(self, reason: str) -> ValueError:
        return ValueError(
            f"This {type(self).__name__} {reason}, so its class mix cannot turn scores into "
            "probabilities. Fit Calibrate or a Calibrator on validation data."
        )


class ShuffleSampler(EpochSampler):
    """Every row once an epoch: ``shuffle=True``, in an order that a resumed run can repeat."""

    rebalances = False

    def __init__(self, num_rows: int, seed: int | None = None) -> None:
        super().__init__(num_rows, num_rows, seed, None, None)

    def draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.default_rng(derive_seed(seed, epoch)).permutation(self.num_rows)
        return order, np.array([self.num_rows])
