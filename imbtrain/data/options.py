"""What a user can say about a table and its costs. Light enough to load for ``--help``."""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal
from zoneinfo import available_timezones

from imbtrain.docstrings import fill_args

Name = str | int | bool  # YAML reads a name such as 1 or true as a number or a boolean
Cost = float | str
TrueRate = float | dict[Name, float]
LISTS = {"missing", "keep", "drop", "categorical", "text", "image"}  # one needs no brackets
_known_zones = cache(available_timezones)  # it walks the disk, and each predict builds options


def changed(options: Any) -> list[str]:
    """The names of a dataclass's fields that differ from their defaults."""
    usual = type(options)()
    return [f.name for f in fields(options) if getattr(options, f.name) != getattr(usual, f.name)]


@dataclass
class FileOptions:
    """How a file is written, for the cases that it does not show by itself.

    Args:
        encoding: A text file's encoding, such as cp1252 or utf-16.
        separator: A text file's field separator.
        decimal: The decimal mark.
        day_first: Whether 01/02/2024 is the first of February.
        timezone: The zone of times that name none, such as Europe/Berlin.
        sheet: A workbook's sheet.
        missing: Further spellings of a missing value, such as -999.
        skip_broken: Leave out the rows whose image is missing, broken or too large.
    """

    encoding: str = "utf-8-sig"
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    sheet: Name | None = None
    missing: list[Name | float] = field(default_factory=list)
    timezone: str | None = field(default=None, kw_only=True)
    skip_broken: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.timezone is not None and self.timezone not in _known_zones():
            raise ValueError(
                f"data.timezone={self.timezone!r} is unknown. Pass a name such as Europe/Berlin."
            )
        for name in LISTS & vars(self).keys():
            value = getattr(self, name)
            setattr(self, name, [value] if isinstance(value, Name | float) else list(value))


@fill_args(FileOptions)
@dataclass
class DataOptions(FileOptions):
    """The table, the roles of its columns, and how it is split.

    Args:
        path: A CSV, TSV, Parquet, xlsx, ARFF, npz or svmlight file, a folder of Parquet, or a
            folder with a subfolder of images for each class.
        target: The column of class labels.
        positive: The class to find, against all others. By default the rarer of two.
        keep: Columns to use as features although they look like costs, identifiers or leaks.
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
        stream: Train from Parquet without loading it. By default, fit does above 1 GB in memory.
        independent: Keep no copies or ids together, since every row is an event of its own.
        exact_labels: Whether labels such as a and A, or 038 and 38, are different classes.
        text: Columns of free text. One that is the only feature needs no naming.
        image: Columns of paths to images, from the table's folder or the current one.

    Example:
        >>> DataOptions(target="label", drop="comment").drop
        ['comment']
    """

    path: str | None = None
    target: Name | None = None
    positive: Name | None = None
    keep: list[Name] = field(default_factory=list)
    drop: list[Name] = field(default_factory=list)
    categorical: list[Name] = field(default_factory=list)
    weight: Name | None = None
    true_rate: TrueRate | None = None
    group: Name | None = None
    time: Name | None = None
    test_size: float = 0.2
    val_size: float = 0.2
    test_path: str | None = None
    val_path: str | None = None
    batch_size: int = 256
    num_workers: int = 0
    stream: bool | None = None
    exact_labels: bool | None = None
    independent: bool = False
    text: list[Name] = field(default_factory=list)
    image: list[Name] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [path for path in (self.path, self.val_path, self.test_path) if path]

    def check(self) -> None:
        """Refuse settings that contradict each other, or that would have no effect."""
        for part in ("test", "val"):
            size = f"{part}_size"
            if getattr(self, f"{part}_path") and size in changed(self) and getattr(self, size):
                raise ValueError(f"data.{size} and data.{part}_path are both set. Keep one.")
        for name in set(map(str, self.keep + self.categorical)) & set(map(str, self.drop)):
            raise ValueError(
                f"data.drop and data.keep or categorical both list {name!r}. Keep one."
            )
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

    Example:
        >>> costs = CostOptions(fp=10, fn="amount")
    """

    fp: Cost | None = None
    fn: Cost | None = None
    tp: Cost | None = None
    tn: Cost | None = None
    actions: dict[Name, list[Cost] | dict[Name, Cost]] | None = None
