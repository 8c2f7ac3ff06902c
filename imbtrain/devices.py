"""What a device cannot compute, and where that work runs instead.

Apple's MPS has no float64, and lacks several kernels that searches and fits need. CUDA refuses
weighted counts, running sums of floats and selections once deterministic algorithms are asked for.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

CPU = torch.device("cpu")


def is_limited(device: torch.device | str) -> bool:
    """Whether ``device`` is fit only for dense work in float32, such as a training step."""
    return torch.device(device).type == "mps"


def best_device() -> torch.device:
    """A GPU, if there is one."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps") if torch.backends.mps.is_available() else CPU


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether it has units for bfloat16. Elsewhere torch imitates them, slowly."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def widest_float(device: torch.device | str) -> torch.dtype:
    """float64, where ``device`` has it."""
    return torch.float32 if is_limited(device) else torch.float64


def precise_device(device: torch.device) -> torch.device:
    """``device`` if it has float64, and otherwise the CPU."""
    return CPU if is_limited(device) else device


def dense_if_needed(values: Tensor, device: torch.device) -> Tensor:
    """``values`` in a layout that ``device`` can compute with."""
    return values.to_dense() if is_limited(device) else values


def moved(values: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """``values`` on ``device``, by default in their own type or the widest that it has.

    A copy from the CPU to CUDA does not wait for the work that is queued there.
    """
    device = torch.device(device)
    if dtype is None:
        dtype = widest_float(device) if values.dtype == torch.float64 else values.dtype
    if not values.is_cpu:  # MPS gives zeros if one call both moves and casts to float64
        return values.to(device).to(dtype)
    return values.to(dtype).to(device, non_blocking=device.type == "cuda")


def moved_like(values: Tensor, like: Tensor) -> Tensor:
    """``values.to(like)``, by way of :func:`moved`."""
    return moved(values, like.device, like.dtype)


def converted(values: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """What a module's ``to`` or ``half`` should make of ``values``, which must stay precise."""
    probe = convert(torch.empty(0, dtype=torch.float32, device=values.device))
    if values.dtype == torch.float64 and is_limited(probe.device):
        return values.cpu()
    result = convert(values)
    return (
        values.to(result.device) if result.is_floating_point() and result.itemsize < 4 else result
    )


def cpu_fallback(*, nondeterministic: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Run a function on the CPU if its tensors' device cannot, and bring the results back.

    Args:
        nondeterministic: Whether it uses kernels that deterministic CUDA refuses.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def placed(*args: P.args, **kwargs: P.kwargs) -> R:
            held = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            devices = [tensor.device for tensor in held]
            if not any(_lacks(device, nondeterministic) for device in devices):
                return function(*args, **kwargs)
            return _carried(function(*_carried(args, CPU), **_carried(kwargs, CPU)), devices[0])

        return placed

    return decorate


def _lacks(device: torch.device, nondeterministic: bool) -> bool:
    if device.type == "cuda":
        return nondeterministic and torch.are_deterministic_algorithms_enabled()
    return is_limited(device)


def _carried(value: Any, device: torch.device) -> Any:
    """``value``, with the tensors in it and in its tuples and dicts on ``device``."""
    if isinstance(value, Tensor):
        return moved(value, device)
    if isinstance(value, dict):
        return {key: _carried(item, device) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_carried(item, device) for item in value)
    return value
