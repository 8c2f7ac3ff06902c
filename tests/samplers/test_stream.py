import weakref
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils import data

import imbtrain as it
from tests.support import blobs

LABELS = blobs([9000, 101, 900])[1]
ITEMS = list(enumerate(LABELS.tolist()))


class Source(data.IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(ITEMS[worker.id :: worker.num_workers] if self.sharded else ITEMS)


def mix(items):
    return np.bincount([label for _, label in items]).tolist()


def test_every_rare_row_passes_once_and_each_stretch_has_the_mix():
    stream = it.BalancedStream(ITEMS, 0.5, buffer_size=1024, seed=0)
    first, second = list(stream), list(stream)
    assert mix(first) == stream.class_counts.tolist() == [202, 101, 202]
    assert len(set(first)) == len(first)
    assert set(first) != set(second)
    assert all(abs(mix(first[at : at + 50])[1] - 10) <= 3 for at in range(0, 450, 10))
    stream.set_epoch(0)
    assert list(stream) == first


@pytest.mark.parametrize("rare_first", [False, True])
def test_a_stream_sorted_by_class_is_sampled_from_end_to_end(rare_first):
    items = [(row, 0) for row in range(20_000)] + [(-1, 1)] * 100
    drawn = list(it.BalancedStream(items[::-1] if rare_first else items, buffer_size=500, seed=0))
    assert mix(drawn) == [100, 100]
    if not rare_first:
        assert 7000 < np.mean([row for row, label in drawn if not label]) < 13_000


def test_an_endless_stream_holds_a_bounded_number_of_rows():
    alive = weakref.WeakValueDictionary()

    def endless():
        for row in count():
            alive[row] = features = np.zeros(1)
            yield {"x": features, "label": row % 200 == 0}

    held = [len(alive) for _ in islice(it.BalancedStream(endless(), buffer_size=256), 500)]
    assert max(held) < 3 * 256


@pytest.mark.parametrize("form", [tuple, lambda pair: dict(zip(("row", "y"), pair, strict=True))])
def test_chunks_give_the_same_rows_in_batches(form):
    chunks = map(form, zip(torch.arange(len(ITEMS)).split(250), LABELS.split(250), strict=True))
    stream = it.BalancedStream(chunks, chunked=True, batch_size=64, buffer_size=500, seed=0)
    rows = [next(iter(b.values())) if isinstance(b, dict) else b[0] for b in stream]
    assert [len(batch) for batch in rows] == [64] * 4 + [47]
    expected = it.BalancedStream(ITEMS, buffer_size=500, seed=0)
    assert torch.cat(rows).tolist() == [row for row, _ in expected]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_share_one_draw_even_when_the_classes_take_turns(ranks):
    items = [(row, int(row % 50 == 0)) for row in range(5050)]
    options = {"buffer_size": 50, "seed": 0}
    shares = [
        list(it.BalancedStream(items, num_replicas=ranks, rank=rank, **options))
        for rank in range(ranks)
    ]
    together = Counter(item for share in shares for item in share)
    assert len({len(share) for share in shares}) == 1
    assert set(together) == set(it.BalancedStream(items, **options))
    assert together.total() <= 202 + 2 * ranks
    assert all(abs(np.diff(mix(share))) <= 3 for share in shares)


@pytest.mark.parametrize("kind", [it.DataLoader, data.DataLoader])
@pytest.mark.parametrize("sharded", [False, True])
def test_workers_neither_repeat_nor_lose_rare_rows_and_epochs_differ(kind, sharded):
    loader = kind(it.BalancedStream(Source(sharded), sharded=sharded, seed=0), 64, num_workers=2)
    first, second = (torch.cat([rows for rows, _ in loader]) for _ in range(2))
    assert LABELS[first].bincount().tolist() == [101] * 3
    assert len(first.unique()) == len(first)
    assert set(first.tolist()) != set(second.tolist())


def test_num_samples_gives_uneven_shards_equal_lengths():
    for rank, shard in enumerate((ITEMS[:1000], ITEMS[1000:])):
        stream = it.BalancedStream(shard, sharded=True, num_samples=199, num_replicas=2, rank=rank)
        assert len(list(stream)) == 100


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Source(False), {"num_replicas": 2, "rank": 0}, "Pass sharded=True"),
        (ITEMS, {"num_replicas": 2, "rank": 0, "sharded": True}, "Pass num_samples"),
        ([], {}, "gave no rows"),
        ([(0, 1)] * 9, {}, "only class 1"),
        ([(0, 0.5)], {}, "class indices"),
        ([{"a": 1}], {}, "where the labels are"),
        ([(torch.ones(3), torch.ones(2))], {"chunked": True}, "one entry a row"),
    ],
)
def test_bad_input_is_named(source, options, message):
    with pytest.raises(ValueError, match=message):
        list(it.BalancedStream(source, **options))


