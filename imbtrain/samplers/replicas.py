"""Which of several processes this is, and the seed that they share."""

from typing import Any

import torch
import torch.distributed as dist

from imbtrain import launchers
from imbtrain.checks import check_count
from imbtrain.samplers.wiring import sampler_of
from imbtrain.seeding import resolve_seed


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Replica:
    """A seed, an epoch, and a rank and number of replicas, by default the process group's.

    They are read late, since Lightning starts the group after the loaders are built. Accelerate
    shares out a draw itself, so under it each process counts as the only replica.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Here, so that it also happens in a process that unpickles the sampler.
        launchers.keep_lightning_from_sharding(
            lambda loader: isinstance(sampler_of(loader), Replica)
        )
        return super().__new__(cls)

    def __init__(self, seed: int | None, num_replicas: int | None, rank: int | None) -> None:
        self._seed_agreed = seed is not None
        reloaded_at = launchers.epoch_of_reload()
        self.epoch = reloaded_at or 0
        if seed is None and reloaded_at is not None:
            # The Trainer's epoch makes each draw new, and a resumed run must find this seed again.
            seed = torch.initial_seed() % 2**63
        self.seed = resolve_seed(seed)
        self._num_replicas = num_replicas
        self._rank = None if rank is None else check_count(rank, "rank", 0)
        self._is_unprepared = False
        if num_replicas is not None:
            check_count(num_replicas, "num_replicas")
            self._check_rank(rank or 0)

    @property
    def num_replicas(self) -> int:
        """Among how many processes this shares out each epoch."""
        if self._num_replicas:
            return self._num_replicas
        if not in_process_group() or launchers.outer_sharder():
            return 1
        # Until a pass shows otherwise, a loader beside an Accelerator is yet to be prepared.
        awaits_accelerate = launchers.accelerate_is_running() and not self._is_unprepared
        return 1 if awaits_accelerate else dist.get_world_size()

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

    def join_ranks(self) -> None:
        """Before a pass: see who shares it out, and take rank 0's seed if none was given.

        Every rank must call this.
        """
        reader = launchers.outer_sharder()
        self._is_unprepared = reader is None
        if reader and (self._num_replicas or 1) > 1 and in_process_group():
            raise ValueError(
                f"The launcher shares out each draw, and num_replicas={self._num_replicas} would "
                "do so again, losing rows. Leave out num_replicas and rank."
            )
        is_alone = self._num_replicas == 1 if reader is None else reader == "dispatcher"
        if not (self._seed_agreed or is_alone) and in_process_group():
            seeds = [self.seed]
            dist.broadcast_object_list(seeds, src=0)
            self.adopt_seed(seeds[0])

    def adopt_seed(self, seed: int) -> None:
        """Use a seed that all ranks have."""
        self.seed, self._seed_agreed = seed, True

    def suggest_seed(self, seed: int) -> None:
        """:meth:`adopt_seed`, unless one was given."""
        if not self._seed_agreed:
            self.adopt_seed(seed)

    def _check_rank(self, rank: int) -> int:
        if rank >= self.num_replicas:
            raise ValueError(
                f"rank={rank} does not exist with num_replicas={self.num_replicas}. "
                "Ranks count from 0 to num_replicas - 1."
            )
        return rank
