"""Set up an environment in .venv if need be, then run one task. It needs only Python.

python dev.py demo          train and evaluate on a bundled data set
python dev.py test [ARGS]   run the tests; ARGS go to pytest
python dev.py lint          run ruff, mypy and import-linter
python dev.py docs          build the manual into build/docs
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
TORCH = "torch==2.13.0"  # the release that the benchmarks' figures come from

# For each task, the extras that it installs and the commands that it runs.
TASKS = {
    "demo": (
        "",
        [
            ["python", "examples/make_tables.py"],
            ["imbtrain", "fit", "--config", "configs/quickstart.yaml"],
        ],
    ),
    "test": ("[test]", [["pytest", "-n", "2", "--dist", "worksteal"]]),
    "docs": ("[docs]", [["sphinx-build", "-q", "-W", "docs", "build/docs"]]),
    "lint": (
        "[lint]",
        [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["lint-imports"]],
    ),
}


def run(program: str, *arguments: str) -> None:
    status = subprocess.run([BIN / program, *arguments], cwd=ROOT, check=False).returncode
    if status:
        sys.exit(status)


def install(extras: str) -> None:
    wanted = f"{ROOT} {TORCH} {extras}".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = BIN.parent / f"installed-{hashlib.sha256(wanted).hexdigest()[:12]}"
    if not stamp.exists():
        print("Installing into .venv, which takes a few minutes the first time.", flush=True)
        venv.create(BIN.parent, with_pip=True, symlinks=os.name != "nt")
        run("python", "-m", "pip", "install", "-qq", TORCH, "--editable", f".{extras}")
        stamp.touch()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extras, commands = TASKS[sys.argv[1]]
    install(extras)
    for command in commands[:-1]:
        run(*command)
    run(*commands[-1], *sys.argv[2:])