@pytest.mark.parametrize("sizes", [(8, 8), (8, 3)])
def test_a_stream_of_batches_is_told_to_pass_chunked(sizes):
    batches = [(torch.zeros(size, 2), torch.arange(size) % 2) for size in sizes]
    with pytest.raises(ValueError, match="chunked=True"):
        list(it.BalancedStream(batches))


def sorted_chunks(sizes):
    labels = torch.cat([torch.full((size,), label) for label, size in sizes])
    return [(chunk, chunk) for chunk in labels.split(1000)]


@pytest.mark.parametrize("rare_first", [False, True])
@pytest.mark.parametrize(("rare", "ratio"), [(20_000, 0.1), (3000, 0.1), (1000, 0.1), (100, 0.01)])
def test_a_sorted_stream_gives_its_mix_or_stops(rare, ratio, rare_first):
    chunks = sorted_chunks([(0, 500_000), (1, rare)][:: -1 if rare_first else 1])
    options = {"chunked": True, "batch_size": 1000, "seed": 0}
    with pytest.raises(ValueError, match=r"sorted by class.*raise buffer_size"):
        list(it.BalancedStream(chunks, ratio, **options))
    batches = [y for y, _ in it.BalancedStream(chunks, ratio, buffer_size=520_000, **options)]
    assert torch.cat(batches).bincount().tolist() == [rare / ratio, rare]
    assert all(abs(y.sum() - len(y) * ratio / (1 + ratio)) < 2 for y in batches)


def test_an_endless_sorted_stream_stops_too():
    chunks = (chunk for _ in count() for chunk in sorted_chunks([(0, 500_000), (1, 20_000)]))
    with pytest.raises(ValueError, match="sorted by class"):
        list(islice(it.BalancedStream(chunks, 0.1, chunked=True, batch_size=1000), 100))


@pytest.mark.parametrize("seed", range(12))
def test_shuffled_streams_and_mild_bursts_are_never_stopped(seed):
    rng = np.random.default_rng(seed)
    rate, ratio = 10 ** rng.uniform(-3.7, -0.5), 10 ** rng.uniform(-3.7, 0)
    bursts = np.repeat(rng.choice([1, 1, 1, 3], 30), 10_000)
    tail = rng.zipf(1.5, 300_000) % 200
    for labels, wanted in (
        (rng.random(300_000) < rate, ratio),
        (rng.random(300_000) < 0.01 * bursts, 0.1),
        (tail, ratio),
    ):
        chunks = [(chunk, chunk) for chunk in torch.from_numpy(labels).split(5000)]
        assert list(it.BalancedStream(chunks, wanted, chunked=True, batch_size=10**6, seed=0))


@pytest.mark.parametrize("rare", [8000, 20_000])
def test_a_sorted_stream_stops_though_its_epoch_is_short(rare):
    stream = it.BalancedStream(
        sorted_chunks([(1, rare), (0, 500_000)]), 0.1, chunked=True, num_samples=2000
    )
    with pytest.raises(ValueError, match="sorted by class"):
        list(stream)
