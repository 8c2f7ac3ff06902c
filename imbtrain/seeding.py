"""Random streams that never advance a global generator."""

import numpy as np
import torch

from imbtrain.checks import check_count


def resolve_seed(seed: int | None) -> int:
    """``seed``, or the one last given to ``seed_everything`` or ``torch.manual_seed``."""
    return torch.initial_seed() % 2**63 if seed is None else check_count(seed, "seed", 0)


def derive_seed(seed: int, *keys: int) -> int:
    """The seed of an independent stream for each choice of ``keys``, such as epoch and rank."""
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1, np.uint64)[0]) >> 1


def resolve_generator(
    generator: torch.Generator | None, device: torch.device | str = "cpu"
) -> torch.Generator:
    """``generator``, or a freshly seeded one on ``device``."""
    if generator is None:
        generator = torch.Generator(device)
        generator.seed()
    elif not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator={generator!r} is not a torch.Generator. "
            "Pass torch.Generator().manual_seed(0)."
        )
    return generator
