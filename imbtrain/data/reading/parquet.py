"""Read a Parquet file, or a folder of them, in chunks."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from imbtrain.data.options import FileOptions
from imbtrain.data.reading.frames import from_arrow
from imbtrain.data.table import CHUNK_CELLS, Table, check_names

_ENDING = re.compile(r".\.(parquet|pq)(\.|$)", re.IGNORECASE)


def is_parquet(path: str | Path) -> bool:
    file = Path(path).expanduser()
    inner = (name for _, folders, files in os.walk(file) for name in folders + files)
    return any(map(_ENDING.search, inner if file.is_dir() else [file.name]))


def count_cells(file: Path) -> int:
    """How many values it holds, counting each place of a vector."""
    return sum(_cells(group) for part in _dataset(file).get_fragments() for group in _groups(part))


def read_parquet(
    file: Path, options: FileOptions, shuffle: np.random.Generator | None = None
) -> Iterator[Table]:
    """The rows in chunks. With ``shuffle``, the row groups come in random order."""
    dataset = _dataset(file)
    check_names(file, dataset.schema.names)
    groups = [
        (part, index, group)
        for part in sorted(dataset.get_fragments(), key=_natural_order)
        for index, group in enumerate(_groups(part))
    ]
    firsts = np.cumsum([1, *(group.num_rows for *_, group in groups)])
    for place in range(len(groups)) if shuffle is None else shuffle.permutation(len(groups)):
        (part, index, group), row = groups[place], firsts[place]
        size = max(CHUNK_CELLS * group.num_rows // max(_cells(group), 1), 1)
        # Not the dataset's own scanner, which holds a row group whole.
        with pq.ParquetFile(
            part.path,
            metadata=part.metadata,
            pre_buffer=False,
            buffer_size=2**20,
            coerce_int96_timestamp_unit="us",  # nanoseconds overflow in 2262
        ) as parquet:
            for batch in parquet.iter_batches(size, [index]):
                for name, value in ds.get_partition_keys(part.partition_expression).items():
                    if name not in batch.schema.names:
                        batch = batch.append_column(name, pa.repeat(value, len(batch)))
                yield Table(str(file), from_arrow(batch), options).numbered_from(row)
                row += len(batch)


def _dataset(file: Path) -> ds.Dataset:
    """A folder's ``name=value`` subfolders give columns."""
    return ds.dataset(file, partitioning="hive" if file.is_dir() else None)


def _natural_order(part: ds.ParquetFileFragment) -> str:
    """Puts part-2 before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), part.path)


def _groups(part: ds.ParquetFileFragment) -> Iterator[pq.RowGroupMetaData]:
    return map(part.metadata.row_group, range(part.metadata.num_row_groups))


def _cells(group: pq.RowGroupMetaData) -> int:
    return sum(group.column(index).num_values for index in range(group.num_columns))
