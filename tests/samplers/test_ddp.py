"""Two real processes, joined by gloo on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import imbtrain as it
from tests.samplers.cases import X, Y
from tests.support import ROOT

SCRIPT = ["-m", "tests.samplers.ddp_run"]


def two_devices(folder, port):
    return [[*SCRIPT, folder, 2, 1]]


def two_nodes(folder, port):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [[*torchrun, *meeting, f"--node-rank={node}", *SCRIPT, folder, 1, 2] for node in (0, 1)]


@pytest.fixture(scope="module", params=[two_devices, two_nodes])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    env = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    processes = [
        subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=env)
        for command in request.param(folder, port)
    ]
    try:
        assert not any(process.wait(300) for process in processes)
    finally:
        for process in processes:
            process.terminate()
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


def rows_of(batches):
    return torch.cdist(torch.cat(batches), X).argmin(1).tolist()


# One test for each launch, so that pytest-xdist does not repeat the launch in each worker.
def test_two_ranks(ranks):
    first, second = (rows_of(rank["sampler"]) for rank in ranks)
    assert len(first) == len(second) == 58
    assert set(first + second) == set(it.UnderSampler(Y, 0.5, seed=ranks[0]["seed"]))

    assert len(ranks[0]["stream"]) == len(ranks[1]["stream"])
    streamed = [row for rank in ranks for row in rows_of(rank["stream"])]
    assert Y[sorted(set(streamed))].bincount().tolist() == [46, 23, 46]
    assert len(streamed) <= 115 + 4

    for rank in ranks:
        for run in ("unbroken", "resumed"):
            torch.testing.assert_close(rank[run], ranks[0]["unbroken"], rtol=0, atol=0)
