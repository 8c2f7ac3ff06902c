"""Store runs, checkpoints and ensembles, with their scores: python -m tests.released.write FOLDER.

Run it once for each released format, with that release's imbtrain installed, and commit the folder.
"""

import os
import shlex
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import imbtrain as it
from imbtrain import cli
from tests.released.cases import ENSEMBLES, FITS, RUNS, SAVED_AT, Module, X, Y, fit
from tests.support import payments


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    payments(320).to_csv("train.csv", index=False)
    payments(40, seed=1).to_csv("new.csv", index=False)
    for name, options in RUNS.items():
        cli.run(shlex.split(f"fit {options} --out {name}-run"))
        cli.run(shlex.split(f"predict {name}-run new.csv --out {name}-scores.csv"))
        Path(f"{name}-run/report.html").unlink()  # nothing reads it, and it is large

    expected = {}
    for name, build in ENSEMBLES.items():
        model = build().fit(X, Y, trainer={"accelerator": "cpu"})
        torch.save(model.state_dict(), f"{name}.pt")
        expected[name] = model.predict_proba(X[:40])
    for name, build in FITS.items():
        callbacks, loader = build()
        saver = ModelCheckpoint(".", name, every_n_train_steps=SAVED_AT)
        module = fit([*callbacks, saver], loader)
        expected[name] = {"batches": module.batches[SAVED_AT:], "logits": module(X).detach()}
    logits = Module.load_from_checkpoint("oversampled.ckpt")(X).detach()
    expected["probabilities"] = it.Calibrate.from_checkpoint("oversampled.ckpt").probabilities(
        logits
    )
    torch.save(expected, "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
