"""Random streams of their own. With no seed given, torch's global generator picks one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from imbtrain.checks import check_count


def resolve_seed(seed: int | None) -> int:
    """``seed``, or a new one that ``torch.manual_seed`` and ``seed_everything`` make repeatable."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    return check_count(seed, "seed", 0)


def derive_seed(seed: int, *keys: int) -> int:
    """The seed of an independent stream for each choice of ``keys``, such as epoch and rank."""
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1, np.uint64)[0]) >> 1


def resolve_generator(
    generator: torch.Generator | None, device: torch.device | str = "cpu"
) -> torch.Generator:
    """``generator``, or a new one on ``device`` with a seed from :func:`resolve_seed`."""
    if generator is None:
        return torch.Generator(device).manual_seed(resolve_seed(None))
    if not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator={generator!r} is not a torch.Generator. "
            "Pass torch.Generator().manual_seed(0)."
        )
    return generator


@contextmanager
def forked_generators(device: torch.device) -> Iterator[None]:
    """Put back the global generators of the CPU and of ``device``, and start no other GPU."""
    gpus, kind = ([device], device.type) if _has_generator(device) else ([], "cuda")
    with torch.random.fork_rng(gpus, device_type=kind):
        yield


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch's CPU, and then put them back."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        with torch.random.fork_rng([]):
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


def seed_generators(seed: int, device: torch.device) -> None:
    """``torch.manual_seed``, for the CPU and the current device of that kind alone."""
    torch.default_generator.manual_seed(seed)
    if _has_generator(device):
        torch.get_device_module(device).manual_seed(seed)


def _has_generator(device: torch.device) -> bool:
    return device.type in ("cuda", "mps") and torch.get_device_module(device).device_count() > 0
