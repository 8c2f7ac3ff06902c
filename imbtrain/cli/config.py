"""What a config file or the command line can say. Light enough to load for ``--help``."""

from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any, Literal

from imbtrain.data.options import CostOptions, DataOptions, FileOptions, Name, TrueRate
from imbtrain.experiment.folder import RUN_FILES
from imbtrain.experiment.method import Component, Method
from imbtrain.experiment.yaml_text import dump_yaml


@dataclass
class Experiment(Method):
    """A method, with the data and costs to use it on.

    Args:
        data: The table.
        costs: What mistakes cost. By default the inverse of the actual class's share.
        seed: Fixes the splits, the starting weights and every draw.
        out: The folder to write. By default a new one under runs/.
        overwrite: Replace an earlier result in that folder.
        refit: After the test, train on the test rows too. By default true, but for one network.
        bias_variance: Retrain this many times to split the error into bias and variance.
        show_mistakes: Put the worst mistakes' texts or thumbnails in the report.
    """

    data: DataOptions = field(default_factory=DataOptions)
    costs: CostOptions = field(default_factory=CostOptions)
    seed: int = 0
    out: str | None = None
    overwrite: bool = False
    refit: bool | None = None
    bias_variance: int = 0
    show_mistakes: bool = False

    def as_yaml(self) -> str:
        return dump_yaml(self, self.data, self.costs, self.seed)

    def fingerprint(self) -> str:
        """Differs whenever the settings or the data files do."""
        files = [Path(path).expanduser() for path in self.data.paths]
        files += sorted(inner for folder in files for inner in folder.rglob("*"))
        stamps = [(f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]
        return sha256(f"{self.as_yaml()}{stamps}".encode()).hexdigest()[:16]

    def output_folder(self, suffix: str = "") -> Path:
        """``out``, or the first name under runs/ that holds no finished result."""
        if self.out is not None:
            return Path(self.out).expanduser()
        stem = Path(self.data.path or "run").name.split(".")[0] + suffix
        folders = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in count(1))
        return next(f for f in folders if not any((f / name).exists() for name in RUN_FILES))

    def check_table(self) -> None:
        for name in ("path", "target"):
            if getattr(self.data, name) is None:
                raise ValueError(f"data.{name} is not set. Pass --data.{name}.")

    def check_one_device(self, task: str) -> None:
        """DDP starts the whole command again in each process, which suits one training only."""
        options = self.trainer or {}
        devices = options.get("devices", 1)
        if (len(devices) if isinstance(devices, list) else devices) != 1 or "num_nodes" in options:
            raise ValueError(f"{task} trains many times, on one device. Set trainer.devices to 1.")


@dataclass
class FitConfig(Experiment):
    """Train a model, score it on test rows, and save it as a run.

    Args:
        datamodule: A LightningDataModule's class path, in place of data.
    """

    datamodule: Component | None = None


@dataclass
class NewData(FileOptions):
    """A further table.

    Args:
        true_rate: The positive class's new share, each class's by name, or estimate.
    """

    true_rate: TrueRate | Literal["estimate"] | None = None


@dataclass
class Revision:
    """What to change in a saved run.

    Args:
        costs: Those that change.
        decision: Another rule, or the arguments that change, such as --decision.limit 50.
    """

    data: NewData = field(default_factory=NewData)
    costs: CostOptions = field(default_factory=CostOptions)
    decision: Component | None = None


@dataclass
class CompareConfig(Experiment):
    """Try several methods on the same folds, and say which to use.

    Args:
        methods: Names of built-in methods, or a mapping from a name to its settings.
        folds: The number of folds.
        baseline: A column of the scores that you use today, to rank beside the methods.
    """

    methods: list[str] | dict[str, dict[str, Any] | None] | None = None
    folds: int = 5
    baseline: Name | None = None
