"""The pretend devices catch the slips that real ones do."""

import lightning as L
import pytest
import torch

from tests.devices.pretend import pretend

SLIPS = {
    "arithmetic": lambda x: x + torch.ones(3),
    "a layer left behind": lambda x: torch.nn.Linear(3, 1)(x),
    "concatenation": lambda x: torch.cat([x, torch.ones(3)]),
    "a factory with no device": lambda x: x.index_select(0, torch.arange(2)),
    "indices": lambda x: torch.ones(3)[x.long()],
    "assignment": lambda x: x.__setitem__(x.long(), torch.ones(3)),
    "numpy": lambda x: x.numpy(),
    "a generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a gradient": lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0] * torch.ones(3),
    "inside vmap": lambda x: torch.vmap(lambda value: value * torch.ones(2))(x),
}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("slip", SLIPS)
def test_mixed_devices_are_caught(kind, slip):
    with pretend(kind):
        SLIPS[slip](torch.ones(3))
        with pytest.raises((RuntimeError, TypeError), match="device"):
            SLIPS[slip](torch.ones(3, device=kind))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.double(),
        lambda x: x.to("cpu", torch.float64),
        lambda x: torch.ones(2, dtype=torch.float64).to(x.device),
        lambda x: x.long().index_add_(0, x.long(), x.long()),
        lambda x: torch.linalg.eig(x.diag()),
    ],
)
def test_what_only_mps_lacks(call):
    with pretend("cuda"):
        call(torch.ones(3, device="cuda"))
    with pretend("mps"), pytest.raises((RuntimeError, TypeError), match="MPS"):
        call(torch.ones(3, device="mps"))


@pytest.mark.parametrize(
    "call", [lambda x: x.cumsum(0), lambda x: x.median(0), lambda x: x.long().bincount(x)]
)
def test_what_deterministic_cuda_refuses(call, monkeypatch):
    with pretend("cuda"):
        call(torch.ones(3, device="cuda"))
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        with pytest.raises(RuntimeError, match="deterministic"):
            call(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda x: bool(x.any()), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.tolist(), True),
        (lambda x: x.cpu(), True),
        (lambda x: x[[0, 1]], True),
        (lambda x: x.new_tensor([1.0]), True),
        (lambda x: torch.ones(3).to(x), True),
        (lambda x: torch.ones(3).to(x, non_blocking=True), False),
        (lambda x: x[x.long()].where(x > 0, 0) * torch.tensor(2), False),
    ],
)
def test_waits_are_seen(call, waits):
    with pretend("cuda") as device:
        call(torch.ones(3, device="cuda"))
    assert bool(device.waits) == waits


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_lightning_picks_the_device_unless_told_not_to(kind):
    with pretend(kind) as device:
        assert L.Trainer(logger=False).strategy.root_device == device.device
        assert L.Trainer(accelerator="cpu", logger=False).strategy.root_device.type == "cpu"
