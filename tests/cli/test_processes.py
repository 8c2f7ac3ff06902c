"""The command in real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from tests.support import ROOT


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def test_a_built_wheel_fits_and_then_predicts_from_the_folder_alone(imbtrain, tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel, check=True)
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert (
        "site"
        in Path(python("-c", "import imbtrain; print(imbtrain.__file__)", **installed).stdout).parts
    )
    assert Path("site/imbtrain/py.typed").exists()

    fit = python("site/bin/imbtrain", "fit", *imbtrain.quick.split(), **installed)
    assert "Plain argmax" in fit.stdout, fit.stderr
    assert "GPU available" not in fit.stderr
    Path("train.csv").unlink()
    Path("runs/train").rename("moved")
    python(
        "site/bin/imbtrain",
        "predict",
        "moved",
        "new.csv",
        "--out",
        "s.csv",
        **installed,
        check=True,
    )
    assert len(pd.read_csv("s.csv")) == 400

    failed = python(
        "site/bin/imbtrain",
        "fit",
        *imbtrain.quick.split(),
        env=installed["env"] | {"IMBTRAIN_TRACEBACK": ""},
    )
    assert failed.returncode == 1
    assert failed.stderr == "imbtrain: error: There is no file at train.csv. Check the path.\n"


def test_two_devices_write_one_run(imbtrain):
    options = "--trainer.devices 2 --trainer.accelerator cpu --sampler UnderSampler --out run"
    fit = python("-m", "imbtrain", "fit", *imbtrain.quick.split(), *options.split())
    assert fit.stdout.count("Saved the run") == 1, fit.stderr
    assert fit.returncode == 0
    assert json.loads(Path("run/metrics.json").read_text())["ap"] > 0.4
    assert not list(Path().glob(".*"))
