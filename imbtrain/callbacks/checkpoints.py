"""Read the tensors and plain values of a Lightning checkpoint, whatever else it holds."""

from collections import OrderedDict
from os import PathLike, fspath
from pickle import UnpicklingError
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals


class _Skipped:
    """Stands in for every class, function and object that the checkpoint names, such as a Path."""

    def __new__(cls, *args: Any) -> "_Skipped":
        return _SKIPPED

    def __call__(self, *args: Any) -> "_Skipped":
        return self

    def __setstate__(self, state: Any) -> None:
        pass


class _SkippedDict:
    """Unpickling fills a mapping after making it, which torch allows only for plain ones."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


_SKIPPED = object.__new__(_Skipped)


def read_checkpoint(path: str | PathLike[str]) -> dict[str, Any]:
    """The checkpoint at a path or fsspec URL, on the CPU. No class that it names is imported."""
    files, name = fsspec.core.url_to_fs(fspath(path))
    if files.isdir(name):  # FSDP's sharded form keeps all but the weights in this file
        name += "/meta.pt"
    is_local = isinstance(files, LocalFileSystem)
    with files.open(name) as file:
        foreign = get_unsafe_globals_in_checkpoint(file)
        file.seek(0)
        stand_ins = [(_SkippedDict if n.lower().endswith("dict") else _Skipped, n) for n in foreign]
        with safe_globals([*stand_ins, (_SKIPPED, __name__)]):  # type: ignore[list-item]
            try:
                source = name if is_local else file
                return torch.load(source, "cpu", weights_only=True, mmap=is_local)
            except UnpicklingError as error:
                raise ValueError(
                    f"{path} holds containers that only unpickling could read, among {foreign}. "
                    "Leave them out with save_hyperparameters(ignore=...), or make them plain."
                ) from error
