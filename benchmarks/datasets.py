"""The real data sets that the benchmarks use. docs/benchmarks.md says where to get them."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

DATA = Path(os.environ.get("IMBTRAIN_DATA", Path(__file__).parents[2] / "shared" / "data"))
COST_COLUMNS = ["cost_fp", "cost_fn", "cost_tp", "cost_tn"]
BINARY = [
    "abalone_19", "bank_marketing", "coil2000", "credit_kaggle2011", "hypothyroid", "mammography",
    "nass_crash", "oil_spill", "ozone_8hr", "pc1", "satimage", "sylva", "yeast_me2",
]  # fmt: skip
MULTICLASS = ["page_blocks_multi", "shuttle_multi", "thyroid_multi", "yeast_multi"]


def load_table(name):
    """A set's raw feature columns, its class indices, and its cost columns (if any)."""
    table = pd.read_parquet(DATA / f"{name}.parquet")
    labels = np.unique(table.pop("target"), return_inverse=True)[1]
    costs = table.filter(COST_COLUMNS)
    return table.drop(columns=costs.columns), labels, costs


def encode(train, *others):
    """Standardised, imputed and one-hot float32 arrays, fitted on the first table alone."""
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    ).fit(train)
    return [encoder.transform(part).astype(np.float32) for part in (train, *others)]


def load_splits(name, seed):
    """Encoded (x, y) arrays for a stratified 60/20/20 training, validation and test split."""
    table, labels, _ = load_table(name)
    rows = np.arange(len(labels))
    rest, test = train_test_split(rows, test_size=0.2, stratify=labels, random_state=seed)
    train, val = train_test_split(rest, test_size=0.25, stratify=labels[rest], random_state=seed)
    parts = (train, val, test)
    features = encode(*(table.iloc[part] for part in parts))
    return [(x, labels[part]) for x, part in zip(features, parts, strict=True)]


def embeddings(rows, features, rare=0.02, seed=0):
    """20 clusters in up to 16 directions, plus noise. The rare class overlaps three of them."""
    rng = np.random.default_rng(seed)
    directions = min(features, 16)
    y = (rng.permutation(rows) < round(rare * rows)).astype(np.int64)
    cluster = np.where(y, rng.integers(3, size=rows), rng.integers(20, size=rows))
    centres = 2 * rng.standard_normal((20, directions), np.float32)
    basis = rng.standard_normal((directions, features), np.float32) / directions**0.5
    shift = 2 * rng.standard_normal(directions, np.float32) / directions**0.5
    x = np.empty((rows, features), np.float32)
    for part in np.array_split(np.arange(rows), rows // 10_000 + 1):
        latent = centres[cluster[part]] + rng.standard_normal((len(part), directions), np.float32)
        noise = 0.3 * rng.standard_normal((len(part), features), np.float32)
        x[part] = (latent + y[part, None] * shift) @ basis + noise
    return x, y
