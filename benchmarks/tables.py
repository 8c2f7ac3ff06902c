"""The estimator's defaults against boosted trees, RealMLP and imbalanced-learn, on real tables.

    python -m benchmarks.tables                                       # scores
    python -m benchmarks.tables --sets mammography oil_spill --time   # fitting times

Each score is appended to the results file, and one that is already there is not computed again.
"""

import argparse
import json
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from catboost import CatBoostClassifier
from imblearn.ensemble import BalancedRandomForestClassifier, EasyEnsembleClassifier
from imblearn.over_sampling import SMOTE
from lightgbm import LGBMClassifier
from pytabkit import RealMLP_TD_Classifier
from scipy.sparse import issparse
from sklearn.datasets import make_classification
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import train_test_split

import imbtrain as it
from benchmarks.datasets import DATA, encode, load_table
from benchmarks.timing import print_header, print_row

# No default was chosen on these. The other sets of datasets.py, and creditcard_fraud, served that.
UNTUNED = [
    "bank_marketing", "nass_crash", "oil_spill", "ozone_8hr", "shuttle_multi", "sms_spam", "sylva",
    "yeast_me2", "yeast_multi", "yeast_multilabel",
]  # fmt: skip


def load(name, creditcard=None):
    """A set's feature columns, class indices and cost columns."""
    if name == "creditcard_fraud":
        table = pd.read_csv(creditcard).drop(columns="Time")
        costs = pd.DataFrame({"cost_fp": 10.0, "cost_fn": table.Amount, "cost_tp": 10.0})
        return table.drop(columns="Class"), table.Class.to_numpy(), costs.assign(cost_tn=0.0)
    if name.isdigit():
        x, y = make_classification(int(name), 20, n_informative=10, weights=[0.99], random_state=0)
        return pd.DataFrame(x).add_prefix("x"), y, pd.DataFrame(index=range(len(y)))
    if name == "yeast_multilabel":
        table = pd.read_parquet(DATA / f"{name}.parquet")
        labels = table.filter(like="target_")
        return (
            table.drop(columns=labels.columns),
            labels[labels.sum().idxmin()].to_numpy(),
            table[[]],
        )
    table, labels, costs = load_table(name)
    texts = table.select_dtypes(exclude="number").columns.drop("text", errors="ignore")
    return table.astype(dict.fromkeys(texts, "category")), labels, costs


def split(table, labels, seed):
    """Two thirds to train on and the rest to test: their features, then their row numbers."""
    parts = train_test_split(
        np.arange(len(labels)), test_size=1 / 3, stratify=labels, random_state=seed
    )
    if "text" in table:
        words = CountVectorizer(dtype=np.float32).fit(table.text.iloc[parts[0]])
        return [words.transform(table.text.iloc[part]) for part in parts], parts
    return [table.iloc[part] for part in parts], parts


def as_numbers(train, test):
    return (train, test) if issparse(train) else encode(train, test)


def estimator(train, y, test, seed):
    return partial(it.ImbalancedClassifier(seed=seed).fit(train, y).predict_proba, test)


def lightgbm(train, y, test, seed, **options):
    """LightGBM reads categories and missing values itself."""
    model = LGBMClassifier(random_state=seed, n_jobs=0, verbose=-1, **options)
    return partial(model.fit(train, y).predict_proba, test)


def with_named_gaps(table):
    """CatBoost and RealMLP take a missing category only under a name."""
    return table.astype(dict.fromkeys(categories(table), object)).fillna(
        dict.fromkeys(categories(table), "missing")
    )


def categories(table):
    return list(table.select_dtypes("category"))


def catboost(train, y, test, seed):
    names = None
    if not issparse(train):
        names, train, test = categories(train), with_named_gaps(train), with_named_gaps(test)
    model = CatBoostClassifier(random_seed=seed, verbose=0, allow_writing_files=False)
    return partial(model.fit(train, y, names).predict_proba, test)


def realmlp(train, y, test, seed):
    """With the two settings that its authors advise where probabilities matter."""
    if issparse(train):  # it embeds each column, which thousands of words would make too slow
        svd = TruncatedSVD(100, random_state=seed).fit(train)
        train, test = (pd.DataFrame(svd.transform(part)) for part in (train, test))
    names, medians = categories(train), train.median(numeric_only=True)
    train, test = (with_named_gaps(part).fillna(medians) for part in (train, test))
    model = RealMLP_TD_Classifier(
        device="cpu",
        random_state=seed,
        n_threads=torch.get_num_threads(),
        val_metric_name="cross_entropy",
        use_ls=False,
    )
    return partial(model.fit(train, y, cat_col_names=names).predict_proba, test)


