"""The text and image sets as tables of ``item`` and ``target``, for the commands' defaults."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from benchmarks import long_tails
from benchmarks.datasets import DATA

TEXT = ["banking77", "goemotions", "ohsumed", "sms_spam"]
IMAGES = ["cifar100", "cifar10", "tiles"]


def load(name):
    """The training rows, the test rows, and spare rows that are neither."""
    if name in ("sms_spam", "tiles"):
        table = _tiles() if name == "tiles" else pd.read_parquet(DATA / f"{name}.parquet")
        table = table.rename(columns={"text": "item"})
        parts = train_test_split(table, test_size=1 / 3, stratify=table.target, random_state=0)
        return *parts, table[:0]
    table = long_tails.table_of(name).astype({"item": str, "target": str})
    train, test = (table[table.split == split] for split in ("train", "test"))
    if name == "cifar100":  # as published: 500 down to 5, in the order of the classes' names
        by_class = enumerate(rows for _, rows in train.groupby("target"))
        # At random, since the files' names group them by subspecies and the like.
        train = pd.concat(
            rows.sample(int(500 * 0.01 ** (index / 99)), random_state=0) for index, rows in by_class
        )
    elif name in long_tails.TAILS:
        train = long_tails.long_tail(name, train, np.random.default_rng(0))
    test = test.groupby("target").head(100) if name == "cifar10" else test
    spare = table[table.split != "test"].drop(train.index)
    return tuple(rows[["item", "target"]] for rows in (train, test, spare))


def _tiles():
    files = sorted((long_tails.IMAGES / "tiles").glob("MT_*/Imgs/*.jpg"))
    return pd.DataFrame({"item": map(str, files), "target": [file.parts[-3] for file in files]})
