"""A table's columns of text and images, with their encoders."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.data.content.embedder import Embedder
from imbtrain.data.content.items import Items, Kind, items_of
from imbtrain.data.table import Table


@dataclass
class Contents:
    """Each column's kind, and an embedder for each kind."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    embedders: dict[Kind, Embedder] = field(default_factory=dict)

    @property
    def widths(self) -> dict[str, int]:
        return {name: self.embedders[kind].width for name, kind in self.kinds.items()}

    def named(self, kind: Kind) -> list[str]:
        return [name for name, own in self.kinds.items() if own == kind]

    def items(self, table: Table, name: str) -> Items:
        return items_of(table, name, self.kinds[name])

    def encode(self, table: Table, out: NDArray[np.float32]) -> dict[str, int]:
        """Fill ``out``, which is zero. Returns each column's empty cells."""
        start, gaps = 0, {}
        for name, width in self.widths.items():
            items = self.items(table, name)
            self.embedders[self.kinds[name]].embed(items, out[:, start : (start := start + width)])
            gaps[name] = items.gaps
        return gaps

    def hashes(self, table: Table, names: list[str]) -> NDArray[np.uint64]:
        """The same for rows whose columns ``names`` hold the same, and 0 where all are empty."""
        hashes = np.zeros(len(table), np.uint64)
        for name in names:
            hashes = pd.util.hash_array(hashes) ^ self.items(table, name).hashes  # 0 stays 0
        return hashes

    def skipped(self, table: Table) -> tuple[NDArray[np.bool_], list[str]]:
        """The rows that ``data.skip_broken`` leaves out, and a note on them."""
        if not table.options.skip_broken:
            return np.zeros(len(table), bool), []
        if not (names := self.named("image")):
            raise ValueError("data.skip_broken is for images, and there are none. Leave it out.")
        problems: dict[int, str] = {}
        for name in names:
            problems |= self.items(table, name).problems
        shown = "; ".join(list(problems.values())[:5]) + " and more" * (len(problems) > 5)
        note = f"{len(problems):,} rows are skipped, since their images cannot be read: {shown}."
        return np.isin(np.arange(len(table)), list(problems)), [note] * bool(problems)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What suits JSON, and the tensors of any fine-tuning."""
        own = self.embedders.values()
        tensors = {f"encoders.{e.kind}.{name}": t for e in own for name, t in e.factors.items()}
        plain = [asdict(replace(embedder, factors={}, device=None)) for embedder in own]
        return {"kinds": self.kinds, "embedders": plain}, tensors

    @classmethod
    def from_state(cls, state: dict[str, Any], tensors: dict[str, Tensor]) -> "Contents":
        """Removes its parts from ``tensors``."""
        embedders = {}
        for plain in state["embedders"]:
            prefix = f"encoders.{plain['kind']}."
            names = [name for name in tensors if name.startswith(prefix)]
            factors = {name.removeprefix(prefix): tensors.pop(name).clone() for name in names}
            embedders[plain["kind"]] = Embedder(**plain | {"factors": factors})
        return cls(state["kinds"], embedders)
