import time
from itertools import islice

import pytest
import torch
from torch.utils import data

import imbtrain as it
from tests.samplers.cases import BUILDERS, ROWS, RowByRow, X, Y, dataset_for
from tests.support import PlainModule, quiet_trainer


class Doubled(data.TensorDataset):
    def __getitem__(self, row):
        return 2 * X[row], Y[row]


class OwnBatches(RowByRow):
    def __getitem__(self, row):
        raise AssertionError("read row by row")

    def fetch_batch(self, rows):
        return [X[rows], Y[rows]]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (ROWS, {}),
        (ROWS, {"batch_size": None}),
        (ROWS, {"collate_fn": len}),
        (ROWS, {"sampler": [5, 1, -1, 5]}),
        (ROWS, {"batch_size": 1, "batch_sampler": [[1, 2], [3]]}),
        (data.Subset(data.Subset(ROWS, range(50, 0, -1)), [3, -2, 9]), {}),
        (Doubled(X, Y), {}),
    ],
)
def test_batches_are_those_of_torch(dataset, options):
    options = {"batch_size": 50} | options
    ours, theirs = (list(kind(dataset, **options)) for kind in (it.DataLoader, data.DataLoader))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_own_batch_method_serves_under_blends_and_weights(workers):
    ours, plain = (
        list(it.DataLoader(dataset_for(sampler, rows), 32, sampler=sampler, num_workers=workers))
        for rows in (OwnBatches(), ROWS)
        for sampler in [BUILDERS["hard+smote"](seed=0)]
    )
    torch.testing.assert_close(ours, plain)


def test_shuffling_gives_every_row_in_a_new_order():
    loader = it.DataLoader(data.TensorDataset(torch.arange(50)), 50, shuffle=True)
    first, second = (next(iter(loader))[0].tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(50))


LOADERS = {
    "tensors": lambda seed: it.DataLoader(ROWS, 16, sampler=BUILDERS["under"](seed=seed)),
    "workers": lambda seed: it.DataLoader(
        RowByRow(), 16, sampler=BUILDERS["under"](seed=seed), num_workers=2, persistent_workers=True
    ),
    "batch sampler": lambda seed: it.DataLoader(
        ROWS, batch_sampler=data.BatchSampler(BUILDERS["under"](seed=seed), 16, False)
    ),
    "shuffle": lambda seed: it.DataLoader(ROWS, 64, True, generator=torch.manual_seed(seed)),
    "in order": lambda seed: it.DataLoader(ROWS, 64),
    "stream": lambda seed: it.DataLoader(it.BalancedStream(list(ROWS), seed=0), 8),
    "stream, workers": lambda seed: it.DataLoader(
        it.BalancedStream(list(ROWS), seed=0), 8, num_workers=1
    ),
}


@pytest.mark.parametrize("taken", [3, None])
@pytest.mark.parametrize("name", LOADERS)
def test_a_plain_loop_resumes_at_the_next_batch(name, taken):
    loader, resumed = LOADERS[name](0), LOADERS[name](1)
    list(loader)
    running = iter(loader)
    list(islice(running, taken))
    resumed.load_state_dict(loader.state_dict())
    torch.testing.assert_close(list(resumed), list(running) or list(loader))
    torch.testing.assert_close(list(resumed), list(loader))


def test_lightning_can_rebuild_the_loader_to_predict():
    model = PlainModule()
    model.predict_step = lambda batch: batch[0]
    assert torch.cat(quiet_trainer().predict(model, it.DataLoader(ROWS, 100))).equal(X)


class Augmented(RowByRow):
    shift = 0

    def fetch_batch(self, rows):
        return [X[rows] + self.shift, Y[rows]]


def shift_rows(worker):
    Augmented.shift = 1


def test_attributes_that_are_set_later_are_honoured():
    loader = it.DataLoader(ROWS, 400)
    assert next(iter(loader))[0].equal(X)
    loader.collate_fn = len
    assert list(loader) == [len(ROWS)]

    loader = it.DataLoader(Augmented(), 400, num_workers=1)
    assert next(iter(loader))[0].equal(X)
    loader.worker_init_fn = shift_rows  # as Lightning does for seed_everything(workers=True)
    assert next(iter(loader))[0].equal(X + 1)


class SlowAtFirst(RowByRow):
    def fetch_batch(self, rows):
        time.sleep(1 if rows[0] == 0 else 0)
        return rows[0]


def test_batches_may_come_out_of_order():
    firsts = list(it.DataLoader(SlowAtFirst(), 100, num_workers=2, in_order=False))
    assert sorted(firsts) == [0, 100, 200, 300] != firsts


@pytest.mark.parametrize("generator", [None, torch.Generator().manual_seed(0)])
def test_a_new_shuffling_loader_has_a_new_order(generator):
    first, second = (
        next(iter(it.DataLoader(ROWS, 50, True, generator=generator)))[0] for _ in range(2)
    )
    assert not first.equal(second)


@pytest.mark.parametrize("kind", [it.DataLoader, data.DataLoader])
@pytest.mark.parametrize("workers", [0, 1])
def test_either_loader_refuses_a_sampler_that_does_not_fit_the_dataset(kind, workers):
    def read(dataset, sampler):
        return list(kind(dataset, 500, sampler=sampler, num_workers=workers))

    with pytest.raises(ValueError, match="look like class weights"):
        read(ROWS, it.WeightedSampler([1 / 300, 1 / 23, 1 / 60], num_samples=1000))
    with pytest.raises(ValueError, match="built on 300 rows"):
        read(ROWS, it.UnderSampler(Y[:300]))
    for name in ("hard", "hard+smote"):
        sampler = BUILDERS[name]()
        with pytest.raises(ValueError, match="do not reach wrap"):
            read(data.Subset(dataset_for(sampler), range(len(ROWS))), sampler)
    part = data.Subset(BUILDERS["hard"]().wrap(ROWS), range(200))
    with pytest.raises(ValueError, match="do not reach wrap"):
        read(part, it.HardNegativeSampler(Y[:200]))


def test_a_sampler_within_a_users_own_may_cover_other_rows():
    class Shifted:
        def __iter__(self):
            return (row + 83 for row in it.UnderSampler(Y[83:]))

    assert (
        len(set(next(iter(data.DataLoader(ROWS, 500, sampler=Shifted())))[1].bincount().tolist()))
        == 1
    )
