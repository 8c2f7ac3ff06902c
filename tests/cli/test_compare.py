import json
from pathlib import Path

import pytest

from imbtrain.cli import compare
from imbtrain.experiment.fit import Fit

METHODS = """
folds: 2
methods:
  undersampling:
  broken: {sampler: {use: UnderSampler, ratio: 7}}
  idle: {optimizer: {use: SGD, lr: 0}}
"""


def results():
    return json.loads(Path("out/metrics.json").read_text())


def test_ranks_by_cost_survives_a_failure_and_writes_the_winner(imbtrain):
    Path("c.yaml").write_text(METHODS)
    printed = imbtrain(f"compare {imbtrain.quick} --config c.yaml --out out").out
    methods = results()["methods"]
    assert [method["name"] for method in methods][2:] == ["idle"]
    assert all(m[key][1] < m[key][0] < m[key][2] for m in methods for key in ("cost", "ap"))
    assert results()["rows"] == 800
    assert not results()["clear"]
    assert "plain training" in printed
    assert "broken failed: sampler UnderSampler: ratio=7" in printed
    imbtrain("fit --config out/best.yaml --out run")
    assert ("UnderSampler" in Path("run/config.yaml").read_text()) == (
        methods[0]["name"] != "plain"
    )


def test_a_real_gain_over_plain_training_is_called_one(imbtrain):
    methods = "{plain: {optimizer: {use: SGD, lr: 0}}, trained: {}}"
    imbtrain(f"compare {imbtrain.quick} --folds 2 --methods '{methods}' --out out")
    assert results()["clear"]
    assert results()["summary"].startswith("trained leads, and costs less")


def test_every_built_in_method_runs(imbtrain):
    imbtrain(
        f"compare {imbtrain.quick} --folds 2 --out out --data.group day "
        "--costs.fp 20 --costs.fn amount"
    )
    assert {method["name"] for method in results()["methods"]} == set(compare.BUILT_IN)


def test_a_stopped_comparison_continues(imbtrain, monkeypatch):
    train, calls = Fit.on, []

    def stopping(*args, **kwargs):
        calls.append(args)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return train(*args, **kwargs)

    monkeypatch.setattr(Fit, "on", stopping)
    command = f"compare {imbtrain.quick} --folds 2 --methods [undersampling] --out out"
    with pytest.raises(SystemExit, match="interrupted"):
        imbtrain(command)
    assert imbtrain(command).err.count("done earlier") == 3
    assert len(calls) == 5
    assert len(results()["methods"]) == 2