def smote_lightgbm(train, y, test, seed):
    train, test = as_numbers(train, test)
    smote = SMOTE(k_neighbors=min(5, np.bincount(y).min() - 1), random_state=seed)
    model = LGBMClassifier(random_state=seed, n_jobs=0, verbose=-1)
    return partial(model.fit(*smote.fit_resample(train, y)).predict_proba, test)


def imblearn(kind, train, y, test, seed):
    train, test = as_numbers(train, test)
    return partial(kind(random_state=seed).fit(train, y).predict_proba, test)


SLOWER = {"n_estimators": 400, "learning_rate": 0.03}
# Each fits a model, and returns a function that gives its probabilities for the test rows.
METHODS = {
    "imbtrain": estimator,
    "LightGBM": lightgbm,
    "slower LightGBM": partial(lightgbm, **SLOWER),
    "weighted LightGBM": partial(lightgbm, class_weight="balanced", **SLOWER),
    "CatBoost": catboost,
    "RealMLP": realmlp,
    "SMOTE + LightGBM": smote_lightgbm,
    "balanced forest": partial(imblearn, BalancedRandomForestClassifier),
    "EasyEnsemble": partial(imblearn, EasyEnsembleClassifier),
}


def scores(probs, y, costs):
    classes = [1] if probs.shape[1] == 2 else np.unique(y)
    found = {
        "ap": np.mean([average_precision_score(y == c, probs[:, c]) for c in classes]),
        "log_loss": log_loss(y, probs),
    }
    if probs.shape[1] == 2:
        # The rows that are acted on when errors cost the inverse of their class's share.
        flagged = probs[:, 1] > y.mean()
        found |= {"expected": probs[:, 1].sum(), "positives": y.sum()}
        found |= {"expected_flagged": probs[flagged, 1].sum(), "flagged": y[flagged].sum()}
    if len(costs.columns):
        matrix = it.CostMatrix.binary(
            **{name.removeprefix("cost_"): costs[name].to_numpy() for name in costs}
        )
        actions = it.MinExpectedCost()(probs, costs=matrix)
        found["savings"] = it.Savings()(actions, y, costs=matrix)
    return {name: round(float(value), 5) for name, value in found.items()}


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def measure(name, args):
    done = {(row["set"], row["split"], row["method"]) for row in read_results(args.results)}
    runs = [run for run in product(args.splits, args.methods) if (name, *run) not in done]
    if not runs:
        return
    table, y, costs = load(name, args.creditcard)
    for seed, method in runs:
        (train, test), (fitted, tested) = split(table, y, seed)
        probs = METHODS[method](train, y[fitted], test, seed)()
        row = {"set": name, "split": seed, "method": method}
        with args.results.open("a") as file:
            print(json.dumps(row | scores(probs, y[tested], costs.iloc[tested])), file=file)


def report(args):
    results = pd.DataFrame(read_results(args.results))
    results = results[results.set.isin(args.sets) & results.split.isin(args.splits)]
    for score in results.filter(["ap", "savings", "log_loss"]):
        means = results.pivot_table(score, "set", "method").filter(args.methods)
        means.loc["mean"] = means.mean()
        print_header(score, *means.columns)
        for name, row in means.iterrows():
            print_row(name, *(f"{value:.3f}" for value in row))
    totals = results.dropna(subset="expected").groupby(["method", "set"]).sum()
    print_header("expected / true positives", "set", "all rows", "flagged rows")
    for (method, name), row in totals.iterrows():
        if method == "imbtrain":
            print_row(
                method, name, row.expected / row.positives, row.expected_flagged / row.flagged
            )


def time_fits(args):
    print_header("set", "training rows", "imbtrain (s)", "LightGBM (s)", "ratio")
    for name in args.sets:
        table, y, _ = load(name, args.creditcard)
        (train, test), (fitted, _) = split(table, y, args.splits[0])
        taken = []
        for method in (estimator, lightgbm):
            start = time.perf_counter()
            method(train, y[fitted], test, args.splits[0])
            taken.append(time.perf_counter() - start)
        print_row(name, f"{len(fitted):,}", *taken, taken[0] / taken[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--creditcard", type=Path, help="the CSV file of creditcard_fraud")
    parser.add_argument("--sets", nargs="+", default=UNTUNED, help="or numbers of rows to generate")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--splits", nargs="+", type=int, default=list(range(3)))
    parser.add_argument("--results", type=Path, default=Path("tables.jsonl"))
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.time:
        time_fits(args)
    else:
        for name in args.sets:
            measure(name, args)
        report(args)
