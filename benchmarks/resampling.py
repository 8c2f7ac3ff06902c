"""Time the resamplers and knn beside imbalanced-learn, faiss and scikit-learn.

Each cell is the peer's time over ours. Both sides get the same float32 array and all threads.
"""

import argparse
import resource
import statistics
import time
import warnings
from functools import partial

import faiss
import numpy as np
from imblearn.combine import SMOTEENN
from imblearn.over_sampling import ADASYN, SMOTE, BorderlineSMOTE
from imblearn.under_sampling import EditedNearestNeighbours, NearMiss, TomekLinks
from sklearn.neighbors import NearestNeighbors

from benchmarks.datasets import BINARY, MULTICLASS, embeddings, encode, load_table
from benchmarks.timing import fastest_times, print_header, print_row
from imbtrain import functional as fn

GROWERS = ["smote", "borderline_smote", "adasyn", "smote_enn"]
METHODS = [*GROWERS, "near_miss", "enn", "tomek_links", "knn"]


def faiss_knn(x, y):
    index = faiss.IndexFlatL2(x.shape[1])
    index.add(x)
    return index.search(x, 6)


def peer(method, n_jobs):
    """The same job in imbalanced-learn or scikit-learn, as a function of x and y."""

    def search(k):
        return NearestNeighbors(n_neighbors=k + 1, n_jobs=n_jobs)

    if method == "knn":
        return lambda x, y: search(5).fit(x).kneighbors(x)
    enn = partial(EditedNearestNeighbours, kind_sel="mode", n_jobs=n_jobs)
    return {
        "smote": SMOTE(k_neighbors=search(5)),
        "borderline_smote": BorderlineSMOTE(k_neighbors=search(5), m_neighbors=search(10)),
        "adasyn": ADASYN(n_neighbors=search(5)),
        "near_miss": NearMiss(n_jobs=n_jobs),
        "enn": enn(),
        "tomek_links": TomekLinks(n_jobs=n_jobs),
        "smote_enn": SMOTEENN(smote=SMOTE(), enn=enn(sampling_strategy="all")),
    }[method].fit_resample


def rivals(method, x, y):
    """Our call, then each peer's."""
    calls = {"ours": getattr(fn, method), "all threads": peer(method, -1)}
    if x.shape[1] <= 15:
        # scikit-learn then uses a tree, for which starting threads can cost more than it saves.
        calls["one thread"] = peer(method, None)
    if method == "knn":
        calls |= {"ours": lambda x, y: fn.knn(x), "faiss": faiss_knn}
    return {name: partial(call, x, y) for name, call in calls.items()}


def compare(tables, methods, budget):
    """Print a row of speed-ups for each named table, then their geometric means."""
    print_header("Data", *methods)
    ratios = {method: [] for method in methods}
    for name, (x, y) in tables:
        cells = []
        for method in methods:
            if method in GROWERS and np.bincount(y).min() <= 5:
                cells.append("peer refuses")
                continue
            ours, *peers = fastest_times(rivals(method, x, y), budget, 4, burst=10).values()
            ratios[method].append(min(peers) / ours)
            cells.append(f"{min(peers) / ours:.1f}x ({1000 * ours:.1f} ms)")
        print_row(name, *cells)
    print_row("Geometric mean", *(f"{statistics.geometric_mean(r):.1f}x" for r in ratios.values()))


def real_table(name):
    table, labels, _ = load_table(name)
    return np.ascontiguousarray(encode(table)[0]), labels


def million_rows():
    """ENN's seconds and peak extra megabytes on 1,000,000 x 32 at 1:10,000."""
    x, y = embeddings(1_000_000, 32, rare=1e-4)
    with open("/proc/self/statm") as sizes:  # noqa: PTH123
        before = int(sizes.read().split()[1]) * resource.getpagesize()
    start = time.perf_counter()
    result = fn.enn(x, y)
    seconds = time.perf_counter() - start
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, (peak - before) / 1e6, sum(field.nbytes for field in result) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["generated", "real", "million"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    parser.add_argument("--features", type=int, nargs="+", default=[8, 32, 128, 512])
    parser.add_argument("--sets", nargs="+", default=BINARY + MULTICLASS)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds of repeats for a call")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="imbtrain|benchmarks")

    if args.part == "million":
        print_header("Seconds", "Peak MB beyond the input", "Of which output")
        print_row(*million_rows())
    elif args.part == "real":
        compare(((name, real_table(name)) for name in args.sets), args.methods, args.budget)
    else:
        shapes = [(rows, features) for rows in args.rows for features in args.features]
        tables = ((f"{n:,} x {d}", embeddings(n, d, seed=n + d)) for n, d in shapes)
        compare(tables, args.methods, args.budget)


if __name__ == "__main__":
    main()
