import subprocess
import sys

import torch
from torch import nn

import imbtrain as it
from imbtrain.decision import BestThreshold, Budget, Decider

RUN_WITH_TORCH_ALONE = """
import sys
import torch

sys.modules["imbtrain"] = None
for name, (args, kwargs, expected) in torch.load("cases.pt").items():
    program = torch.export.load(f"{name}.pt2").module()
    torch.testing.assert_close(program(*args, **kwargs), expected, msg=name)
    program(*(a[:1] for a in args), **{key: value[:1] for key, value in kwargs.items()})
"""


def test_plain_torch_runs_an_exported_model_on_any_number_of_rows(tmp_path):
    torch.manual_seed(0)
    x, costs = torch.randn(200, 5), it.CostMatrix.binary(fp=1, fn=4)
    single = nn.Sequential(nn.Linear(5, 1), nn.Dropout()).eval()
    y = (single(x)[:, 0] + torch.randn(200) > 1).long()
    calibrator = it.Calibrator(2, segments=4).fit(single(x), y)
    own = {"cost_by_action": it.CostMatrix.binary(fp=1, fn=9 * torch.rand(200)).by_action}
    three = it.MinExpectedCost(it.CostMatrix(torch.rand(4, 3), rows="predicted"))
    each = it.MinExpectedCost(costs, multilabel=True)
    threshold = BestThreshold().fit(calibrator(single(x)), y)
    deciders = {
        "classes": (Decider(nn.Linear(5, 3), it.Calibrator(3), three), {}),
        "labels": (Decider(nn.Linear(5, 3), it.Calibrator(3, multilabel=True), each), {}),
        "rows": (Decider(single.train(), calibrator, it.MinExpectedCost()), own),
        "budget": (Decider(single, calibrator, Budget(costs, limit=9)), {}),
        "threshold": (Decider(single, calibrator, threshold), {}),
    }
    cases = {}
    for name, (decider, kwargs) in deciders.items():
        program = decider.export(x[:1], **{key: value[:1] for key, value in kwargs.items()})
        assert not program.example_inputs[0][0].any()
        torch.export.save(program, tmp_path / f"{name}.pt2")
        cases[name] = ((x,), kwargs, decider(x, **kwargs))

    chain = nn.Sequential(single, calibrator, it.MinExpectedCost(costs))
    program = torch.export.export(chain, (x[:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, tmp_path / "sequential.pt2")
    cases["sequential"] = ((x,), {}, chain(x))

    torch.save(cases, tmp_path / "cases.pt")
    subprocess.run([sys.executable, "-c", RUN_WITH_TORCH_ALONE], cwd=tmp_path, check=True)
