import os

import pytest
import torch

from tests.devices.pretend import pretend

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core; their child processes inherit the variable.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic products on CUDA

# A real device takes the place of the pretend one.
GPUS = [
    kind if getattr(torch, kind).is_available() else f"pretend {kind}" for kind in ("cuda", "mps")
]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["IMBTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def _use(name):
    if name.startswith("pretend"):
        with pretend(name.split()[1]) as mode:
            yield mode.device
    else:
        yield torch.empty(0, device=name).device


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    yield from _use(request.param)


@pytest.fixture(params=[*GPUS, f"{GPUS[0]} deterministic"])
def gpu(request):
    """Each kind of GPU, and CUDA again as ``Trainer(deterministic=True)`` leaves it."""
    torch.use_deterministic_algorithms(request.param.endswith("deterministic"))
    yield from _use(request.param.removesuffix(" deterministic"))
    torch.use_deterministic_algorithms(False)
