"""Embeddings on disk, by the digest of an encoder and of what it read."""

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from platformdirs import user_cache_dir

from imbtrain.functional.tensors.memory import blocks

_GIGABYTES = 4.0
_KEYS_AT_ONCE = 900  # older SQLites take 999 values in a statement
_HOUR = 3600


class Cache:
    """Drops the rows that were used longest ago, once it is over its size."""

    def __init__(self, database: sqlite3.Connection, limit: float) -> None:
        self.database, self.limit, self.now = database, limit, int(time.time())

    def get(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """The keys that are there, each with its value."""
        for block in blocks(len(keys), _KEYS_AT_ONCE):
            among = f"key IN ({','.join('?' * len(keys[block]))})"
            select = f"SELECT key, value, used FROM embeddings WHERE {among}"
            found = self.database.execute(select, keys[block]).fetchall()
            if any(used < self.now - _HOUR for *_, used in found):
                with self.database:
                    update = f"UPDATE embeddings SET used = {self.now} WHERE {among}"
                    self.database.execute(update, keys[block])
            yield from ((key, value) for key, value, _ in found)

    def put(self, values: Mapping[bytes, bytes]) -> None:
        with self.database as database:
            insert = f"INSERT OR REPLACE INTO embeddings VALUES (?, {self.now}, ?)"
            database.executemany(insert, values.items())
            oldest = "SELECT rowid FROM embeddings ORDER BY used, rowid LIMIT 100"
            while self._size() > self.limit:
                if not database.execute(
                    f"DELETE FROM embeddings WHERE rowid IN ({oldest})"
                ).rowcount:
                    break

    def _size(self) -> int:
        pages, free, size = (
            self.database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * size


@contextmanager
def open_cache() -> Iterator[Cache]:
    """In ``IMBTRAIN_CACHE``, or else the user's own cache folder."""
    folder = Path(os.environ.get("IMBTRAIN_CACHE") or user_cache_dir("imbtrain")).expanduser()
    file, limit = folder / "embeddings.sqlite", os.environ.get("IMBTRAIN_CACHE_GB") or _GIGABYTES
    remedy = "Delete that file, or set IMBTRAIN_CACHE to a folder with room that you can write to."
    try:
        size = float(limit) * 1e9
        folder.mkdir(parents=True, exist_ok=True)
        if not file.exists():  # embeddings tell much of the texts behind them
            file.touch(0o600)
    except ValueError as error:
        raise ValueError(f"IMBTRAIN_CACHE_GB={limit!r} is no number. Set it as in 0.5.") from error
    except OSError as error:
        raise ValueError(f"The cache {file} cannot be made: {error}. {remedy}") from error
    try:
        with closing(sqlite3.connect(file, timeout=120)) as database:
            database.executescript(
                "PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS embeddings(key BLOB PRIMARY KEY, used INT, value BLOB);"
                "CREATE INDEX IF NOT EXISTS by_use ON embeddings (used);"
            )
            yield Cache(database, size)
    except sqlite3.Error as error:
        raise ValueError(f"The cache {file} cannot be used: {error}. {remedy}") from error
