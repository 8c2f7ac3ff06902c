import numpy as np
import pytest
from sklearn.metrics import brier_score_loss

from imbtrain.ensembles import decompose_error


def test_a_problem_with_a_known_answer():
    # The method predicts 0.3 plus the mean of n values that have mean 0 and variance 1 / 4, so
    # over new training sets its variance is 1 / 4n. The truth is 0.2.
    n, rng = 400, np.random.default_rng(0)
    values = rng.permutation(np.tile([-0.5, 0.5], n // 2))
    labels = rng.integers(0, 2, n)
    found = decompose_error(
        lambda rows: np.full(3, 0.3 + values[rows].mean()),
        labels,
        [0, 1, 0],
        true_probs=[0.2] * 3,
        rounds=1000,
        seed=0,
    )
    assert found.variance == pytest.approx(1 / (4 * n), rel=0.12)
    assert found.bias_squared == pytest.approx(0.1**2, rel=0.05)
    assert found.noise == pytest.approx(0.2 * 0.8)
    assert found.error == pytest.approx(found.bias_squared + found.variance + found.noise)
    assert "noise 0.16" in str(found)


@pytest.mark.parametrize("classes", [2, 3])
def test_without_the_truth_the_error_is_the_brier_score_and_noise_stays_in_the_bias(classes):
    rng, given = np.random.default_rng(0), []
    test_labels, weights = np.arange(30) % classes, rng.random(30)

    def train(rows):
        given.append(rng.dirichlet(np.ones(classes), 30))
        return given[-1]

    found = decompose_error(train, np.arange(40) % classes, test_labels, weights=weights, rounds=5)
    counted = np.array(given)[..., -1 if classes == 2 else slice(None)]
    briers = [
        np.average(((p - np.eye(classes)[test_labels]) ** 2).sum(1), weights=weights)
        if classes > 2
        else brier_score_loss(test_labels, p, sample_weight=weights)
        for p in counted
    ]
    spread = counted.var(0, ddof=1).reshape(30, -1).sum(1)
    assert found.error == pytest.approx(np.mean(briers))
    assert found.variance == pytest.approx(np.average(spread, weights=weights))
    assert found.bias_squared == pytest.approx(found.error - found.variance)
    assert found.noise is None
    assert "cannot be told apart" in str(found)


def test_halves_keep_groups_whole_and_hold_half_of_each_class():
    groups, seen = np.arange(200) // 2, []
    labels = groups < 10

    def train(rows):
        seen.append(tuple(rows))
        assert set(np.bincount(groups[rows])) == {0, 2}
        assert np.bincount(labels[rows]).tolist() == [90, 10]
        return [0.5]

    assert decompose_error(train, labels, [1], groups=groups, rounds=4, seed=0).variance == 0
    assert len(set(seen)) == 4


@pytest.mark.parametrize(
    ("probs", "options", "message"),
    [
        ([2.0, -1.0], {}, "not probabilities"),
        ([0.5], {}, "1 rows for 2 test labels"),
        ([0.5, 0.5], {"rounds": 1}, "rounds=1"),
        ([0.5, 0.5], {"true_probs": np.full((2, 4), 0.25)}, "true_probs has 4 classes"),
    ],
)
def test_bad_input_is_refused(probs, options, message):
    with pytest.raises(ValueError, match=message):
        decompose_error(lambda rows: probs, [0, 0, 1, 1], [0, 1], **options)
