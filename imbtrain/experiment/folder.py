"""Write a folder of results whole or not at all."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

REPORT_FILES = ("metrics.json", "report.html")
RUN_FILES = ("run.json", "weights.safetensors", "config.yaml", *REPORT_FILES)


def write_json(path: Path, contents: Any) -> None:
    path.write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def is_first_process() -> bool:
    """False in the further processes of DDP. Lightning sets the rank when it is imported."""
    from lightning_utilities.core.rank_zero import rank_zero_only  # slow to import

    return not getattr(rank_zero_only, "rank", 0)


def _check_free(out: Path, names: tuple[str, ...], overwrite: bool) -> None:
    """Refuse to replace any of the files ``names`` in ``out``, unless told to."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file. Name a folder.")
    taken = [name for name in names if (out / name).exists()]
    if taken and not overwrite:
        raise ValueError(
            f"{out} already holds {taken[0]}. Name another folder, or pass --overwrite (in "
            "Python, overwrite=True)."
        )


@contextmanager
def staged(out: Path, names: tuple[str, ...], overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside ``out``. If all goes well, the ``names`` in its ``result`` move there.

    Otherwise it stays only if its ``work`` holds something to continue from.
    """
    stage = out.resolve().with_name(f".{out.resolve().name}.partial")
    if not is_first_process():
        yield stage
        return
    _check_free(out, names, overwrite)
    stage.mkdir(parents=True, exist_ok=True)
    lock = FileLock(stage / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(
            f"Another imbtrain is writing {out}. Wait, or name another folder."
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
            for name in REPORT_FILES if RUN_FILES[0] in names else ():
                for stale in out.glob(f"evaluation-*/{name}"):  # of the model that is replaced
                    stale.unlink()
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
