"""Keep the scores of long benchmarks in a file, and compare them in pairs."""

import json

import numpy as np

from benchmarks.timing import print_header, print_row


class Results:
    """A line of JSON for each run, so that a benchmark can stop, go on, or run in two processes."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def rows(self, **key):
        rows = map(json.loads, self.path.read_text().splitlines())
        return [row for row in rows if key.items() <= row.items()]

    def scores(self, run, **key):
        """The row of ``key``. If there is none yet, ``run()`` gives its scores."""
        if not self.rows(**key):
            line = json.dumps(key | run())
            with self.path.open("a") as file:
                print(line, file=file)
        return self.rows(**key)[0]


def paired(scores, method, baseline):
    """The mean difference in points, and its standard error from the seeds within each set."""
    by_set = 100 * (scores[method] - scores[baseline])
    by_set = by_set.groupby("set")
    error = np.sqrt((by_set.sem() ** 2).sum()) / by_set.ngroups
    return f"{by_set.mean().mean():+.1f} ± {error:.1f}"


def print_comparison(title, scores, groups, methods, ours):
    """For each group of sets: each method's mean, and in brackets how far ``ours`` is ahead."""
    parts = {name: scores[scores.index.isin(sets, "set")] for name, sets in groups.items()}
    parts = {name: part.dropna(axis=1) for name, part in parts.items() if len(part)}

    def cell(part, method):
        if method not in part:
            return ""
        is_rival = method != ours and ours in part
        lead = f" ({paired(part, ours, method)})" if is_rival else ""
        return f"{100 * part[method].mean():.1f}{lead}"

    print_header(title, *parts)
    for method in (name for name in methods if name in scores):
        print_row(method, *(cell(part, method) for part in parts.values()))
