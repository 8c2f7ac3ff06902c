import os
import subprocess
import sys

import torch

import imbtrain as it
from tests.support import ROOT, PlainModule, blobs

SCRIPT = """
import sys
from torch.utils.data import DataLoader, TensorDataset
import imbtrain as it
from tests.support import PlainModule, blobs, quiet_trainer

train, val = (DataLoader(TensorDataset(*blobs([90, 11], seed=s)), 16) for s in (0, 1))
calibrate = it.Calibrate("head")
trainer = quiet_trainer(devices=2, max_steps=7, val_check_interval=2, callbacks=[calibrate])
trainer.fit(PlainModule(), train, val)
assert len(calibrate.held_out.labels) == 101
trainer.save_checkpoint(sys.argv[1])
"""


def test_two_ranks_calibrate_on_each_row_once(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    path = tmp_path / "last.ckpt"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, tmp_path / "train.py", path]
    subprocess.run(command, check=True, env=environment, timeout=200)
    x, y = blobs([90, 11], seed=1)
    logits = PlainModule.load_from_checkpoint(path)(x).detach()
    torch.testing.assert_close(
        it.Calibrate.from_checkpoint(path).probabilities(logits),
        it.Calibrator(2).fit(logits, y)(logits),
    )
