"""A run's files, in this format and earlier ones. Reading them runs no code."""

import json
import shutil
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor

from imbtrain.experiment.folder import write_json

FORMAT = 2


class Stored(NamedTuple):
    """What the model is built from, the table's schema, the tensors and the config's text."""

    model: dict[str, Any]
    schema: dict[str, Any]
    weights: dict[str, Tensor]
    config: str


def write_run(run: Stored, folder: Path) -> None:
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    weights = {name: t.cpu().contiguous().clone() for name, t in run.weights.items()}
    save_file(weights, folder / "weights.safetensors")
    contents = {"format": FORMAT, "weights_sha256": _checksum(folder)}
    write_json(folder / "run.json", contents | {"model": run.model, "schema": run.schema})
    shutil.copymode(folder / "run.json", folder / "weights.safetensors")  # it is written private
    if run.config:
        (folder / "config.yaml").write_text(run.config, encoding="utf-8")


def read_run(folder: Path) -> Stored:
    if not (folder / "run.json").is_file():
        raise ValueError(
            f"{folder} is not a run: it has no run.json. Pass a folder that fit wrote."
        )
    contents, config = json.loads((folder / "run.json").read_bytes()), folder / "config.yaml"
    if contents["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"{folder} has run format {contents['format']}, and this imbtrain reads formats up to "
            f"{FORMAT}. Upgrade imbtrain."
        )
    if contents["format"] > 1 and contents["weights_sha256"] != _checksum(folder):
        raise ValueError(
            f"The run in {folder} is damaged: weights.safetensors is not the file that was saved "
            "with run.json. Copy the whole folder again, or fit it again."
        )
    text = config.read_text(encoding="utf-8") if config.is_file() else ""
    run = Stored(
        contents["model"], contents["schema"], load_file(folder / "weights.safetensors"), text
    )
    for migrate in _MIGRATIONS[contents["format"] - 1 :]:
        migrate(run)
    return run


def _checksum(folder: Path) -> str:
    return sha256((folder / "weights.safetensors").read_bytes()).hexdigest()


def _from_format_1(run: Stored) -> None:
    run.schema["encoder"]["rates"], features = [], run.schema["encoder"]["features"]
    run.schema["encoder"]["contents"] = {"kinds": {}, "embedders": []}
    complete = (f for f in features if f["kind"] != "category" and not f["marks_missing"])
    run.schema["usual_gaps"] = {feature["name"]: 0.0 for feature in complete}
    run.schema["costs"] = run.schema.pop("pricing")
    if run.model["ensemble"] and not run.weights["calibrator.prior"].any():
        run.weights["calibrator.prior"] = run.weights["model.calibrator.prior"]


_MIGRATIONS = [_from_format_1]
