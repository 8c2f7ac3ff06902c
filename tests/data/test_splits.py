import numpy as np
import pytest

from imbtrain.training.splits import folds, hold_out


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def test_each_class_gives_its_share(rng):
    labels = rng.permutation(np.repeat([0, 1, 2], [1000, 10, 1]))
    train, held = hold_out(labels, 0.2, seed=1)
    assert np.bincount(labels[held], minlength=3).tolist() == [200, 2, 0]
    assert sorted([*train, *held]) == list(range(len(labels)))
    assert held.tolist() != hold_out(labels, 0.2, seed=2)[1].tolist()


def test_a_group_stays_in_one_fold_and_rare_groups_are_spread(rng):
    groups = rng.integers(200, size=3000)
    labels = (groups < 20) & (rng.random(3000) < 0.5)
    parts = folds(labels, 5, groups=groups)
    assert sorted(np.concatenate([held for _, held in parts])) == list(range(3000))
    for train, held in parts:
        assert not set(groups[train]) & set(groups[held])
        assert labels[held].sum() == pytest.approx(labels.sum() / 5, rel=0.4)


def test_training_rows_come_strictly_before_held_out_ones(rng):
    times, labels = rng.integers(50, size=1000), rng.integers(2, size=1000)
    for train, held in [*folds(labels, 4, times=times), hold_out(labels, 0.2, times=times)]:
        assert times[train].max() < times[held].min()
