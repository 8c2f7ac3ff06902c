"""Which of several processes this is, and the seed that they share."""

import torch.distributed as dist

from imbtrain.checks import check_count
from imbtrain.seeding import resolve_seed


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Replica:
    """A seed, a rank and a number of replicas. Those not given come from the process group.

    They are read late, since Lightning starts the group after the loaders are built.
    """

    def __init__(self, seed: int | None, num_replicas: int | None, rank: int | None) -> None:
        self.seed = resolve_seed(seed)
        self._seed_agreed = seed is not None
        self._num_replicas = num_replicas
        self._rank = None if rank is None else check_count(rank, "rank", 0)
        if num_replicas is not None:
            check_count(num_replicas, "num_replicas")
            self._check_rank(rank or 0)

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

    def agree_on_seed(self) -> None:
        """Take rank 0's seed, if none was given. Every rank must call this."""
        if not self._seed_agreed and self.num_replicas > 1 and in_process_group():
            seeds = [self.seed]
            dist.broadcast_object_list(seeds, src=0)
            self.seed, self._seed_agreed = seeds[0], True

    def _check_rank(self, rank: int) -> int:
        if rank >= self.num_replicas:
            raise ValueError(
                f"rank={rank} does not exist with num_replicas={self.num_replicas}. "
                "Ranks count from 0 to num_replicas - 1."
            )
        return rank
