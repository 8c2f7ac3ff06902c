"""What every sampler shares: epochs, seeds, ranks and state."""

from collections.abc import Iterator, Mapping, Sized
from itertools import chain
from operator import length_hint
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from imbtrain.checks import TensorLike, as_logits, check_count
from imbtrain.samplers.draws import BLOCK, deal, spread
from imbtrain.seeding import derive_seed, resolve_seed


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Replicated:
    """A rank and a number of replicas, read from the process group unless they are given.

    They are read at each use, since Lightning starts the group after the loaders are built.
    """

    def __init__(self, num_replicas: int | None, rank: int | None) -> None:
        self._num_replicas = (
            None if num_replicas is None else check_count(num_replicas, "num_replicas")
        )
        self._rank = None if rank is None else check_count(rank, "rank", 0)
        if num_replicas is not None and rank is not None:
            self._check_rank(rank)

    @property
    def num_replicas(self) -> int:
        """How many processes share each epoch."""
        return self._num_replicas or (dist.get_world_size() if in_process_group() else 1)

    @property
    def rank(self) -> int:
        """Which of those processes this is."""
        if self._rank is not None:
            return self._check_rank(self._rank)
        if self.num_replicas == 1:
            return 0
        if not in_process_group():
            raise ValueError(
                f"num_replicas={self.num_replicas}, but no process group gives the rank. "
                "Pass rank too."
            )
        return self._check_rank(dist.get_rank())

    def _check_rank(self, rank: int) -> int:
        if rank >= self.num_replicas:
            raise ValueError(
                f"rank={rank} does not exist with num_replicas={self.num_replicas}. "
                "Ranks count from 0 to num_replicas - 1."
            )
        return rank


# Lightning leaves a DistributedSampler alone, and wraps or rebuilds any other sampler.
class EpochSampler(Replicated, DistributedSampler):  # type: ignore[misc]
    """A sampler whose draw depends only on its seed and the epoch, and is shared between ranks.

    The epoch advances when a pass takes its first index, so a plain loop gets fresh draws.

    Attributes:
        class_counts: Rows of each class in an epoch, over all ranks, ``(C,)``.
        num_rows: The length that the dataset must have.
        epoch: The epoch that the next pass draws.
    """

    rebalances = True
    class_counts: Tensor | None = None

    def __init__(
        self,
        num_rows: int,
        num_drawn: int,
        seed: int | None,
        num_replicas: int | None,
        rank: int | None,
    ) -> None:
        Replicated.__init__(self, num_replicas, rank)
        self.num_rows = num_rows
        self.num_drawn = num_drawn
        self.seed = resolve_seed(seed)
        self._seed_agreed = seed is not None
        self.epoch = 0
        self._position = 0
        # The running pass: its epoch, and where the block being read ends and what is left of it.
        self._running: tuple[int, int, Iterator[Any]] | None = None

    def _draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's entries for all ranks, in shuffled runs to spread out, and the runs' sizes."""
        raise NotImplementedError

    def _indices(self, entries: np.ndarray) -> list[Any]:
        """Entries as the objects that index a dataset."""
        return entries.tolist()

    def __len__(self) -> int:
        return -(-self.num_drawn // self.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[Iterator[Any]]:
        epoch, position = self.epoch, self._position
        entries = self.next_entries()
        for start in range(0, len(entries), BLOCK):
            indices = self._indices(entries[start : start + BLOCK])
            self._running = (epoch, position + start + len(indices), block := iter(indices))
            yield block
        self._running = None

    def next_entries(self) -> np.ndarray:
        """This rank's next pass as one array. Advances the epoch."""
        if not self._seed_agreed and self.num_replicas > 1 and in_process_group():
            seeds = [self.seed]
            dist.broadcast_object_list(seeds, src=0)
            self.seed, self._seed_agreed = seeds[0], True
        share = deal(*self._draw(self.epoch, self.seed), self.rank, self.num_replicas)
        rng = np.random.default_rng(derive_seed(self.seed, self.epoch, self.rank))
        entries = spread(*share, rng)[self._position :]
        self.seek(self.epoch + 1)
        return entries

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass draw ``epoch``. A position restored within that epoch is kept."""
        self.seek(epoch, self._position if epoch == self.epoch else 0)

    def seek(self, epoch: int, position: int = 0) -> None:
        """Make the next pass draw ``epoch`` and leave out this rank's first ``position`` rows."""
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
        """Continue from :meth:`state_dict`."""
        if state["rows"] != self.num_rows:
            raise ValueError(
                f"The state is of a sampler over {state['rows']} rows, and this one has "
                f"{self.num_rows}. Resume on the same data, or load only the model's weights."
            )
        self.seed, self._seed_agreed = state["seed"], True
        self.seek(state["epoch"], state["position"])

    def check_dataset(self, dataset: object) -> None:
        """Refuse a dataset whose rows are not the ones that the sampler was built on."""
        if isinstance(dataset, Sized) and len(dataset) != self.num_rows:
            raise ValueError(
                f"{type(self).__name__} was built on {self.num_rows} rows, but the dataset has "
                f"{len(dataset)}. Build it from this dataset's own labels; for a Subset they are "
                "labels[subset.indices]."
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
        """
        offset, scores = self.logit_offset(), as_logits(logits)
        if scores.shape[1] != len(offset):
            raise ValueError(
                f"logits are for {scores.shape[1]} classes, but the sampler's labels have "
                f"{len(offset)}. Pass the logits of the model that it trained."
            )
        return torch.softmax(scores + offset.to(scores.device), 1)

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

    def _draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.default_rng(derive_seed(seed, epoch)).permutation(self.num_rows)
        return order, np.array([self.num_rows])
