"""Read the tensors and plain values of a Lightning checkpoint, whatever else it holds."""

from os import PathLike, fspath
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals


class _Skipped:
    """Stands in for an object whose class the checkpoint names, such as a Path."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_checkpoint(path: str | PathLike[str]) -> dict[str, Any]:
    """The checkpoint at a path or fsspec URL, on the CPU. No class that it names is imported."""
    files, name = fsspec.core.url_to_fs(fspath(path))
    if files.isdir(name):  # FSDP's sharded form keeps all but the weights in this file
        name += "/meta.pt"
    is_local = isinstance(files, LocalFileSystem)
    with files.open(name) as file:
        foreign = get_unsafe_globals_in_checkpoint(file)
        file.seek(0)
        with safe_globals([(_Skipped, found) for found in foreign]):
            return torch.load(name if is_local else file, "cpu", weights_only=True, mmap=is_local)
