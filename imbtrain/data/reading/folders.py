"""Read a folder of images as a table: each file, and the subfolder that names its class."""

import os
import re
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd

from imbtrain.data.content.images import ENDINGS
from imbtrain.data.options import DataOptions, FileOptions
from imbtrain.data.reading.parquet import is_parquet
from imbtrain.data.table import Table

FILE, TARGET = "file", "target"
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_USUAL_STRAYS = {".db", ".ini", ".txt", ".md", ".json", ".csv", ".xml", ".yaml", ".xmp", ".aae"}


def is_image_folder(path: object) -> bool:
    """Whether it is a folder, and not one of Parquet files."""
    if not isinstance(path, str | os.PathLike):
        return False
    return Path(path).expanduser().is_dir() and not is_parquet(Path(path))


def read_folder(folder: Path, options: FileOptions) -> Table:
    """In order of file name. An image that lies in no subfolder has no label."""
    files, others = [], Counter[str]()
    for parent, subfolders, names in os.walk(folder, onerror=_raise, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for name in (name for name in names if not name.startswith(".")):
            if name.lower().endswith(ENDINGS):
                files.append(prefix + name)
            elif (ending := Path(name).suffix.lower()) not in _USUAL_STRAYS:
                others[ending or "with no ending"] += 1
    if not files:
        raise ValueError(
            f"{folder} is a folder with no images and no Parquet file in it. Name the table's file."
        )
    if others:
        endings = ", ".join(f"{count:,} {ending}" for ending, count in others.most_common(5))
        warnings.warn(f"{folder} has files that are not read as images: {endings}.", stacklevel=1)
    files.sort()
    classes = [file.partition("/")[0] if "/" in file else None for file in files]
    frame = pd.DataFrame({FILE: files, TARGET: classes}, dtype=object)
    return Table(str(folder), frame, options, is_text=True, is_folder=True).numbered_from(1)


def check_classes(table: Table) -> None:
    """Refuse a folder whose subfolders are no classes."""
    names = {name.lower() for name in table.frame[TARGET].dropna()}
    if len(names) < 2:
        raise ValueError(
            f"{table.source} has images in fewer than two subfolders. Give each class a subfolder, "
            "or list the files and their classes in a table and pass --data.image."
        )
    nested = {file.partition("/")[0].lower() for file in table.frame[FILE] if file.count("/") > 1}
    has_splits = all(
        any(re.search(words, name) for name in nested) for words in ("train", "test|val")
    )
    if has_splits or names <= _SPLITS:
        raise ValueError(
            f"The subfolders of {table.source}, {sorted(names)}, are splits and not classes. Pass "
            "the training one as --data.path, and the test one as --data.test_path."
        )


def _raise(error: OSError) -> None:
    raise error


def with_folder_roles(options: DataOptions) -> DataOptions:
    """``options``, which name the two columns of any folder of images that they point to."""
    if not is_image_folder(options.path):
        return options
    for name, own in (("target", TARGET), ("image", [FILE])):
        if getattr(options, name) not in (None, [], own):
            raise ValueError(f"A folder's subfolders name the classes, so leave out data.{name}.")
    return replace(options, target=TARGET, image=[FILE])
