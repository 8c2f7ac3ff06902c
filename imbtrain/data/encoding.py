"""Turn a table's columns into a matrix that a network can learn from."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor

from imbtrain.data.content.contents import Contents
from imbtrain.data.feature import Feature, encode_measures
from imbtrain.data.id_rates import IdRates, Target
from imbtrain.data.kinds import MAX_LEVELS, fit_column, fit_time, holds_codes
from imbtrain.data.table import CHUNK_CELLS, Table, name_key, vector_of
from imbtrain.functional.resampling.columns import two_valued_columns
from imbtrain.functional.tensors.memory import BLOCK, blocks

MAX_SPARSE_COLUMNS = 100_000
_ONE_HOT_WIDTH = 1024  # over all categories
_COMMON_LEVELS = 16  # that stay one-hot beside a column's rates


@dataclass
class Encoder:
    """The features of a table, or the used columns of a sparse file with a scale for each.

    Attributes:
        rates: For the features with too many values to one-hot. They follow the features.
        contents: The columns of text or images, whose embeddings come last in a row.
    """

    features: list[Feature] = field(default_factory=list)
    sparse_columns: list[int] = field(default_factory=list)
    sparse_scales: list[float] = field(default_factory=list)
    rates: dict[str, IdRates] = field(default_factory=dict, compare=False)
    contents: Contents = field(default_factory=Contents)

    @classmethod
    def fit(
        cls,
        table: Table,
        names: Collection[str],
        categorical: Collection[str],
        keep: Collection[str],
        time: str | None = None,
        target: Target | None = None,
    ) -> tuple["Encoder", dict[str, str]]:
        """Learn from training rows. Also returns why each unused column was left out.

        Of ``time``, the column that rows are split by, only the place in each cycle is used.
        With no ``target``, a category's rarer values all look alike.
        """
        if table.sparse is not None:
            return cls._fit_sparse(table.sparse), {}
        # Sorted, so that the order of a file's columns does not change the model.
        found = {
            name: fit_time(table, name)
            if name == time
            else fit_column(table, name, name in categorical, name in keep, target)
            for name in sorted(names, key=name_key)
        }
        features = [feature for feature in found.values() if isinstance(feature, Feature)]
        rates, most = {}, _most_levels([len(f.levels) for f in features if f.is_category])
        for feature in features:
            is_cut = len(feature.levels) > most
            feature.levels = sorted(
                feature.levels[: min(most, _COMMON_LEVELS) if is_cut and target else most]
            )
            if target and (is_cut or holds_codes(feature, table, target)):
                rates[feature.name] = IdRates.fit(feature.column(table).hashes, target)
        left_out = {name: why for name, why in found.items() if isinstance(why, str)}
        return cls(features, rates=rates), left_out

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What suits JSON, and the tables that do not."""
        contents, tensors = self.contents.state()
        for index, rates in enumerate(self.rates.values()):
            tensors[f"rates.{index}.hashes"] = torch.from_numpy(rates.hashes.view(np.int64))
            tensors[f"rates.{index}.table"] = torch.from_numpy(rates.table)
        plain = asdict(replace(self, rates={}, contents=Contents()))
        return plain | {"rates": list(self.rates), "contents": contents}, tensors

    @classmethod
    def from_state(cls, state: dict[str, Any], tensors: dict[str, Tensor]) -> "Encoder":
        """Removes its tables from ``tensors``."""
        features, rates = [Feature(**feature) for feature in state["features"]], {}
        for index, name in enumerate(state["rates"]):
            hashes, table = (
                tensors.pop(f"rates.{index}.{part}").numpy() for part in ("hashes", "table")
            )
            rates[name] = IdRates(hashes.view(np.uint64).copy(), table.copy())
        contents = Contents.from_state(state["contents"], tensors)
        return cls(features, state["sparse_columns"], state["sparse_scales"], rates, contents)

    @property
    def width(self) -> int:
        return self.table_width + sum(self.contents.widths.values())

    @property
    def table_width(self) -> int:
        """The places in a row before any embeddings."""
        rates = sum(own.width for own in self.rates.values())
        return len(self.sparse_columns) + sum(feature.width for feature in self.features) + rates

    def places(self) -> dict[str, list[int]]:
        """Where each of the user's columns lies in an encoded row. A vector is one column."""
        owners = [
            vector_of(feature.name) for feature in self.features for _ in range(feature.width)
        ]
        owners += [vector_of(name) for name, own in self.rates.items() for _ in range(own.width)]
        owners += [name for name, width in self.contents.widths.items() for _ in range(width)]
        places: dict[str, list[int]] = {}
        for place, name in enumerate(owners):
            places.setdefault(name, []).append(place)
        return places

    def discrete_columns(self, x: Tensor | csr_array) -> list[list[int]]:
        """What a blend of encoded rows ``x`` must keep whole: each category, and each flag."""
        if not isinstance(x, Tensor):
            return []
        groups, start, is_flag = [], 0, two_valued_columns(x).tolist()
        for feature in self.features:
            columns, start = list(range(start, start + feature.width)), start + feature.width
            flags = [[column] for column in columns if is_flag[column]]
            groups += [columns] if feature.is_category else flags
        return groups

    def encode(
        self, table: Table, unknown: Counter[str] | None = None, target: Target | None = None
    ) -> Tensor | csr_array:
        """The table's rows as float32, ``(N, width)``.

        Args:
            table: The rows.
            unknown: Each feature's missing and unseen values are counted into it.
            target: For the training rows, so that no row's encoding holds its own label.
        """
        if self.sparse_columns:
            return self._encode_sparse(table)
        matrix = np.zeros((len(table), self.table_width), np.float32, order="F")  # filled by column
        *starts, start = accumulate((feature.width for feature in self.features), initial=0)
        measures, gaps = [], {}
        for feature, own in zip(self.features, starts, strict=True):
            if feature.is_category:
                gaps[feature.name] = feature.encode_category(
                    table, matrix[:, own : own + feature.width]
                )
            else:
                measures.append((feature, own))
        for block in blocks(len(measures), BLOCK // max(len(table), 1)):
            features, places = zip(*measures[block], strict=True)
            counts = encode_measures(features, places, table, matrix)
            gaps |= {feature.name: count for feature, count in zip(features, counts, strict=True)}
        for feature in self.features:
            if rates := self.rates.get(feature.name):
                column = feature.column(table)
                values, is_known = rates.encode(column.hashes)
                values = rates.cross_fitted(column.hashes, target) if target else values
                matrix[:, start : (start := start + rates.width)] = values
                if feature.is_category:
                    gaps[feature.name] = int((~is_known | column.is_missing).sum())
        if self.contents.kinds:
            matrix, ordinary = np.zeros((len(table), self.width), np.float32), matrix
            matrix[:, :start] = ordinary
            gaps |= self.contents.encode(table, matrix[:, start:])
        if unknown is not None:
            unknown.update(gaps)
        return torch.from_numpy(matrix).contiguous()

    def parts(self, table: Table) -> Iterator[Table]:
        """``table`` in parts that take bounded memory once they are encoded."""
        return table.chunks(4 * CHUNK_CELLS // (1 if self.sparse_columns else max(self.width, 1)))

    def with_numbers_read(self, table: Table) -> Table:
        """``table`` with its numbers no longer as text, so that they are parsed only once."""
        numeric = (
            f for f in self.features if f.kind in ("number", "grade") and f.name not in self.rates
        )
        read = {f.name: f.values(table) for f in numeric if not f.column(table).holds_numbers}
        return (
            replace(table, frame=pd.DataFrame(dict(table.frame.items()) | read)) if read else table
        )

    @classmethod
    def _fit_sparse(cls, matrix: csr_array) -> "Encoder":
        sizes = np.abs(matrix.data.astype(np.float64))
        used = np.isfinite(sizes) & (sizes > 0)
        columns, place = np.unique(matrix.indices[used], return_inverse=True)
        if len(columns) > MAX_SPARSE_COLUMNS:
            raise ValueError(
                f"The data uses {len(columns):,} sparse columns, over the limit of "
                f"{MAX_SPARSE_COLUMNS:,}. Hash them into fewer, or drop the rarest."
            )
        scales = np.exp(np.bincount(place, np.log(sizes[used])) / np.bincount(place))
        return cls([], columns.tolist(), scales.tolist())

    def _encode_sparse(self, table: Table) -> csr_array:
        if table.sparse is None:
            raise ValueError(f"The model reads sparse rows, and {table.source} has none.")
        cells, columns = table.sparse.tocoo(), np.array(self.sparse_columns)
        place = np.searchsorted(columns, cells.col).clip(max=len(columns) - 1)
        known = (columns[place] == cells.col) & np.isfinite(cells.data)
        values = np.arcsinh(cells.data[known] / np.array(self.sparse_scales)[place[known]])
        where = (cells.row[known], place[known])
        return csr_array((values.astype(np.float32), where), shape=(len(table), len(columns)))


def _most_levels(sizes: list[int]) -> int:
    """How many values a category may have and still be one-hot, so that rows stay narrow."""
    fits = (
        most
        for most in range(MAX_LEVELS, 4, -1)
        if sum(min(n, most) for n in sizes) <= _ONE_HOT_WIDTH
    )
    return next(fits, 4)
