import importlib.metadata
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import imbtrain
from imbtrain.batches import batch_labels
from imbtrain.checks import as_labels, as_probabilities, as_tensor, check_finite
from imbtrain.quotas import oversampled_counts, undersampled_counts


def test_heavy_libraries_load_only_when_a_name_needs_them():
    script = """
import sys, imbtrain as it, imbtrain.cli
assert "torch" not in sys.modules
it.CostMatrix, it.functional.smote, it.UnderSampler, it.FocalLoss, it.Calibrator
assert not {"lightning", "pandas", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", imbtrain.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(imbtrain, name).__doc__


@pytest.mark.parametrize(
    "labels",
    [[0, 1, 1], [0.0, 1.0, 1.0], [False, True, True], [[0], [1], [1]], np.uint16([1, 1, 0])[::-1]],
)
def test_labels_in_any_usual_form(labels):
    assert as_labels(labels).equal(torch.tensor([0, 1, 1]))


@pytest.mark.parametrize("labels", [[-1, 1], [0.5, 1], [np.nan, 1], ["a", "b"], [[0, 1]], [10**9]])
def test_other_labels_are_refused(labels):
    with pytest.raises((ValueError, TypeError), match="labels"):
        as_labels(labels)


@pytest.mark.parametrize("values", [[1.5], [-0.1], [np.nan], [[0.5, 0.6]]])
def test_values_that_are_not_probabilities_are_refused(values):
    with pytest.raises(ValueError, match="not probabilities"):
        as_probabilities(values)


def test_tables_of_mixed_number_types_are_numbers():
    table = pd.DataFrame({"a": [0.5, 2], "b": [True, False], "c": pd.array([1, 2], "Int64")})
    assert as_tensor(table, "x").tolist() == [[0.5, 1, 1], [2, 0, 2]]
    assert as_tensor(table[["a", "b"]].to_records()["a"], "x").tolist() == [0.5, 2]


def test_only_truly_infinite_values_are_refused():
    values = torch.full((3, 2), 3e38)
    check_finite(values, "x")
    values[2, 1] = torch.inf
    with pytest.raises(ValueError, match="row 2"):
        check_finite(values, "x")


@pytest.mark.parametrize("hundredths", range(1, 101, 3))
def test_quotas_are_exact_where_floats_are_not(hundredths):
    ratio = hundredths / 100
    assert oversampled_counts(torch.tensor([100, 1]), ratio).tolist() == [100, hundredths]
    assert undersampled_counts(torch.tensor([999, hundredths]), ratio).tolist() == [100, hundredths]


def test_labels_are_found_in_a_batch_unless_it_is_ambiguous():
    x, y = torch.zeros(2), torch.ones(2)
    assert batch_labels((x, y)) is batch_labels({"x": x, "label": y}) is y
    assert batch_labels({"y": x, "target": y}, "target") is y
    with pytest.raises(ValueError, match="labels="):
        batch_labels({"y": x, "target": y})


@pytest.mark.parametrize(
    "use",
    [
        imbtrain.LogitAdjustedLoss,
        imbtrain.CostMatrix.balanced,
        lambda counts: imbtrain.Loss(1 / counts),
        lambda counts: imbtrain.Calibrate(prior=counts),
        lambda counts: imbtrain.Calibrator.from_priors([1, 1], counts),
    ],
)
@pytest.mark.parametrize("dtype", [str, "category"])
def test_counts_by_class_name_must_be_in_the_order_of_the_indices(use, dtype):
    counts = pd.Series(["ok"] * 9 + ["fraud"], dtype=dtype).value_counts()
    with pytest.raises(ValueError, match=r"\['ok', 'fraud'\].*sort_index"):
        use(counts)
    use(counts.sort_index())


def test_the_version_is_that_of_the_package():
    assert imbtrain.__version__ == importlib.metadata.version("imbtrain")
