import json
import shlex
import sys
import warnings

import pytest

from imbtrain import cli
from tests.support import payments


class CommandLine:
    """Runs imbtrain in this process, in a folder that holds train.csv and new.csv."""

    quick = "--data.path train.csv --data.target label --trainer.max_steps 60"

    def __init__(self, capfd, monkeypatch):
        self.capfd, self.monkeypatch = capfd, monkeypatch

    def __call__(self, command):
        self.monkeypatch.setattr(sys, "argv", ["imbtrain", *shlex.split(command)])
        self.capfd.readouterr()
        with warnings.catch_warnings():
            cli.main()
        return self.capfd.readouterr()

    def fails(self, command):
        self.monkeypatch.delenv("IMBTRAIN_TRACEBACK", raising=False)
        with pytest.raises(SystemExit) as stop:
            self(command)
        assert stop.value.code.startswith("imbtrain: error: ")
        return stop.value.code

    def fit(self, options="--network MLP", out="run"):
        self(f"fit {self.quick} --out {out} {options}")
        with open(f"{out}/metrics.json", encoding="utf-8") as file:  # noqa: PTH123
            return json.load(file)


@pytest.fixture
def imbtrain(tmp_path, capfd, monkeypatch, request):
    if not request.node.get_closest_marker("charts"):  # they take longer than a short fit
        monkeypatch.setattr("imbtrain.cli.report._charts", lambda outcome: {})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMBTRAIN_TRACEBACK", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    payments(800).to_csv("train.csv", index=False)
    payments(400, seed=1).to_csv("new.csv", index=False)
    return CommandLine(capfd, monkeypatch)
