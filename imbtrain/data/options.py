"""What a user can say about a table and its costs. Light enough to load for ``--help``."""

from dataclasses import dataclass, field
from typing import Literal

Name = str | int | bool  # YAML reads a name such as 1 or true as a number or a boolean
Cost = float | str
LISTS = {"missing", "keep", "drop", "categorical"}  # for these, one value needs no brackets


@dataclass
class FileOptions:
    """How a file is written, for the cases that it does not show by itself.

    Args:
        encoding: A text file's encoding, such as cp1252 or utf-16.
        separator: A text file's field separator.
        decimal: The decimal mark.
        day_first: Whether 01/02/2024 is the first of February.
        sheet: A workbook's sheet.
        missing: Further spellings of a missing value, such as -999.
    """

    encoding: str = "utf-8-sig"
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    sheet: Name | None = None
    missing: list[Name | float] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in LISTS & vars(self).keys():
            if isinstance(value := getattr(self, name), Name | float):
                setattr(self, name, [value])


@dataclass
class DataOptions(FileOptions):
    """The table, the roles of its columns, and how it is split.

    Args:
        path: A CSV, TSV, Parquet, xlsx, npz or svmlight file.
        target: The column of class labels.
        positive: The class to find, against all others. By default the rarer of two.
        keep: Columns to use as features although they hold costs or look like identifiers.
        drop: Columns not to use as features.
        categorical: Columns whose numbers are codes.
        weight: A column that says how many real-life rows each row stands for.
        true_rate: The positive class's real-life share, or each class's by name.
        group: A column, such as a patient id, whose rows stay on one side of every split.
        time: A column to split by, so that training rows come before held-out rows.
        test_size: The share of rows held out for the final scores; 0 for none.
        val_size: The share of the remaining rows held out to stop and calibrate on.
        test_path: A file of test rows, in place of test_size.
        val_path: A file of validation rows, in place of val_size.
        batch_size: Rows in a training batch.
        num_workers: Loader processes.
        stream: Train from Parquet without loading it. By default, when it is over 1 GB in memory.
    """

    path: str | None = None
    target: Name | None = None
    positive: Name | None = None
    keep: list[Name] = field(default_factory=list)
    drop: list[Name] = field(default_factory=list)
    categorical: list[Name] = field(default_factory=list)
    weight: Name | None = None
    true_rate: float | dict[Name, float] | None = None
    group: Name | None = None
    time: Name | None = None
    test_size: float = 0.2
    val_size: float = 0.2
    test_path: str | None = None
    val_path: str | None = None
    batch_size: int = 256
    num_workers: int = 0
    stream: bool | None = None

    def check(self) -> None:
        """Refuse settings that are missing or that contradict each other."""
        for name in ("path", "target"):
            if getattr(self, name) is None:
                raise ValueError(f"data.{name} is not set. Pass --data.{name}.")
        for first, second in (("weight", "true_rate"), ("group", "time")):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"data.{first} and data.{second} are both set. Keep one.")
        if not 0 <= self.test_size < 1 or not 0 < self.val_size < 1:
            raise ValueError(
                f"data.test_size={self.test_size} or data.val_size={self.val_size} is out of "
                "range. Each is a share of the rows, such as 0.2."
            )


@dataclass
class CostOptions:
    """What mistakes cost. Each cost is a number or a column's name.

    Args:
        fp: The cost of a false alarm.
        fn: The cost of a missed positive.
        tp: The cost of a caught positive.
        tn: The cost of a passed negative.
        actions: The general form: for each action's name, its cost for each class.
    """

    fp: Cost | None = None
    fn: Cost | None = None
    tp: Cost | None = None
    tn: Cost | None = None
    actions: dict[Name, list[Cost] | dict[Name, Cost]] | None = None
