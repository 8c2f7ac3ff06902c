"""A run's folder: written whole or not at all, and read without running code from it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from hashlib import sha256
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from imbtrain.data.schema import Schema
from imbtrain.experiment.components import foreign_names
from imbtrain.experiment.config import Experiment, repeatable
from imbtrain.experiment.progress import is_first_process
from imbtrain.experiment.run import Blueprint, Run

FORMAT = 1
RUN_FILES = ("run.json", "weights.safetensors", "config.yaml", "metrics.json", "report.html")


def save_run(run: Run, folder: Path) -> None:
    contents = {"format": FORMAT, "model": asdict(run.blueprint), "schema": run.schema.state()}
    write_json(folder / "run.json", contents)
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    weights = {name: t.cpu().contiguous().clone() for name, t in run.state_dict().items()}
    save_file(weights, folder / "weights.safetensors")
    shutil.copymode(folder / "run.json", folder / "weights.safetensors")  # it is written private


def load_run(folder: str | PathLike[str], *, trust: bool = False) -> Run:
    """The run that ``imbtrain fit`` saved in ``folder``.

    Args:
        folder: The run's folder.
        trust: Allow it to import the classes that it names from outside imbtrain and torch.
    """
    path = Path(folder, "run.json")
    if not path.is_file():
        raise ValueError(
            f"{folder} is not a run: it has no run.json. Pass a folder that fit wrote."
        )
    try:
        contents = json.loads(path.read_bytes())
        if contents["format"] != FORMAT:
            raise ValueError(
                f"{folder} has run format {contents['format']}, and this imbtrain reads format "
                f"{FORMAT}. Upgrade imbtrain."
            )
        blueprint, schema = Blueprint(**contents["model"]), Schema.from_state(contents["schema"])
        if not trust:
            _refuse_foreign(blueprint, folder)
        run = Run(schema, blueprint)
        run.load_state_dict(load_file(Path(folder, "weights.safetensors")))
    except (json.JSONDecodeError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ValueError(
            f"The run in {folder} is damaged ({error!r}). Copy or fit it again."
        ) from error
    return run.eval()


def _refuse_foreign(blueprint: Blueprint, folder: object) -> None:
    for role in ("network", "module", "ensemble", "decision"):
        spec = getattr(blueprint, role)
        for name in foreign_names({"use": spec} if isinstance(spec, str) else spec, role):
            raise ValueError(
                f"The run in {folder} would import and run {name}. If you trust it, pass --trust "
                "(in Python, trust=True)."
            )


def write_json(path: Path, contents: Any) -> None:
    path.write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def output_folder(config: Experiment, suffix: str = "") -> Path:
    """``config.out``, or the first name under runs/ that holds no finished result."""
    if config.out is not None:
        return Path(config.out).expanduser()
    stem = Path(config.data.path or "run").name.split(".")[0] + suffix
    folders = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in count(1))
    return next(f for f in folders if not any((f / name).exists() for name in RUN_FILES))


def check_free(out: Path, names: tuple[str, ...], overwrite: bool) -> None:
    """Refuse to replace any of the files ``names`` in ``out``, unless told to."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file. Pass a folder as --out.")
    taken = [name for name in names if (out / name).exists()]
    if taken and not overwrite:
        raise ValueError(f"{out} already holds {taken[0]}. Pass another --out, or --overwrite.")


def fingerprint(config: Experiment) -> str:
    """Differs whenever the settings or the data files do."""
    paths = (config.data.path, config.data.val_path, config.data.test_path)
    files = [Path(path).expanduser() for path in paths if path]
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    return sha256(f"{repeatable(config)}{stamps}".encode()).hexdigest()[:16]


@contextmanager
def resumable(stage: Path, config: Experiment) -> Iterator[Path]:
    """The folder for this config's checkpoints, which are of no use once the config is refused."""
    workspace = stage / "work" / fingerprint(config)
    try:
        yield workspace
    except (TypeError, ValueError):
        shutil.rmtree(workspace, ignore_errors=True)
        raise


@contextmanager
def staged(out: Path, names: tuple[str, ...], overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside ``out``. If all goes well, the ``names`` in its ``result`` move there.

    Otherwise it stays only if its ``work`` holds something to continue from.
    """
    stage = out.resolve().with_name(f".{out.resolve().name}.partial")
    if not is_first_process():
        yield stage
        return
    check_free(out, names, overwrite)
    stage.mkdir(parents=True, exist_ok=True)
    lock = FileLock(stage / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(
            f"Another imbtrain is writing {out}. Wait, or pass another --out."
        ) from None
    finished = False
    try:
        result = stage / "result"
        shutil.rmtree(result, ignore_errors=True)
        result.mkdir()
        yield stage
        if out.exists():
            # The first name marks the result as whole, so it goes first and comes back last.
            for name in names:
                (out / name).unlink(missing_ok=True)
            for name in reversed(names):
                if (result / name).exists():
                    shutil.move(result / name, out / name)
        else:
            result.rename(out)
        finished = True
    finally:
        lock.release()
        if finished or not any(path.is_file() for path in stage.glob("work/**/*")):
            shutil.rmtree(stage)
