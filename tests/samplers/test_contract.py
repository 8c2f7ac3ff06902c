"""What holds for every sampler."""

import io
import pickle
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import imbtrain as it
from imbtrain import samplers
from tests.samplers.cases import BUILDERS, ROWS, Y, dataset_for, sources


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


def test_every_exported_sampler_has_a_case():
    exported = {name for name in samplers.__all__ if name.endswith("Sampler")} - {"EpochSampler"}
    assert exported == {type(build()).__name__ for build in BUILDERS.values()}


def test_class_counts_are_the_mix_of_each_epoch(build):
    sampler = build(seed=0)
    assert sampler.rebalances
    for _ in range(3):
        assert Y[sources(sampler)].bincount().equal(sampler.class_counts)
    assert len(sampler) == sampler.class_counts.sum()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_stretch_on_every_rank_holds_its_share(build, ranks):
    for rank in range(ranks):
        sampler = build(seed=0, num_replicas=ranks, rank=rank)
        share = sampler.class_counts / sampler.class_counts.sum()
        held = torch.eye(3)[Y[sources(sampler)]].unfold(0, 16, 1).sum(2)
        assert (held - 16 * share).abs().max() < 2


def test_a_draw_depends_on_the_seed_and_the_epoch_alone(build):
    sampler, twin = build(seed=1), build(seed=1)
    iter(sampler)  # workers make an iterator that they never read
    epochs = [list(sampler) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    for epoch in (2, 0, 0):
        twin.set_epoch(epoch)
        assert list(twin) == epochs[epoch]
    assert list(build(seed=2)) != epochs[0]


def test_with_a_seed_no_global_generator_advances(build):
    def states():
        legacy = np.random.get_state()  # noqa: NPY002
        return pickle.dumps([torch.get_rng_state().tolist(), legacy, random.getstate()])

    before = states()
    list(build(seed=5))
    assert states() == before


def test_with_no_seed_a_new_sampler_draws_afresh_and_the_script_repeats(build):
    def script():
        torch.manual_seed(5)
        return [list(build()) for _ in range(2)]

    first, second = script()
    assert first != second
    assert script() == [first, second]


@pytest.mark.parametrize("ranks", [2, 7])
def test_ranks_share_out_one_draw_in_equal_lengths(build, ranks):
    whole = Counter(build(seed=0))
    parts = [build(seed=0, num_replicas=ranks, rank=rank) for rank in range(ranks)]
    shares = [list(part) for part in parts]
    together = Counter(index for share in shares for index in share)
    assert {len(share) for share in shares} == {len(parts[0])}
    assert not whole - together
    assert set(together) == set(whole)
    assert together.total() - whole.total() < ranks


@pytest.mark.parametrize("taken", [0, 7, None])
def test_state_survives_a_checkpoint_at_any_place(build, taken):
    sampler, restored, file = build(seed=3), build(seed=4), io.BytesIO()
    list(sampler)
    running = iter(sampler)
    list(islice(running, taken))
    torch.save(sampler.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert list(restored) == (list(running) or list(sampler))
    assert list(restored) == list(pickle.loads(pickle.dumps(sampler)))


@pytest.mark.parametrize("drop_last", [False, True])
def test_both_loaders_give_the_same_batches(build, drop_last):
    ours, theirs = (
        list(kind(dataset_for(sampler), 32, sampler=sampler, drop_last=drop_last))
        for kind in (it.DataLoader, data.DataLoader)
        for sampler in [build(seed=0)]
    )
    torch.testing.assert_close(ours, theirs)


def test_a_dataset_of_another_length_is_refused(build):
    sampler = build()
    with pytest.raises(ValueError, match=r"built on 383 rows.*has 100"):
        it.DataLoader(dataset_for(sampler, data.Subset(ROWS, range(100))), sampler=sampler)


@pytest.mark.parametrize("name", ["weighted", "cluster", "hard", "smote", "adasyn"])
def test_samplers_that_look_at_features_give_no_probabilities(name):
    with pytest.raises(ValueError, match="validation data"):
        BUILDERS[name]().probabilities(torch.zeros(1, 3))
