"""The texts or image files that a column holds."""

import os
import unicodedata
from hashlib import blake2b
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from imbtrain.data.content.images import ENDINGS, BrokenImageError, digest_of, refusal
from imbtrain.data.table import Table
from imbtrain.data.values import Column

Kind = Literal["text", "image"]

# Several letters in a row of a script that has no spaces: Thai to Myanmar, kana and Chinese.
_UNSPACED = "[\u0e00-\u109f\u3040-\u30ff\u4e00-\u9fff]{5}"


class Items(NamedTuple):
    """A column's texts, or the paths of its images.

    Attributes:
        digests: Of each one's content. Empty for an empty cell, and for a broken image.
        problems: By row, what is wrong with each image that is skipped.
    """

    values: list[str]
    digests: list[bytes]
    problems: dict[int, str]

    @property
    def gaps(self) -> int:
        """How many cells are empty."""
        return self.values.count("")

    @property
    def hashes(self) -> NDArray[np.uint64]:
        """The same for equal content, and 0 for none."""
        return np.frombuffer(b"".join(own[:8] or bytes(8) for own in self.digests), np.uint64)


def items_of(table: Table, name: str, kind: Kind) -> Items:
    cells = table.column(name, f"data.{kind}").cells.astype(object)
    written = [str(cell).strip() for cell in cells.where(cells.notna(), "").tolist()]
    if kind == "text":
        texts = [unicodedata.normalize("NFC", " ".join(text.split())) for text in written]
        texts = [text.encode(errors="replace").decode() for text in texts]  # half an emoji
        digests = [blake2b(t.encode(), digest_size=16).digest() if t else b"" for t in texts]
        return Items(texts, digests, {})
    home = table.home
    paths, digests, problems = [path and _located(path, home) for path in written], [], {}
    for row, path in enumerate(paths):
        try:
            digests.append(digest_of(path, table.options.skip_broken) if path else b"")
        except BrokenImageError as error:
            digests.append(b"")
            problems[row] = str(error)
    if problems and not table.options.skip_broken:
        raise refusal(list(problems.values()))
    return Items(paths, digests, problems)


def _located(written: str, home: str) -> str:
    """Beside the table or, failing that, in the current folder."""
    path = os.path.expanduser(written)  # noqa: PTH111
    for spelling in (path, path.replace("\\", "/")):
        for place in (os.path.join(home, spelling), spelling):  # noqa: PTH118
            if os.path.isfile(place):  # noqa: PTH113
                return os.path.abspath(place)  # noqa: PTH100
    return os.path.join(home, path)  # noqa: PTH118


def kind_of(column: Column) -> Kind | None:
    """Whether it names image files, or holds texts that seldom repeat."""
    if column.holds_numbers or not column.seldom_repeats:
        return None
    names = column.coded.names
    sample = pd.Series(names[:: 1 + len(names) // 2000], dtype=object)
    if sample.str.endswith(ENDINGS).mean() > 0.9:
        return "image"
    is_prose = (sample.str.count(" ") >= 2) | sample.str.contains(_UNSPACED)
    return "text" if is_prose.mean() >= 0.5 else None
