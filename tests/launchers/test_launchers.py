"""Two real processes, joined by gloo on loopback, under each launcher in turn."""

import torch

from tests.launchers.two_processes import LOADERS, Y
from tests.support import torchrun


# One test, so that pytest-xdist does not repeat the launch in each worker.
def test_two_ranks(tmp_path):
    torchrun("tests.launchers.two_processes", tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))

    assert len(first["draws"]) == 7 * len(LOADERS) + 1
    for case, own in first["draws"].items():
        epochs = [torch.cat(shares) for shares in zip(own, second["draws"][case], strict=True)]
        expected = [4900, 100] if "shuffle" in case else [400, 100]
        for epoch, share in zip(epochs, own, strict=True):
            assert Y[epoch].bincount().tolist() == expected, case
            assert len(epoch.unique()) == len(epoch) == 2 * len(share), case
        assert not epochs[0].equal(epochs[1]), case

    unsharded = first["sharding"]["ddp"]
    assert not unsharded["saved"]["bias"].equal(unsharded["calibrator"]["bias"])
    for learnt in (*first["sharding"].values(), *second["sharding"].values()):
        torch.testing.assert_close(learnt, unsharded, rtol=1e-3, atol=1e-4)
